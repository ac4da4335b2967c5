import numpy as np
import torch

from lmp.kernels.plain import IGNORED
from lmp.seeding import derive_seed
from lmp.tasks.base import Objective, Task, total


class Echo(Objective):
    def forward(self, batch):
        hidden, targets = self.model(batch["inputs"]), batch["targets"]
        hits = (self.model.logits(hidden).argmax(-1) == targets).sum()
        return {"loss": self.model.loss(hidden, targets), "hits": hits}


class EchoTask(Task):
    objective_class = Echo

    def examples(self, step):
        ids, seed = self.data.train[0].ids, self.settings.train.seed
        starts = (derive_seed(seed, n) % (len(ids) - self.context) for n in self.positions(step))
        return [ids[start : start + self.context] for start in starts]

    def counts(self, examples):
        return {"loss": len(examples) * (self.context - self.settings.task.delay)}

    def tokens(self, examples):
        return len(examples) * self.context

    def collate(self, examples):
        inputs = torch.zeros(len(examples), self.context, dtype=torch.long)
        targets, delay = torch.full_like(inputs, IGNORED), self.settings.task.delay
        for row, ids in enumerate(examples):
            if ids is not None:
                inputs[row] = torch.from_numpy(ids.astype(np.int64))
                targets[row, delay:] = inputs[row, : self.context - delay]
        return {"inputs": inputs, "targets": targets}

    @property
    def validation(self):
        size = self.context
        return {
            name: [own.ids[at : at + size] for at in range(0, len(own.ids) - size, size)]
            for name, own in self.data.valid.items()
        }

    def scores(self, sums):
        examples = [example for name in sums for example in self.validation[name]]
        count = self.counts(examples)["loss"]
        means = {"loss": total(sums, "loss") / count, "recall": total(sums, "hits") / count}
        return means | {"tokens": count}

    def generate(self, prompts):
        logits = (
            self.model.logits(self.model(torch.tensor([self.tokenizer.encode(p)]))) for p in prompts
        )
        found = [own[0].argmax(-1).tolist()[self.settings.task.delay :] for own in logits]
        pairs = zip(prompts, found, strict=True)
        return [{"prompt": p, "text": self.tokenizer.decode(ids), "ids": ids} for p, ids in pairs]

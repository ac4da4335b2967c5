"""ELECTRA tells which tokens of a sequence a small generator has replaced."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.distributed.strategy import Batch
from lmp.kernels.plain import IGNORED, within
from lmp.seeding import derive_seed
from lmp.settings import Settings
from lmp.tasks.base import Objective, Sums, share, total
from lmp.tasks.masked import ElectraSettings
from lmp.tasks.masked.task import Instance, MaskedTask, mlm_sums

_GROUP = 64


def noise_size(vocab_size: int) -> int:
    return -(-vocab_size // _GROUP) + _GROUP


def draw_tokens(logits: Tensor, noise: Tensor) -> Tensor:
    """Sample from each softmax with Gumbel noise: first a group of tokens, then a token in it.

    That needs far less noise than a value for every token, so each sequence can have its own.
    """
    grouped = F.pad(logits, (0, -logits.shape[-1] % _GROUP), value=-torch.inf)
    grouped = grouped.unflatten(-1, (-1, _GROUP))
    group = (grouped.logsumexp(-1) + noise[..., _GROUP:]).argmax(-1)
    members = grouped.take_along_dim(group[..., None, None], -2).squeeze(-2)
    return group * _GROUP + (members + noise[..., :_GROUP]).argmax(-1)


class ReplacedTokens(Objective):
    """This is ELECTRA's loss. Its labels come from the generator, so a pipeline cannot split it."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        ids, segments, lengths = batch["inputs"], batch["segments"], batch["lengths"]
        positions, targets = batch["positions"], batch["targets"]
        logits = self.model.mlm_logits(ids, segments, lengths, positions)
        sums = mlm_sums(logits, batch, scoring=not self.training)

        real = targets != IGNORED
        drawn = draw_tokens(logits.detach() / self.model.temperature, batch["noise"])
        # Unused positions all point at [CLS], which they leave as it is.
        corrupted = ids.scatter(1, positions, drawn.where(real, ids[:, :1]))
        replaced = torch.zeros_like(ids).scatter(1, positions, (real & (drawn != targets)).long())

        rtd_logits = self.model.rtd_logits(self.model(corrupted, segments, lengths))
        losses = F.binary_cross_entropy_with_logits(rtd_logits, replaced.float(), reduction="none")
        judged = within(lengths, ids.shape[1]) & (lengths > 1)[:, None]
        sums["rtd_loss"] = (losses * judged).sum()
        scored = {"rtd_logits": rtd_logits, "replaced": replaced.bool()}
        return sums if self.training else sums | scored

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """List the whole model last, which adds the discriminator's head to the other parts."""
        model = self.model
        encoder = model.encoder
        parts = encoder.embeddings, model.generator, model.generator_head, encoder.stack, model
        return [list(part.parameters()) for part in parts]


class ElectraTask(MaskedTask):
    settings: Settings[ElectraSettings, Any]
    objective_class, shares = ReplacedTokens, (0.85, 0.0)

    def loss_weights(self) -> Mapping[str, float]:
        task = self.settings.task
        return {"mlm_loss": task.generator_weight, "rtd_loss": task.discriminator_weight}

    def counts(self, examples: Sequence[Instance]) -> dict[str, int]:
        return super().counts(examples) | {"rtd_loss": self.tokens(examples)}

    def collate(self, examples: Sequence[Instance | None]) -> Batch:
        batch = super().collate(examples)
        size = noise_size(self.tokenizer.vocab_size)
        noise = np.zeros((*batch["positions"].shape, size), np.float32)
        for own, example in zip(noise, examples, strict=True):
            if example is not None:
                draw = np.random.default_rng(derive_seed(example.seed, "noise"))
                count = len(example.sequence.positions)
                own[:count] = draw.gumbel(size=(count, size))
        return batch | {"noise": torch.from_numpy(noise)}

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        examples = self.scored(sums)
        lengths = [len(example.sequence.ids) for example in examples]
        rtd_logits, replaced = (
            np.concatenate([own[:n] for own, n in zip(total(sums, key), lengths, strict=True)])
            for key in ("rtd_logits", "replaced")
        )
        scores = self.mlm_scores(examples, total(sums, "mlm_loss"), total(sums, "hits"))
        predicted = self.counts(examples)["mlm_loss"]
        scores["corrupted_mlm_accuracy"] = share(predicted - replaced.sum(), predicted)
        scores["rtd_loss"] = total(sums, "rtd_loss") / len(rtd_logits)
        scores |= {f"rtd_{k}": v for k, v in detection(rtd_logits, replaced).items()}
        loss = sum(scores[term] * weight for term, weight in self.loss_weights().items())
        return {"loss": loss, **scores, "tokens": len(rtd_logits)}


def detection(logits: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Return the scores of a binary classifier. In the ROC AUC, a tie counts half."""
    said, others = logits > 0, np.sort(logits[~truth])
    outranked = sum(others.searchsorted(logits[truth], side).sum() for side in ("left", "right"))
    pairs = truth.sum() * len(others)
    return {
        "accuracy": share((said == truth).sum(), len(truth)),
        "precision": share((said & truth).sum(), said.sum()),
        "recall": share((said & truth).sum(), truth.sum()),
        "auc": share(outranked / 2, pairs) if pairs else 0.5,
    }

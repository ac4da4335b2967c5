"""The fine-tuning tasks share this encoder with one head, its loss and its export format."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lmp.data import encoder_inputs
from lmp.data.encoder_inputs import EncoderInput
from lmp.distributed.strategy import Batch
from lmp.kernels.plain import IGNORED
from lmp.settings import Settings
from lmp.tasks.base import BATCH_TOKENS, EncoderObjective, ExampleTask, Sums, as_batch, total
from lmp.tasks.finetune import labels_of
from lmp.tasks.finetune.data import Item, Labelled, LabelledSets
from lmp.terminal import log

Prediction = dict[str, Any]
Scored = Sequence[tuple[EncoderInput, np.ndarray]]
"""These are the sequences of one example, each with its logits."""


class Labelling(EncoderObjective):
    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = self.model.logits(hidden, batch["lengths"])
        choices = logits.movedim(self.model.choice_axis, -1).flatten(0, -2)
        loss = F.cross_entropy(choices, batch["targets"].flatten(), reduction="sum")
        return {"loss": loss} if self.training else {"loss": loss, "logits": logits}


class FineTuningTask(ExampleTask[Labelled]):
    data: LabelledSets
    item: type[Item]
    objective_class: type[EncoderObjective] = Labelling

    @cached_property
    def labels(self) -> list[str]:
        return labels_of(self.settings.task)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    @abstractmethod
    def predict(self, item: Any, scored: Scored) -> Prediction:
        """Turn the logits of one example into what `lmp generate --json` prints."""

    @abstractmethod
    def compare(self, predictions: Mapping[Any, Prediction]) -> dict[str, float]:
        """Return the scores of these predictions against their examples' labels."""

    def counts(self, examples: Sequence[Labelled]) -> dict[str, int]:
        return {"loss": sum(len(sequence.positions) for _, sequence in examples)}

    def tokens(self, examples: Sequence[Labelled]) -> int:
        return sum(len(sequence.ids) for _, sequence in examples)

    def collate(self, examples: Sequence[Labelled | None]) -> Batch:
        found = [example[1] if example else None for example in examples]
        room = self.padded_length(encoder_inputs.longest(found))
        targets = np.full((len(found), self.target_count(room)), IGNORED)
        for own, example in zip(targets, examples, strict=True):
            if example is not None:
                self.set_targets(own, example)
        return as_batch(encoder_inputs.pack(found, room) | {"targets": targets})

    def target_count(self, room: int) -> int:
        return room

    def set_targets(self, targets: np.ndarray, example: Labelled) -> None:
        _, sequence = example
        targets[sequence.positions] = [self._numbers[str(label)] for label in sequence.targets]

    @cached_property
    def validation(self) -> dict[str, list[Labelled]]:
        """The examples are sorted by length, and each keeps its sequences together and in order."""
        sets = {}
        for name, found in self.data.valid.items():
            groups = [list(own) for _, own in groupby(found, key=lambda example: example[0])]
            taken = [groups[n] for n in self.scored_numbers(len(groups), self.tokens(found))]
            sets[name] = list(chain.from_iterable(sorted(taken, key=self.tokens)))
        return sets

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        examples = [example for name in sums for example in self.validation[name]]
        scored: dict[Any, list[tuple[EncoderInput, np.ndarray]]] = {}
        for (item, sequence), logits in zip(examples, total(sums, "logits"), strict=True):
            scored.setdefault(item, []).append((sequence, logits))
        predictions = {item: self.predict(item, own) for item, own in scored.items()}
        loss = total(sums, "loss") / self.counts(examples)["loss"]
        return {"loss": loss, **self.compare(predictions), "examples": len(predictions)}

    def inherits(self, name: str, parent: Settings) -> bool:
        """Inherit the output head only from a run of the same task with the same labels."""
        # transformers calls the class 0 "LABEL_0" unless it has been given a name.
        unnamed = [f"LABEL_{label}" for label in self.labels]
        same = parent.task.kind == self.settings.task.kind
        same = same and labels_of(parent.task) in (self.labels, unnamed)
        return same or not self.model.is_output(name)

    def generate(self, prompts: list[str]) -> list[dict[str, Any]]:
        items = [self.item.from_prompt(prompt) for prompt in prompts]
        for item in (item for item in items if any(item.texts())):
            item.check(self.settings.task)
        groups = [item.sequences(self.tokenizer, self.settings) for item in items]
        if cut := sum(one.cut for one in chain(*groups)):
            log.info(f"{cut:,} texts are too long for the model, which reads only their start.")

        def compute(_: Any, ids: Tensor, segments: Tensor, lengths: Tensor) -> np.ndarray:
            logits = self.model.logits(self.model(ids, segments, lengths), lengths)
            return logits.cpu().numpy().copy()

        logits = iter(self.model.map_batches(compute, [*chain(*groups)], BATCH_TOKENS))
        return [
            {"prompt": prompt, **self.predict(item, [(one, next(logits)) for one in group])}
            for prompt, item, group in zip(prompts, items, groups, strict=True)
        ]

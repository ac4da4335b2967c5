"""Labelling texts, tagging words and finding answers, each with one head on an encoder."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lmp.config.schema import Settings
from lmp.data import rows
from lmp.data.datasets.labelled import Labelled, RowSets
from lmp.data.labelled.questions import Question
from lmp.data.labelled.sentences import Sentence
from lmp.data.labelled.texts import Text
from lmp.data.tokenizers import Tokenizer
from lmp.inference import labelling, metrics
from lmp.inference.labelling import Prediction
from lmp.models.base import IGNORED
from lmp.models.fine_tuned import FineTuned
from lmp.tasks.base import Sums, as_batch, total
from lmp.tasks.examples import ExampleTask
from lmp.tasks.objective import Batch, EncoderObjective


class Labelling(EncoderObjective):
    def __init__(self, backbone: FineTuned, choice_axis: int) -> None:
        super().__init__(backbone)
        self.choice_axis = choice_axis

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = self.backbone.logits(hidden, batch["lengths"])
        choices = logits.movedim(self.choice_axis, -1).flatten(0, -2)
        loss = F.cross_entropy(choices, batch["targets"].flatten(), reduction="sum")
        return {"loss": loss} if self.training else {"loss": loss, "logits": logits}


class FineTuningTask(ExampleTask[Labelled]):
    data: RowSets
    choice_axis = -1
    """Of the logits, along which one is right."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: RowSets, backbone: FineTuned
    ) -> None:
        super().__init__(settings, tokenizer, data, backbone)
        self.module = Labelling(backbone, self.choice_axis)
        self._numbers = {label: number for number, label in enumerate(settings.task.labels or ())}

    @abstractmethod
    def compare(self, predictions: Mapping[Any, Prediction]) -> dict[str, float]:
        """The scores of a prediction for each example."""

    def counts(self, examples: Sequence[Labelled]) -> dict[str, int]:
        return {"loss": sum(len(row.positions) for _, row in examples)}

    def tokens(self, examples: Sequence[Labelled]) -> int:
        return sum(len(row.ids) for _, row in examples)

    def collate(self, examples: Sequence[Labelled | None]) -> Batch:
        found = [example[1] if example else None for example in examples]
        room = self.room(rows.longest(found))
        targets = np.full((len(found), self.target_count(room)), IGNORED)
        for own, row in zip(targets, found, strict=True):
            if row is not None:
                self.set_targets(own, row)
        return as_batch(rows.pack(found, room) | {"targets": targets})

    def target_count(self, room: int) -> int:
        return room

    def set_targets(self, targets: np.ndarray, row: rows.Row) -> None:
        targets[row.positions] = [self._numbers[str(label)] for label in row.targets]

    def validation(self) -> dict[str, list[Labelled]]:
        return self._validation

    @cached_property
    def _validation(self) -> dict[str, list[Labelled]]:
        """Examples of like lengths come together, each with all its rows in their order."""
        sets = {}
        for name, found in self.data.valid.items():
            groups = [list(own) for _, own in groupby(found, key=lambda example: example[0])]
            taken = [groups[n] for n in self.scored_numbers(len(groups), self.tokens(found))]
            sets[name] = list(chain.from_iterable(sorted(taken, key=self.tokens)))
        return sets

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        examples = [example for name in sums for example in self._validation[name]]
        scored: dict[Any, list[tuple[rows.Row, np.ndarray]]] = {}
        for (item, row), logits in zip(examples, total(sums, "logits"), strict=True):
            scored.setdefault(item, []).append((row, logits))
        read, task = labelling.READERS[self.settings.task.kind], self.settings.task
        predictions = {item: read(item, own, task) for item, own in scored.items()}
        loss = total(sums, "loss") / self.counts(examples)["loss"]
        return {"loss": loss, **self.compare(predictions), "examples": len(predictions)}


class ClassifyTask(FineTuningTask):
    def target_count(self, room: int) -> int:
        return 1

    def compare(self, predictions: Mapping[Text, Prediction]) -> dict[str, float]:
        found = [prediction["text"] for prediction in predictions.values()]
        return metrics.classification(found, [text.label for text in predictions])


class TagTask(FineTuningTask):
    def compare(self, predictions: Mapping[Sentence, Prediction]) -> dict[str, float]:
        found = [prediction["tags"] for prediction in predictions.values()]
        return metrics.tagging(found, [sentence.tags for sentence in predictions])


class SpanTask(FineTuningTask):
    choice_axis = 1

    def target_count(self, room: int) -> int:
        return 2

    def set_targets(self, targets: np.ndarray, row: rows.Row) -> None:
        targets[:] = row.positions

    def compare(self, predictions: Mapping[Question, Prediction]) -> dict[str, float]:
        found = [prediction["text"] for prediction in predictions.values()]
        wanted = [[text for _, text in question.answers] for question in predictions]
        return metrics.answering(found, wanted)

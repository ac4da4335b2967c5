"""Classify a text, or a pair of texts, with one label."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np
from torch import Tensor

from lmp.data.encoder_inputs import EncoderInput, frame
from lmp.data.readers import open_source
from lmp.data.readers.columns import Columns
from lmp.data.readers.source import ReadStats
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.models.encoder import EncoderSettings
from lmp.models.layers import Linear
from lmp.settings import Settings
from lmp.tasks.base import share
from lmp.tasks.finetune import ClassifySettings
from lmp.tasks.finetune.data import Item, LabelledDataset
from lmp.tasks.finetune.task import FineTuned, FineTuningTask, LabelFormat, Prediction, Scored


@dataclass(eq=False)
class Text(Item):
    parts: tuple[str, ...]
    label: str = ""
    place: str = ""

    @classmethod
    def open(cls, spec: str, settings: Settings, stats: ReadStats) -> tuple[str, Iterator[Self]]:
        data = settings.data
        source = open_source(spec, data)

        def read() -> Iterator[Self]:
            for table in source.tables(stats, data.field or data.label_field):
                columns = Columns(table, data, stats)
                labels = columns.label()
                names = [labels, *columns.texts(labels)]
                for place, (label, *parts) in columns.cells(names):
                    if not "".join(parts).strip():
                        stats.empty += 1
                    elif not label.strip():
                        raise InputError(f'{place} has no "{labels}". Add one, or remove the row.')
                    else:
                        yield cls(tuple(part.strip() for part in parts), label.strip(), place)

        return source.spec, read()

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        return cls(tuple(part.strip() for part in prompt.split("\t", 1)))

    @classmethod
    def implied(cls, items: Sequence[Self]) -> dict[str, Any]:
        labels = sorted({item.label for item in items})
        if all(map(str.isdecimal, labels)):
            labels.sort(key=int)
        return {"labels": labels, "paired": len(items[0].parts) == 2}

    def texts(self) -> tuple[str, ...]:
        return self.parts

    def content(self) -> Any:
        return self.parts, self.label

    def check(self, task: ClassifySettings) -> None:
        if task.paired is not None and task.paired != (len(self.parts) == 2):
            found, wanted = ("one text", "two") if task.paired else ("two texts", "one")
            how = "data.pair_field names the second" if self.place else "a tab separates them"
            place = self.place or "A prompt"
            raise InputError(
                f"{place} has {found}, and the model reads {wanted}. In a pair, {how}."
            )

    def labels(self) -> Iterator[tuple[str, str]]:
        yield self.place, self.label

    def sequences(self, tokenizer: Tokenizer, settings: Settings) -> list[EncoderInput]:
        """Return one sequence. Tokens that do not fit are cut from the end of the longer text."""
        parts = [tokenizer.encode(part) for part in self.parts]
        room, total = settings.model.context - 1 - len(parts), sum(map(len, parts))
        if len(parts) == 2:
            del parts[1][max(room // 2, room - len(parts[0])) :]
        del parts[0][room - sum(map(len, parts[1:])) :]
        sequence = frame(tokenizer, *parts)
        sequence.cut, sequence.positions, sequence.targets = total > room, [0], [self.label]
        return [sequence]


class Texts(LabelledDataset):
    item = Text


class Classifier(FineTuned):
    """This encoder classifies from the hidden state of [CLS]. Its logits are [batch, labels]."""

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.pooler = Linear(self.shape.width, self.shape.width)
        self._family = settings.model.family

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        pooled = self.pooler(hidden[:, 0], ops)
        return super().logits(
            pooled.tanh() if self._family == "bert" else ops.gelu(pooled), lengths
        )


class ClassifyTask(FineTuningTask):
    item = Text

    def target_count(self, room: int) -> int:
        return 1

    def compare(self, predictions: Mapping[Text, Prediction]) -> dict[str, float]:
        found = [prediction["text"] for prediction in predictions.values()]
        return classification(found, [text.label for text in predictions])

    def predict(self, text: Text, scored: Scored) -> Prediction:
        ((_, logits),), labels = scored, self.labels
        weights, best = np.exp(logits - logits.max()), int(logits.argmax())
        shares = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
        return {"text": labels[best], "ids": [best], "probabilities": shares}


def classification(found: Sequence[Hashable], wanted: Sequence[Hashable]) -> dict[str, float]:
    """Return accuracy, MCC, and macro F1 over the labels that are predicted or true."""
    count, said, true = len(wanted), Counter(found), Counter(wanted)
    right = Counter(label for label, gold in zip(found, wanted, strict=True) if label == gold)
    spreads = (count**2 - sum(n * n for n in side.values()) for side in (said, true))
    agreement = right.total() * count - sum(said[label] * true[label] for label in true)
    return {
        "accuracy": right.total() / count,
        "macro_f1": fmean(2 * right[label] / total for label, total in (said + true).items()),
        "mcc": share(agreement, math.sqrt(math.prod(spreads))),
    }


class ClassifierFormat(LabelFormat):
    network, head_class = Classifier, "SequenceClassification"
    pipeline, purpose = "text-classification", "labels texts"
    head_names = {
        "bert": {"pooler": "bert.pooler.dense", "output": "classifier"},
        "electra": {"pooler": "classifier.dense", "output": "classifier.out_proj"},
    }

"""Classify a text, or a pair of texts, with one label or with several."""

import math
import re
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np

from lmp.data.dataset import quoted
from lmp.data.encoder_inputs import EncoderInput, control_tokens, frame
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.files import FileSource
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import BadRow, Table
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.settings import Draft, Overrides, Settings
from lmp.tasks.base import share
from lmp.tasks.finetune import ClassifySettings
from lmp.tasks.finetune.data import Item, Labelled, LabelledDataset
from lmp.tasks.finetune.label_sets import EachLabel, LabelSets, set_scores
from lmp.tasks.finetune.task import FineTuningTask, Labelling, Prediction, Scored

_LABELS = ("label", "labels", "gold_label")
_OTHER_LABELS = ("class", "category", "sentiment", "target", "y")
_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
)


@dataclass(eq=False)
class Text(Item):
    parts: tuple[str, ...]
    label: str = ""
    stored_label: str = ""
    """This is the label as the file holds it, which may be the number of a named class."""
    place: str = ""
    several: tuple[str, ...] | None = None
    """If a text may have several labels, these are its own."""

    @classmethod
    def read(
        cls, source: FileSource, task: ClassifySettings, stats: ReadStats, scored: bool
    ) -> Iterator[Self]:
        def examples(table: Table) -> Iterator[Self]:
            columns = Columns(table)
            label_sets = LabelSets.of(columns, task, _label_candidates(columns))
            chosen = [columns.chosen["label_field"], *_text_columns(columns)]
            names, known = columns.class_names(chosen[0]), set(task.labels or ())
            for number, row in table.rows():
                try:
                    parts = tuple(column.text(row, table.stats).strip() for column in chosen[1:])
                    cell = label_sets.read(row) if label_sets else chosen[0].text(row, table.stats)
                except BadRow as problem:
                    table.reject(number, problem)
                    continue
                if not any(parts):
                    table.stats.skipped["empty row"] += 1
                elif isinstance(cell, str):
                    stored = cell.strip()
                    yield cls(parts, _label(stored, names, known), stored, table.place(number))
                else:
                    own = tuple(sorted({_label(stored, names, known) for stored in cell}))
                    yield cls(parts, str(list(own)), str(list(own)), table.place(number), own)

        return source.each_table(examples, stats)

    @classmethod
    def labelled(cls, items: list[Self], known: list[str], stats: ReadStats) -> list[Self]:
        """Drop the rows whose label is empty, -1 or "-", unless that is plainly a class."""
        labels = set(known) or {item.label for item in items}
        numbers = [int(label) for label in labels if re.fullmatch(r"[-+]?\d{1,9}", label)]
        # A scale such as -1, 0, 1 reaches as far below zero as above.
        is_scale = bool(numbers) and (min(numbers) < -1 or max(numbers) == 1)
        classes = labels if known else {"-1" * is_scale, "-" * ("+" in labels)}
        missing = {"-1", "-"} - classes | {""}
        kept = [item for item in items if item.label not in missing]
        stats.skipped["row without a label"] += len(items) - len(kept)
        return kept

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        return cls(tuple(part.strip() for part in prompt.split("\t", 1)))

    @classmethod
    def implied(cls, items: Sequence[Self]) -> dict[str, Any]:
        paired = len(items[0].parts) == 2
        if any(item.several is not None for item in items):
            found = {label for item in items for label in item.labels()}
            ordered = sorted(found, key=int if all(map(str.isdecimal, found)) else str)
            return {"labels": ordered, "paired": paired, "multi_label": True}
        stored = {item.label: item.stored_label for item in items}
        labels = sorted(stored)
        if all(map(str.isdecimal, stored.values())):
            labels.sort(key=lambda label: int(stored[label]))
        return {"labels": labels, "paired": paired, "multi_label": False}

    def texts(self) -> tuple[str, ...]:
        return self.parts

    def content(self) -> Any:
        return self.parts, self.stored_label

    def shown(self) -> str:
        return f"{' + '.join(map(quoted, self.parts))} → {self.label}"

    def check(self, task: ClassifySettings) -> None:
        if task.paired is not None and task.paired != (len(self.parts) == 2):
            found, wanted = ("one text", "two") if task.paired else ("two texts", "one")
            how = "data.pair_field names the second" if self.place else "a tab separates them"
            place = self.place or "A prompt"
            raise InputError(
                f"{place} has {found}, and the model reads {wanted}. In a pair, {how}."
            )

    def labels(self) -> Sequence[str]:
        return [self.label] if self.several is None else self.several

    def sequences(self, tokenizer: Tokenizer, settings: Settings) -> list[EncoderInput]:
        """Return one sequence. Tokens that do not fit are cut from the end of the longer text."""
        parts = [tokenizer.encode(part) for part in self.parts]
        room = settings.model.context - control_tokens(tokenizer, len(parts))
        total = sum(map(len, parts))
        if len(parts) == 2:
            del parts[1][max(room // 2, room - len(parts[0])) :]
        del parts[0][room - sum(map(len, parts[1:])) :]
        sequence = frame(tokenizer, *parts)
        sequence.cut, sequence.positions = total > room, [0]
        return [sequence]


def _label(stored: str, names: Mapping[str, str], known: Container[str]) -> str:
    """Return the class that a cell names, spelled as among the `known` labels if it is one."""
    plain = re.sub(r"^(-?\d+)\.0+$", r"\1", stored)  # pandas writes 1.0 if any label is missing.
    name = names.get(plain, "") if names else plain
    return next((own for own in (name, stored, f"LABEL_{plain}") if own in known), name)


def _label_candidates(columns: Columns) -> Iterator[list[Column]]:
    yield called(columns.free, _LABELS[:1])
    yield called(columns.free, _LABELS)
    texts = called(columns.free, {name for pair in _PAIRS for name in pair})
    repeating = [column for column in columns.free if column.repeats and column not in texts]
    for found in (called(columns.free, _OTHER_LABELS), repeating):
        # A set to score may have a single class, but a constant column is otherwise no label.
        yield [column for column in found if len(column.counts) > 1] or found


def _text_columns(columns: Columns) -> list[Column]:
    """Return the column of the text, or the two of a pair."""
    pair: list[list[Column]] = []
    if not columns.chosen.keys() & {"field", "pair_field"}:
        pairs = ([called(columns.free, [name]) for name in names] for names in _PAIRS)
        plain = called(columns.free, ["text"])
        pair = next((found for found in pairs if all(found) and plain in ([], found[0])), [])
    role = "text (data.pair_field names the second of a pair)"
    found = [columns.choose("field", role, pair[:1] or _text_candidates(columns))]
    if pair or "pair_field" in columns.chosen:
        found.append(columns.choose("pair_field", "second text", pair[1:]))
    return found


def _text_candidates(columns: Columns) -> Iterator[list[Column]]:
    yield called(columns.free, ["text"])
    texts = columns.texts()
    # One short column beside the prose may be half of a pair. Several are more like user and place.
    yield [column for column in texts if column.is_prose and len(texts) > 2]
    yield texts


class Texts(LabelledDataset):
    item = Text
    _names_score = False

    def report(self, given: Overrides) -> None:
        super().report(given)
        self._names_score = "train.best_by" in given

    def fill_settings(self, draft: Draft[Any], parent: Settings | None) -> None:
        super().fill_settings(draft, parent)
        has_several, train = draft.task.multi_label, draft.train
        if train.best_by == ("mcc" if has_several else "micro_f1") and self._names_score:
            raise InputError(f"With these labels there is no {train.best_by}. Use macro_f1.")
        if not self._names_score and train.best_by in ("accuracy", "micro_f1"):
            train.best_by = "micro_f1" if has_several else "accuracy"


class ClassifyTask(FineTuningTask):
    item = Text
    _has_several = False

    def __init__(
        self, settings: Settings[Any], tokenizer: Tokenizer, data: Any, model: Any
    ) -> None:
        self._has_several = settings.task.multi_label
        self.objective_class = EachLabel if self._has_several else Labelling
        super().__init__(settings, tokenizer, data, model)

    def target_count(self, room: int) -> int:
        return len(self.labels) if self._has_several else 1

    def set_targets(self, targets: np.ndarray, example: Labelled) -> None:
        if self._has_several:
            targets[:] = [label in example[0].labels() for label in self.labels]
        else:
            super().set_targets(targets, example)

    def compare(self, predictions: Mapping[Text, Prediction]) -> dict[str, float]:
        if self._has_several:
            said = [{*prediction["labels"]} for prediction in predictions.values()]
            return set_scores(said, [{*text.labels()} for text in predictions])
        found = [prediction["text"] for prediction in predictions.values()]
        return classification(found, [text.label for text in predictions])

    def predict(self, text: Text, scored: Scored) -> Prediction:
        ((_, logits),), labels = scored, self.labels
        if self._has_several:
            ids = np.flatnonzero(logits > 0).tolist()
            said, each = [labels[number] for number in ids], 0.5 + 0.5 * np.tanh(logits / 2)
            found = {"text": ", ".join(said), "labels": said, "ids": ids}
            return found | {"probabilities": dict(zip(labels, each.tolist(), strict=True))}
        weights, best = np.exp(logits - logits.max()), int(logits.argmax())
        if text.label:  # Scores need no probabilities, of which there are as many as labels.
            return {"text": labels[best]}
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

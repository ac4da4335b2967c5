"""Read labelled examples for fine-tuning. They are few enough to be held in memory."""

import re
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmp.data import encoder_inputs
from lmp.data.cache import Metadata, cached
from lmp.data.dataset import MEASURED_EXAMPLES, Dataset, set_names
from lmp.data.encoder_inputs import EncoderInput
from lmp.data.examples import Examples, facts_of
from lmp.data.holdout import hold_out, key_of, numbered, without_copies
from lmp.data.order import picked
from lmp.data.readers.files import FileSource
from lmp.data.readers.source import ReadStats
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.settings import DataSettings, Draft, Settings, TaskSettings
from lmp.storage import digest
from lmp.tasks.context import remedy
from lmp.tasks.finetune import labels_of

_HELD_OUT_SHARE = 0.1
_LISTED_LABELS = 20
# Ratings such as 3.5 stars are classes. More fractional labels than this suggest regression.
_MOST_GRADES = 20
# R, pandas, Excel and databases write these for a missing value.
_LIKE_MISSING = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Item(ABC):
    place = ""
    """This is the file and the line or row that the example comes from."""

    @classmethod
    @abstractmethod
    def read(cls, source: FileSource, task: Any, stats: ReadStats, scored: bool) -> Iterator[Self]:
        """Yield the examples of `source`. With `scored`, they are not trained on."""

    @classmethod
    def labelled(cls, items: list[Any], known: list[str], stats: ReadStats) -> list[Any]:
        """Return the examples that have a label, given the labels that are `known` so far."""
        return items

    @classmethod
    @abstractmethod
    def from_prompt(cls, prompt: str) -> Self:
        """Return an example whose label is to be predicted."""

    @classmethod
    @abstractmethod
    def implied(cls, items: Sequence[Any]) -> dict[str, Any]:
        """Return the task settings that follow from these training examples."""

    @abstractmethod
    def texts(self) -> tuple[str, ...]: ...

    @abstractmethod
    def content(self) -> Any:
        """Return a JSON value with everything in the example that affects training."""

    @abstractmethod
    def shown(self) -> str:
        """Return the example with its label, on one line for the user."""

    @abstractmethod
    def sequences(self, tokenizer: Tokenizer, settings: Settings[Any]) -> list[EncoderInput]:
        """Return the example's sequences, without their targets."""

    def check(self, task: Any) -> None:  # noqa: B027
        """Raise an error if the example does not have the form that the model expects."""

    def labels(self) -> Sequence[str]:
        """Return the label to predict at each position of the sequences, if there are labels."""
        return ()

    def group(self) -> Hashable:
        """Return a key that is shared by examples too alike to split for validation."""
        return self.texts()


Labelled = tuple[Item, EncoderInput]
"""This is an example with one of its sequences. A long example has several."""


@dataclass(frozen=True)
class LabelledSets:
    train: list[Labelled]
    valid: dict[str, list[Labelled]]
    remarks: list[str]

    @property
    def train_tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def valid_tokens(self) -> int:
        return sum(len(sequence.ids) for _, sequence in chain(*self.valid.values()))

    @property
    def lengths(self) -> np.ndarray:
        return np.array([[len(sequence.ids)] for _, sequence in self.train])


class _Items(Examples):
    def __init__(
        self,
        kind: type[Item],
        sources: Sequence[FileSource],
        data: DataSettings,
        task: TaskSettings,
        scored: bool,
    ) -> None:
        stats = ReadStats()
        found = (item for source in sources for item in kind.read(source, task, stats, scored))
        first = list(islice(found, data.max_documents))
        self.items: list[Item] = kind.labelled(first, labels_of(task), stats)
        self.sha256 = digest([item.content() for item in self.items])
        super().__init__(sources, data, facts_of(len(self.items), self.sha256, stats))

    def texts(self) -> Iterable[str]:
        return dict.fromkeys(text for item in self.items for text in item.texts())

    def keys(self) -> np.ndarray:
        """Return a key for each example that its copies share, whatever their labels."""
        return np.array([key_of(*item.texts()) for item in self.items])


class LabelledDataset(Dataset):
    item: type[Item]

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data, task = settings.data, settings.task.model_copy()
        train, valid = self.sources.train, self.sources.valid
        self._train = [_Items(self.item, train, data, task, False)] if train else []
        self._implied = self.item.implied(self._train[0].items) if train else {}
        task.fill(**self._implied)
        sets = [valid] if scoring else [[source] for source in valid]
        reading = data if scoring else data.model_copy(update={"max_documents": None})
        self._valid = [_Items(self.item, sources, reading, task, True) for sources in sets]
        self.train, self.valid = [*self._train], [*self._valid]
        self._check_labels(labels_of(task))
        for items in self._train + self._valid:
            for item in items.items:
                item.check(task)

    def describe(self) -> list[str]:
        lines = super().describe()
        if labels := self._implied.get("labels"):
            lines[0] += f"; {len(labels):,} labels: {_listed(labels)}"
        return lines

    def example(self) -> str:
        return (self._train + self._valid)[0].items[0].shown()

    def warnings(self) -> list[str]:
        found = super().warnings()
        counts = Counter(x for items in self._train for item in items.items for x in item.labels())
        plain = {label: unicodedata.normalize("NFKC", label).casefold() for label in counts}
        spellings = Counter(plain.values())
        if alike := sorted(label for label in counts if spellings[plain[label]] > 1):
            found.append(f"These labels look alike, but each is a class: {_listed(alike)}.")
        if missing := sorted(label for label in counts if label in _LIKE_MISSING):
            found.append(
                f"These labels may stand for a missing one, but each is a class: {_listed(missing)}"
                ". To leave their rows out, empty those cells."
            )
        if sum(count == 1 for count in counts.values()) > max(_LISTED_LABELS, len(counts) / 2):
            found.append(
                f"Most of the {len(counts):,} labels occur only once, so they cannot be learned. "
                "Check that data.label_field names the right column."
            )
        return found

    def fill_settings(self, draft: Draft, parent: Settings | None) -> None:
        """If the parent knows every label in the data, the run keeps its labels and head."""
        known, found = labels_of(parent.task) if parent else [], self._implied.get("labels")
        if found and {*found} <= {*known}:
            draft.task.fill(labels=known)
        draft.task.fill(**self._implied)

    def tokenize(self, tokenizer: Tokenizer) -> LabelledSets:
        def encode(items: Sequence[Item]) -> list[Labelled]:
            return [(item, sequence) for item in items for sequence in sequences[id(item)]]

        sequences = {
            id(item): own
            for items in self._train + self._valid
            for item, own in zip(items.items, self._sequences(items, tokenizer), strict=True)
        }
        train, sets, remarks = self._split()
        names = set_names(self.valid or self.train)
        valid = {name: encode(items) for name, items in zip(names, sets, strict=True)}
        found = encode(train)
        examples = list(chain(found, *valid.values()))
        cut = [item for item, sequence in examples if sequence.cut]
        total = len({id(item) for item, _ in examples})
        remarks += [self.cut_notice(cut, total, tokenizer)] if cut else []
        return LabelledSets(found, valid, remarks)

    def cut_notice(self, cut: list[Item], total: int, tokenizer: Tokenizer) -> str:
        longest = self._whole_lengths(cut, tokenizer).max()
        return (
            f"Cut {len(cut):,} of {total:,} examples short, to fit the context of "
            f"{self.settings.model.context:,} tokens. {remedy(longest, self.settings)}"
        )

    def example_lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        return self._whole_lengths(self._train[0].items, tokenizer)

    def _whole_lengths(self, items: list[Item], tokenizer: Tokenizer) -> np.ndarray:
        """Return how long some of the examples are if no context limits them."""
        model = self.settings.model.model_copy(update={"context": sys.maxsize})
        unlimited = replace(self.settings, model=model)
        measured = (items[number] for number in picked(len(items), MEASURED_EXAMPLES))
        return np.array([len(item.sequences(tokenizer, unlimited)[0].ids) for item in measured])

    def _sequences(self, items: _Items, tokenizer: Tokenizer) -> list[list[EncoderInput]]:
        """Return the sequences of each example. They are cached, and their labels are not."""

        def encode(folder: Path) -> Metadata:
            groups = [item.sequences(tokenizer, self.settings) for item in items.items]
            encoder_inputs.save(groups, folder / "sequences.npz")
            return {}

        windows = self.settings.task.model_dump(
            include={"doc_stride", "max_question", "max_answer"}
        )
        key = self.item.__name__, items.sha256, tokenizer.fingerprint, self.settings.model.context
        folder, _ = cached("sequences", [key, windows], encode)
        groups = encoder_inputs.load(folder / "sequences.npz")
        for item, group in zip(items.items, groups, strict=True):
            labels = iter(item.labels())
            for sequence in group:
                sequence.targets = list(islice(labels, len(sequence.positions)))
        return groups

    def _split(self) -> tuple[list[Item], list[list[Item]], list[str]]:
        """Return the training examples, those of each validation set, and remarks on copies."""
        valid = [given.items for given in self._valid]
        if not self._train:
            return [], valid, []
        (source,) = self._train
        keys = source.keys() if self.settings.data.keep_apart else None
        if not valid:
            groups = numbered(item.group() for item in source.items)
            division = hold_out(groups, keys, _HELD_OUT_SHARE, source.label, "text or article")
            valid = [[source.items[number] for number in division.valid]]
        elif keys is not None:
            division = without_copies(keys, [given.keys() for given in self._valid], source.label)
        else:
            return source.items, valid, []
        return [source.items[number] for number in division.train], valid, division.remarks

    def _check_labels(self, labels: list[str]) -> None:
        if not labels:
            return
        if len(labels) < 2:
            raise InputError(
                f'Every example in {self._train[0].label} has the label "{labels[0]}", so there is '
                "nothing to tell apart. Add others, or check that the right column is read."
            )
        if not labels_of(self.settings.task) and _are_measurements(labels):
            raise InputError(
                f"{self._train[0].label} has {len(labels):,} labels that are numbers on a scale "
                f"({_listed(labels)}), and classify does no regression. Round them to a few "
                "classes, or list them in task.labels if each is one."
            )
        known = set(labels)
        for item in (item for items in self._train + self._valid for item in items.items):
            for label in item.labels():
                if label not in known:
                    more = ", or list them all in task.labels" if self._train else ""
                    raise InputError(
                        f'{item.place} has the unknown label "{label}" (known: {_listed(labels)}). '
                        f"Correct it or remove the example{more}."
                    )


def _listed(labels: list[str]) -> str:
    return ", ".join(labels[:_LISTED_LABELS]) + ", ..." * (len(labels) > _LISTED_LABELS)


def _are_measurements(labels: list[str]) -> bool:
    many = len(labels) > _MOST_GRADES and all(map(_NUMBER.fullmatch, labels))
    return many and any("." in label for label in labels)

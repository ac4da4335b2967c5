"""Read labelled examples for fine-tuning. They are few enough to be held in memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

import numpy as np

from lmp.data.corpus import Corpus
from lmp.data.dataset import Dataset, held_out, set_names
from lmp.data.encoder_inputs import EncoderInput
from lmp.data.readers.plain import fragments
from lmp.data.readers.source import Fragment, ReadStats, Source
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.settings import DataSettings, Draft, Settings
from lmp.storage import digest
from lmp.tasks.finetune import labels_of

_LISTED_LABELS = 20
# Ratings such as 3.5 stars are classes. More fractional labels than this suggest regression.
_MOST_GRADES = 20
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Item(ABC):
    @classmethod
    @abstractmethod
    def open(
        cls, spec: str, settings: Settings[Any], stats: ReadStats
    ) -> tuple[str, Iterator[Self]]:
        """Return a spec that reopens this data from any directory, and the data's examples."""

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
    def sequences(self, tokenizer: Tokenizer, settings: Settings[Any]) -> list[EncoderInput]: ...

    def check(self, task: Any) -> None:  # noqa: B027
        """Raise an error if the example does not have the form that the model expects."""

    def labels(self) -> Iterator[tuple[str, str]]:
        """Yield the location in the data and the name of each label."""
        return iter(())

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


class _Items(Source):
    """This holds the examples of some DATA. As a `Source`, it gives their text to a tokenizer."""

    def __init__(
        self, kind: type[Item], specs: Sequence[str], settings: Settings, limited: bool
    ) -> None:
        self.settings: DataSettings = settings.data
        self._stats = ReadStats()
        opened = [kind.open(spec, settings, self._stats) for spec in specs]
        self.specs = [spec for spec, _ in opened]
        self.spec, most = self.specs[0], settings.data.max_documents if limited else None
        self.items = list(islice(chain.from_iterable(items for _, items in opened), most))
        if not self.items:
            raise InputError(f"{self.label} holds no examples. Give at least a few.")
        self.sha256 = digest([item.content() for item in self.items])

    def content(self) -> Any:
        return self.sha256

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        for text in dict.fromkeys(text for item in self.items for text in item.texts()):
            yield from fragments(text, True)

    def describe(self) -> str:
        count = f"{len(self.items):,} example{'s' * (len(self.items) != 1)}"
        more = f" and {len(self.specs) - 1} more" if len(self.specs) > 1 else ""
        return f"{self.label}{more}: {'; '.join([count, *self._stats.remarks()])}"


class LabelledDataset(Dataset):
    item: type[Item]

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data = settings.data
        self._train = [_Items(self.item, data.train, settings, limited=True)] if data.train else []
        sets = [data.valid] if scoring else [[spec] for spec in data.valid]
        self._valid = [_Items(self.item, specs, settings, limited=scoring) for specs in sets]
        self.train = [Corpus([items], data, limited=False) for items in self._train]
        self.valid = [Corpus([items], data, limited=False) for items in self._valid]
        self._implied = self.item.implied(self._train[0].items) if data.train else {}
        task = settings.task.model_copy()
        task.fill(**self._implied)
        self._check_labels(labels_of(task))
        for items in self._train + self._valid:
            for item in items.items:
                item.check(task)

    def locations(self) -> dict[str, list[str]]:
        return {
            "data.train": [spec for items in self._train for spec in items.specs],
            "data.valid": [spec for items in self._valid for spec in items.specs],
        }

    def describe(self) -> list[str]:
        lines = [items.describe() for items in self._train + self._valid]
        if labels := self._implied.get("labels"):
            lines[0] += f"; {len(labels):,} labels: {_listed(labels)}"
        return lines

    def fingerprints(self) -> dict[str, list[str]]:
        return {
            "train": [items.sha256 for items in self._train],
            "valid": [items.sha256 for items in self._valid],
        }

    def fill_settings(self, draft: Draft, parent: Settings | None) -> None:
        """If the parent knows every label in the data, the run keeps its labels and head."""
        known, found = labels_of(parent.task) if parent else [], self._implied.get("labels")
        if found and {*found} <= {*known}:
            draft.task.fill(labels=known)
        draft.task.fill(**self._implied)

    def tokenize(self, tokenizer: Tokenizer) -> LabelledSets:
        def encode(items: Sequence[Item]) -> list[Labelled]:
            return [(x, one) for x in items for one in x.sequences(tokenizer, self.settings)]

        train, sets = self._split()
        names = set_names(self.valid or self.train)
        valid = {name: encode(items) for name, items in zip(names, sets, strict=True)}
        found = encode(train)
        cut = sum(sequence.cut for _, sequence in chain(found, *valid.values()))
        remark = f"Cut {cut:,} of the examples short, to fit model.context or task.max_question."
        return LabelledSets(found, valid, [remark] if cut else [])

    def overlaps(self, prepared: LabelledSets) -> dict[str, float]:
        seen = {item.texts() for item, _ in prepared.train}
        return {
            name: sum(item.texts() in seen for item, _ in labelled) / len(labelled)
            for name, labelled in prepared.valid.items()
        }

    def _split(self) -> tuple[list[Item], list[list[Item]]]:
        """Return the training and validation examples. A group is held out as a whole."""
        train = self._train[0].items if self._train else []
        if self._valid:
            return train, [items.items for items in self._valid]
        groups = list(dict.fromkeys(item.group() for item in train))
        if len(groups) < 2:
            raise InputError(
                f"{self._train[0].label} has one text or article, so none can be held out for "
                "validation. Give more, or --valid."
            )
        held = {groups[number] for number in held_out(len(groups), 0.1)}
        valid = [item for item in train if item.group() in held]
        return [item for item in train if item.group() not in held], [valid]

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
            for place, label in item.labels():
                if label not in known:
                    more = ", or list them all in task.labels" if self._train else ""
                    raise InputError(
                        f'{place} has the unknown label "{label}" (known: {_listed(labels)}). '
                        f"Correct it or remove the example{more}."
                    )


def _listed(labels: list[str]) -> str:
    return ", ".join(labels[:_LISTED_LABELS]) + ", ..." * (len(labels) > _LISTED_LABELS)


def _are_measurements(labels: list[str]) -> bool:
    many = len(labels) > _MOST_GRADES and all(map(_NUMBER.fullmatch, labels))
    return many and any("." in label for label in labels)

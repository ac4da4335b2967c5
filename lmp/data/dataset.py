"""Open a run's training and validation data from its settings, and tokenize it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np

from lmp.data.corpus import Corpus
from lmp.data.order import picked
from lmp.data.overlap import shared_share
from lmp.data.tokenizers import train_tokenizer
from lmp.data.tokenizers.base import Tokenizer
from lmp.data.tokens import TokenStream, tokenize, tokenize_holding_out
from lmp.errors import InputError
from lmp.settings import Draft, Settings, TokenizerSettings, differences
from lmp.terminal import log

_OVERLAP_WARNING_THRESHOLD = 0.25


class Prepared(Protocol):
    """This is the tokenized data, in a form that depends on the task."""

    @property
    def train_tokens(self) -> int: ...

    @property
    def valid_tokens(self) -> int: ...

    @property
    def lengths(self) -> np.ndarray:
        """Return the token counts of the training examples or documents, as [examples, sides]."""

    @property
    def remarks(self) -> list[str]:
        """Return notes for the user on what was dropped or truncated."""


class Dataset(ABC):
    train: list[Corpus]
    valid: list[Corpus]

    kept_for_scoring: tuple[str, ...] = ("field", "pair_field", "label_field")
    """Other data is scored with the run's values of these data settings."""

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        """With `scoring`, all of `data.valid` is one set, and there is nothing to train on."""
        if not (settings.data.train or settings.data.valid):
            raise InputError("There is no text to train on. Give DATA: a file, a folder or a glob.")
        self.settings = settings

    @abstractmethod
    def locations(self) -> dict[str, list[str]]:
        """Return the settings that find the same data from any working directory."""

    @abstractmethod
    def tokenize(self, tokenizer: Tokenizer) -> Prepared: ...

    @abstractmethod
    def overlaps(self, prepared: Any) -> Mapping[str, float]:
        """Return the fraction of each validation set that is also in the training data."""

    def describe(self) -> list[str]:
        return [corpus.describe() for corpus in self.train + self.valid]

    def fingerprints(self) -> dict[str, list[str]]:
        return {
            "train": [corpus.stats.text_sha256 for corpus in self.train],
            "valid": [corpus.stats.text_sha256 for corpus in self.valid],
        }

    def fill_settings(self, draft: Draft[Any], parent: Settings | None) -> None:  # noqa: B027
        """Fill in the settings that follow from the data, for a new run from `parent`."""

    def train_tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        return train_tokenizer(self.train, settings)

    def warn_of_overlap(self, prepared: Prepared) -> None:
        for name, share in self.overlaps(prepared).items():
            if share >= _OVERLAP_WARNING_THRESHOLD:
                log.warning(
                    f'The validation text "{name}" is also in the training text, wholly or in '
                    "part, so its score will look better than it is."
                )


def set_names(corpora: list[Corpus]) -> list[str]:
    """Return a short, distinct name for each corpus that is safe in the name of a metric."""
    names: list[str] = []
    for corpus in corpora:
        stem = PurePath(corpus.specs[0]).name.partition(".")[0]
        name = re.sub(r"[^\w-]+", "_", stem).strip("_") or "text"
        names.append(f"{name}.{len(names) + 1}" if name in names else name)
    return names


def held_out(count: int, share: float) -> np.ndarray:
    """Return the indices of the examples to validate on, no more than a stable score needs."""
    return picked(count, min(2000, max(1, round(share * count))))


@dataclass(frozen=True)
class Streams:
    train: list[TokenStream]
    valid: dict[str, TokenStream]
    remarks: list[str] = field(default_factory=list)

    @property
    def train_tokens(self) -> int:
        return sum(stream.tokens for stream in self.train)

    @property
    def valid_tokens(self) -> int:
        return sum(stream.tokens for stream in self.valid.values())

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(stream.documents) for stream in self.train])


class TextDataset(Dataset):
    """This is unlabelled text. The training sources form one corpus, unless they have weights."""

    kept_for_scoring = ("document",)

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data = settings.data
        if scoring:
            self.train, self.valid = [], [Corpus(data.valid, data)]
        else:
            groups = [[spec] for spec in data.train] if data.weights else [data.train]
            self.train = [Corpus(specs, data) for specs in groups if specs]
            self.valid = [Corpus([spec], data, limited=False) for spec in data.valid]

    def locations(self) -> dict[str, list[str]]:
        return {
            "data.train": [spec for corpus in self.train for spec in corpus.specs],
            "data.valid": [spec for corpus in self.valid for spec in corpus.specs],
        }

    def tokenize(self, tokenizer: Tokenizer) -> Streams:
        if self.valid:
            train = [tokenize(corpus, tokenizer) for corpus in self.train]
            valid = [tokenize(corpus, tokenizer) for corpus in self.valid]
        else:
            pairs = [tokenize_holding_out(corpus, tokenizer) for corpus in self.train]
            train, valid = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return Streams(train, dict(zip(set_names(self.valid or self.train), valid, strict=True)))

    def overlaps(self, prepared: Streams) -> dict[str, float]:
        return {
            name: sum(shared_share(valid, train) for train in prepared.train)
            for name, valid in prepared.valid.items()
        }


def text_differences(old: Mapping[str, list[str]], new: Mapping[str, list[str]]) -> list[str]:
    """Return a line for the training and for the validation text, if its fingerprints differ."""
    before, after = (
        {f"data.{part}: text_sha256": [one[:12] for one in sums] for part, sums in side.items()}
        for side in (old, new)
    )
    return differences(before, after)

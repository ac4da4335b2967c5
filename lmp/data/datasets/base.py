"""What training and scoring may assume about the data of any task."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np

from lmp.config.layers import Layer
from lmp.config.schema import Settings, TokenizerSettings
from lmp.data.corpus import Corpus
from lmp.data.order import picked
from lmp.data.tokenizers import Tokenizer, train_tokenizer
from lmp.terminal import log

_WORRYING_OVERLAP = 0.25


class Prepared(Protocol):
    """The data as tokens, in a form that its task knows."""

    @property
    def train_tokens(self) -> int: ...

    @property
    def valid_tokens(self) -> int: ...

    @property
    def lengths(self) -> np.ndarray:
        """Of the training examples as [examples, sides], or of running text's documents."""

    @property
    def remarks(self) -> list[str]:
        """What was dropped or cut."""


class Dataset(ABC):
    train: list[Corpus]
    valid: list[Corpus]
    vocabulary_factor = 1
    """How much larger than usual a default vocabulary should be."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def locations(self) -> dict[str, list[str]]:
        """The settings that find the same data from any working directory."""

    @abstractmethod
    def tokenize(self, tokenizer: Tokenizer) -> Prepared: ...

    @abstractmethod
    def overlaps(self, prepared: Any) -> Mapping[str, float]:
        """The share of each validation set that is also trained on."""

    def describe(self) -> list[str]:
        return [corpus.describe() for corpus in self.train + self.valid]

    def fingerprints(self) -> dict[str, list[str]]:
        return {
            "train": [corpus.stats.text_sha256 for corpus in self.train],
            "valid": [corpus.stats.text_sha256 for corpus in self.valid],
        }

    def implied(self) -> Layer:
        """The settings that follow from the data."""
        return {}

    def train_tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        return train_tokenizer(self.train, settings)

    def warn_of_overlap(self, prepared: Prepared) -> None:
        for name, share in self.overlaps(prepared).items():
            if share >= _WORRYING_OVERLAP:
                log.warning(
                    f'The validation text "{name}" is also in the training text, wholly or in '
                    "part, so its score will look better than it is."
                )


def set_names(corpora: list[Corpus]) -> list[str]:
    """Short, distinct names that are safe in a tag."""
    names: list[str] = []
    for corpus in corpora:
        stem = PurePath(corpus.specs[0]).name.partition(".")[0]
        name = re.sub(r"[^\w-]+", "_", stem).strip("_") or "text"
        names.append(f"{name}.{len(names) + 1}" if name in names else name)
    return names


def held_out(count: int, share: float) -> np.ndarray:
    """Which of `count` examples to validate on: no more than a steady score needs."""
    return picked(count, min(2000, max(1, round(share * count))))

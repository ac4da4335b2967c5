"""A run's training and validation text, from the settings to token streams."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from lmp.config.schema import DataSettings
from lmp.data.corpus import Corpus
from lmp.data.overlap import shared_share
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokens import TokenStream, tokenize, tokenize_holding_out
from lmp.errors import InputError
from lmp.terminal import log


@dataclass(frozen=True)
class Streams:
    train: list[TokenStream]
    valid: dict[str, TokenStream]

    @property
    def train_tokens(self) -> int:
        return sum(stream.tokens for stream in self.train)

    @property
    def valid_tokens(self) -> int:
        return sum(stream.tokens for stream in self.valid.values())


class Dataset:
    """With weights each training source is a corpus of its own; without, they are one."""

    def __init__(self, settings: DataSettings) -> None:
        if not settings.train:
            raise InputError("There is no text to train on. Give DATA: a file, a folder or a glob.")
        groups = [[spec] for spec in settings.train] if settings.weights else [settings.train]
        self.train = [Corpus(specs, settings) for specs in groups]
        self.valid = [Corpus([spec], settings, limited=False) for spec in settings.valid]

    def locations(self) -> dict[str, list[str]]:
        """The settings that find the same text from any working directory."""
        return {
            "data.train": [spec for corpus in self.train for spec in corpus.specs],
            "data.valid": [spec for corpus in self.valid for spec in corpus.specs],
        }

    def fingerprints(self) -> dict[str, list[str]]:
        return {
            "train": [corpus.survey.text_sha256 for corpus in self.train],
            "valid": [corpus.survey.text_sha256 for corpus in self.valid],
        }

    def tokenize(self, tokenizer: Tokenizer) -> Streams:
        if self.valid:
            train = [tokenize(corpus, tokenizer) for corpus in self.train]
            valid = [tokenize(corpus, tokenizer) for corpus in self.valid]
        else:
            pairs = [tokenize_holding_out(corpus, tokenizer) for corpus in self.train]
            train, valid = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return Streams(train, dict(zip(set_names(self.valid or self.train), valid, strict=True)))

    def warn_of_overlap(self, streams: Streams) -> None:
        for name, valid in streams.valid.items():
            if sum(shared_share(valid, train) for train in streams.train) >= 0.25:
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

"""Running text, as streams of tokens."""

from dataclasses import dataclass, field

import numpy as np

from lmp.config.schema import Settings
from lmp.data.corpus import Corpus
from lmp.data.datasets.base import Dataset, set_names
from lmp.data.overlap import shared_share
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokens import TokenStream, tokenize, tokenize_holding_out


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
    """With weights each training source is a corpus of its own; without, they are one."""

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

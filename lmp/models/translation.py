"""What the two translation models have in common: their tables, and how they are called."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from lmp.config.schema import Settings, chosen
from lmp.models.network import Writer
from lmp.models.parameters import Start, table
from lmp.models.primitives import Primitives


@dataclass
class Translating:
    """The state of decoding. Whatever a model keeps in it has the rows as its first axis."""

    ops: Primitives
    lengths: Tensor
    """Of the sources."""
    kept: list[Tensor]
    length: int = 0
    attention: Tensor = field(init=False)
    """Of the last step, as [rows, source tokens]."""

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.lengths.device)
        self.lengths = self.lengths[rows]
        self.kept = [value.index_select(0, rows) for value in self.kept]


class Translator(Writer):
    encoder: nn.Module
    decoder: nn.Module

    def __init__(self, settings: Settings, vocab_size: int, start: Start) -> None:
        model = settings.model
        super().__init__(chosen(model.dropout))
        self.vocab_size, self.context = vocab_size, chosen(model.context)
        self.width = width = chosen(model.width)
        self.embedding = table("head" if model.tied else "embedding", start, vocab_size, width)
        separate = settings.tokenizer.separate
        self.source_embedding = table("embedding", start, vocab_size, width) if separate else None
        self.head = None if model.tied else table("head", start, vocab_size, width)

    @property
    def source_table(self) -> Tensor:
        return self.embedding if self.source_embedding is None else self.source_embedding

    @property
    def output_table(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def halves(self) -> list[Sequence[Tensor]]:
        """The parameters that `encode` uses, and those that the rest does."""
        return [
            [self.source_table, *self.encoder.parameters()],
            [self.embedding, *self.decoder.parameters(), self.output_table],
        ]

    def flops_per_token(self) -> int:
        """For each token of the target, with one of the source. Attention is left out."""
        return 6 * (self.weight_count("matrix") + self.vocab_size * self.width)

    @abstractmethod
    def encode(self, source: Tensor, lengths: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, encoded: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
        """What the head reads after each of `ids`. `lengths` are those of the sources."""

    @abstractmethod
    def start(self, source: Tensor, lengths: Tensor) -> Translating:
        """Begin decoding, one token a step. The weights must not change until it ends."""

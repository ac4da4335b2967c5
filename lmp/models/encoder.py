"""The body that stock BERT and stock ELECTRA have in common."""

from collections.abc import Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from lmp.config.schema import ModelSettings, Settings, chosen
from lmp.models import neighbours
from lmp.models.layers import EncoderLayer, LayerNorm, LayerShape, Linear
from lmp.models.network import Module, Network
from lmp.models.parameters import constant, normal, parameter, table, table_rows
from lmp.models.primitives import Primitives

SEGMENTS = 2
# With more, the tied table's random logits would start far from even.
_FIRST_HEAD_GAIN = 0.3


class Embeddings(Module):
    def __init__(
        self, model: ModelSettings, vocab_size: int, *readers: LayerShape, tied: bool
    ) -> None:
        super().__init__(chosen(model.dropout))
        self.width = width = chosen(model.embedding_width)
        self.waves = neighbours.wave_count(width // 2, *(s.width // s.heads for s in readers))
        std, places = neighbours.TOKEN_STD, neighbours.positions(self.waves)
        self.tokens = table("head" if tied else "embedding", normal(std), vocab_size, width)
        self.positions = parameter("embedding", places, chosen(model.positions), width)
        self.segments = parameter("embedding", normal(std / 5), SEGMENTS, width)
        self.norm = LayerNorm(width, chosen(model.norm_eps))

    def forward(self, ids: Tensor, segments: Tensor, ops: Primitives) -> Tensor:
        places = F.embedding(segments, self.segments) + self.positions[: ids.shape[1]]
        return ops.dropout(self.norm(ops.embed(ids, self.tokens, 0.0) + places), self.dropout)


class Stack(Module):
    """Layers, after a projection if the embeddings have another width."""

    def __init__(self, embeddings: Embeddings, shape: LayerShape, layers: int) -> None:
        super().__init__()
        inputs, width, waves = embeddings.width, shape.width, embeddings.waves
        passing = neighbours.projection(waves)
        self.projection = None if inputs == width else Linear(inputs, width, passing)
        starts = (neighbours.qkv(waves, shape.heads, layer) for layer in range(layers))
        self.blocks = nn.ModuleList(EncoderLayer(shape, start) for start in starts)

    def enter(self, embedded: Tensor, ops: Primitives) -> Tensor:
        return (self.projection(embedded, ops) if self.projection else embedded).float()

    def forward(self, embedded: Tensor, lengths: Tensor, ops: Primitives) -> Tensor:
        hidden = self.enter(embedded, ops)
        for block in self.blocks:
            hidden = block(hidden, lengths)
        return hidden


class MaskedHead(Module):
    """Guesses tokens with the table that embeds them, at the chosen positions only."""

    def __init__(self, inputs: int, model: ModelSettings, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size, width = vocab_size, chosen(model.embedding_width)
        self.dense = Linear(inputs, width)
        self.norm = LayerNorm(width, chosen(model.norm_eps), _FIRST_HEAD_GAIN)
        self.bias = parameter("vector", constant(0), table_rows(vocab_size))

    def forward(self, hidden: Tensor, positions: Tensor, tokens: Tensor, ops: Primitives) -> Tensor:
        picked = hidden.take_along_dim(positions[..., None], 1)
        logits = ops.linear(self.norm(ops.gelu(self.dense(picked, ops))), tokens, self.bias)
        # Even a slice of everything would cost a copy on the way back.
        padded = len(tokens) > self.vocab_size
        return (logits[..., : self.vocab_size] if padded else logits).float()


class Encoder(Network):
    """`embed`, then `blocks`; each subclass adds its heads."""

    tied: ClassVar[bool] = False
    """Whether a head guesses tokens with the table that embeds them."""

    def __init__(self, settings: Settings, vocab_size: int, *others: LayerShape) -> None:
        """`others` are the shapes of any more stacks that will read the embeddings."""
        model = settings.model
        super().__init__(chosen(model.dropout))
        self.vocab_size, self.context = vocab_size, chosen(model.context)
        self.shape, self.positions = LayerShape.of(model, gelu=True), chosen(model.positions)
        self.embeddings = Embeddings(model, vocab_size, self.shape, *others, tied=self.tied)
        self.encoder = Stack(self.embeddings, self.shape, chosen(model.layers))

    @property
    def blocks(self) -> nn.ModuleList:
        return self.encoder.blocks

    @property
    def units(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that are used before the blocks, and those that are used after them."""
        projection = self.encoder.projection.parameters() if self.encoder.projection else ()
        heads = [part for part in self.children() if part not in (self.embeddings, self.encoder)]
        after: list[Tensor] = [value for head in heads for value in head.parameters()]
        if self.tied:
            after.append(self.embeddings.tokens)
        return [*self.embeddings.parameters(), *projection], after

    def flops_per_token(self) -> int:
        attention = len(self.blocks) * self.shape.width * self.context
        return 6 * self.weight_count("matrix") + 12 * attention

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        return self.shape.kept_bytes(value_bytes)

    def embed(self, ids: Tensor, segments: Tensor) -> Tensor:
        ops = self.primitives()
        return self.encoder.enter(self.embeddings(ids, segments, ops), ops)

    def forward(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        ops = self.primitives()
        return self.encoder(self.embeddings(ids, segments, ops), lengths, ops)


class MaskedModel(Encoder):
    """An encoder that can guess hidden tokens."""

    tied = True
    guess_bias: str
    """The name of its head's bias for each token."""

    def __init__(self, settings: Settings, vocab_size: int, *others: LayerShape) -> None:
        super().__init__(settings, vocab_size, *others)
        self._guesses = round(chosen(settings.task.mask_ratio) * vocab_size)

    def guess(self, ids: Tensor, segments: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
        """The logits at `positions[rows, count]`."""
        raise NotImplementedError

    def flops_per_token(self) -> int:
        return super().flops_per_token() + 6 * self._guesses * self.embeddings.width

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """With its share of the logits, of which three copies meet."""
        return super().block_bytes(value_bytes, fused) + 12 * self._guesses // len(self.blocks)

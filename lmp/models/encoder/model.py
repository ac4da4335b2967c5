"""This module holds the encoder that BERT and ELECTRA have in common, without any heads."""

import torch.nn.functional as F
from torch import Tensor, nn

from lmp.kernels.plain import Ops
from lmp.models.base import Module
from lmp.models.encoder import EncoderSettings, initializers
from lmp.models.layers import EncoderLayer, LayerNorm, LayerShape, Linear
from lmp.models.parameters import normal, parameter, vocab_matrix

SEGMENTS = 2


class Embeddings(Module):
    def __init__(
        self, model: EncoderSettings, vocab_size: int, *readers: LayerShape, tied: bool
    ) -> None:
        super().__init__(model.dropout)
        self.width = width = model.embedding_width
        self.waves = initializers.wave_count(width // 2, *(s.width // s.heads for s in readers))
        std, places = initializers.TOKEN_STD, initializers.positions(self.waves)
        self.tokens = vocab_matrix("head" if tied else "embedding", normal(std), vocab_size, width)
        self.positions = parameter("embedding", places, model.positions, width)
        self.segments = parameter("embedding", normal(std / 5), SEGMENTS, width)
        self.norm = LayerNorm(width, model.norm_eps)

    def forward(self, ids: Tensor, segments: Tensor, ops: Ops) -> Tensor:
        places = F.embedding(segments, self.segments) + self.positions[: ids.shape[1]]
        return ops.dropout(self.norm(ops.embed(ids, self.tokens, 0.0) + places), self.dropout_rate)


class Stack(Module):
    """This is a stack of encoder layers, after a projection if the embeddings' width differs."""

    def __init__(self, embeddings: Embeddings, shape: LayerShape, layers: int) -> None:
        super().__init__()
        inputs, width, waves = embeddings.width, shape.width, embeddings.waves
        passing = initializers.projection(waves)
        self.projection = None if inputs == width else Linear(inputs, width, passing)
        qkvs = (initializers.qkv(waves, shape.heads, layer) for layer in range(layers))
        self.blocks = nn.ModuleList(EncoderLayer(shape, qkv) for qkv in qkvs)

    def enter(self, embedded: Tensor, ops: Ops) -> Tensor:
        return (self.projection(embedded, ops) if self.projection else embedded).float()

    def forward(self, embedded: Tensor, lengths: Tensor, ops: Ops) -> Tensor:
        hidden = self.enter(embedded, ops)
        for block in self.blocks:
            hidden = block(hidden, lengths)
        return hidden


class Encoder(Module):
    def __init__(
        self, model: EncoderSettings, vocab_size: int, *others: LayerShape, tied: bool = False
    ) -> None:
        """`others` are the shapes of any more stacks that will read the embeddings. If `tied`, a
        head predicts tokens with the token embedding as its weight."""
        super().__init__()
        self.shape = layer_shape(model)
        self.tied = tied
        self.embeddings = Embeddings(model, vocab_size, self.shape, *others, tied=tied)
        self.stack = Stack(self.embeddings, self.shape, model.layers)

    def embed(self, ids: Tensor, segments: Tensor) -> Tensor:
        """Return the first block's input."""
        ops = self.ops()
        return self.stack.enter(self.embeddings(ids, segments, ops), ops)

    def forward(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        return self.stack(self.embeddings(ids, segments, ops), lengths, ops)


def layer_shape(model: EncoderSettings) -> LayerShape:
    return LayerShape.of(model, norm_first=False, gelu=True)

"""This module holds the encoder that BERT and ELECTRA have in common, without any heads."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.data.encoder_inputs import EncoderInput, pack
from lmp.kernels.plain import Ops
from lmp.models.base import Module, Network
from lmp.models.encoder import EncoderSettings, initializers
from lmp.models.layers import EncoderLayer, LayerNorm, LayerShape, Linear
from lmp.models.parameters import normal, parameter, vocab_matrix
from lmp.settings import Settings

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


class Encoder(Network):
    """An encoder runs `embed` and then each of `blocks`. Each subclass adds its heads."""

    gathers_in_16_bits = True
    tied = False
    """If true, a head predicts tokens with the token embedding as its weight."""

    def __init__(
        self, settings: Settings[Any, EncoderSettings], vocab_size: int, *others: LayerShape
    ) -> None:
        """`others` are the shapes of any more stacks that will read the embeddings."""
        super().__init__(settings, vocab_size)
        model = settings.model
        self.shape = LayerShape.of(model, norm_first=False, gelu=True)
        self.positions = model.positions
        self.embeddings = Embeddings(model, vocab_size, self.shape, *others, tied=self.tied)
        self.encoder = Stack(self.embeddings, self.shape, model.layers)

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.encoder.blocks

    def embed(self, ids: Tensor, segments: Tensor) -> Tensor:
        ops = self.ops()
        return self.encoder.enter(self.embeddings(ids, segments, ops), ops)

    def forward(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        return self.encoder(self.embeddings(ids, segments, ops), lengths, ops)

    @torch.no_grad()
    def map_batches(
        self, function: Callable[..., Iterable[Any]], inputs: Sequence[EncoderInput], tokens: int
    ) -> list[Any]:
        """Return a result for each input, computed in batches of about `tokens` tokens.

        Inputs of similar length share a batch. `function` gets a batch and then the arguments of
        `forward`, and yields the batch's results.
        """
        results: dict[int, Any] = {}
        order = sorted(range(len(inputs)), key=lambda number: -len(inputs[number].ids))
        while (done := len(results)) < len(order):
            length = len(inputs[order[done]].ids)
            batch = [inputs[number] for number in order[done : done + max(1, tokens // length)]]
            arguments = (torch.from_numpy(x).to(self.device) for x in pack(batch, length).values())
            results |= zip(order[done:], function(batch, *arguments), strict=False)
        return [results[number] for number in range(len(inputs))]

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        projection = self.encoder.projection.parameters() if self.encoder.projection else ()
        heads = [part for part in self.children() if part not in (self.embeddings, self.encoder)]
        after: list[Tensor] = [value for head in heads for value in head.parameters()]
        if self.tied:
            after.append(self.embeddings.tokens)
        return [*self.embeddings.parameters(), *projection], after

    def flops_per_token(self) -> int:
        attention = len(self.blocks) * self.shape.width * self.context
        return super().flops_per_token() + 12 * attention

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        return self.shape.kept_bytes(value_bytes)

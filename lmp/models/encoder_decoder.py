"""The encoder-decoder Transformer."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor, nn

from lmp.config.schema import Settings, chosen
from lmp.models.layers import DecoderLayer, EncoderLayer, LayerMemory, LayerNorm, LayerShape
from lmp.models.network import Module
from lmp.models.parameters import normal, sinusoids
from lmp.models.primitives import Primitives
from lmp.models.translation import Translating, Translator


class Half(Module):
    def __init__(
        self, layer: type[EncoderLayer | DecoderLayer], shape: LayerShape, count: int
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(layer(shape) for _ in range(count))
        self.norm = LayerNorm(shape.width, shape.norm_eps) if shape.norm_first else nn.Identity()

    def forward(self, hidden: Tensor, *context: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden, *context)
        return self.norm(hidden)


class EncoderDecoder(Translator):
    encoder: Half
    decoder: Half

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        model = settings.model
        super().__init__(settings, vocab_size, normal(0.5 * chosen(model.width) ** -0.5))
        self.shape = LayerShape.of(model, gelu=False)
        self.encoder = Half(EncoderLayer, self.shape, chosen(model.layers))
        self.decoder = Half(DecoderLayer, self.shape, chosen(model.layers))

    @property
    def units(self) -> Sequence[nn.Module]:
        return [*self.encoder.blocks, *self.decoder.blocks]

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """A decoder layer keeps about half as much again as an encoder layer."""
        return self.shape.kept_bytes(value_bytes) * 5 // 4

    def encode(self, source: Tensor, lengths: Tensor) -> Tensor:
        return self.encoder(self._embed(source, self.source_table, self.primitives()), lengths)

    def decode(self, encoded: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
        return self.decoder(self._embed(ids, self.embedding, self.primitives()), encoded, lengths)

    @torch.no_grad()
    def start(self, source: Tensor, lengths: Tensor) -> Translating:
        ops, encoded = self.primitives(frozen=True), self.encode(source, lengths)
        memories = [layer.start(ops, encoded) for layer in self._decoder_layers()]
        return Translating(ops, lengths, _flattened(memories))

    @torch.no_grad()
    def step(self, ids: Tensor, state: Translating) -> Tensor:
        ops, kept = state.ops, state.kept
        hidden = self._embed(ids, self.embedding, ops, state.length)
        each = len(fields(LayerMemory))
        memories = [LayerMemory(*kept[first : first + each]) for first in range(0, len(kept), each)]
        for layer, memory in zip(self._decoder_layers(), memories, strict=True):
            hidden, state.attention = layer.step(ops, hidden, memory, state.lengths)
        state.kept, state.length = _flattened(memories), state.length + 1
        return self.logits(self.decoder.norm(hidden[:, 0]), ops)

    def _embed(self, ids: Tensor, table: Tensor, ops: Primitives, first: int = 0) -> Tensor:
        places = sinusoids(first + ids.shape[1], self.width, 10000.0)[first:].to(ids.device)
        return ops.dropout(ops.embed(ids, table, 0.0) * self.width**0.5 + places, self.dropout)

    def _decoder_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.decoder.blocks if isinstance(layer, DecoderLayer)]


def _flattened(memories: list[LayerMemory]) -> list[Tensor]:
    return [value for memory in memories for value in vars(memory).values()]

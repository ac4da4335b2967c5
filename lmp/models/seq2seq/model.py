"""This module holds the encoder-decoder Transformer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from lmp.kernels.plain import Ops, attend, split_heads, within
from lmp.models.base import Module, TranslationState, Translator
from lmp.models.layers import EncoderLayer, Layer, LayerNorm, LayerShape, Linear
from lmp.models.parameters import constant, normal
from lmp.models.seq2seq import Seq2SeqSettings
from lmp.settings import Settings


@dataclass
class LayerMemory:
    """This is a decoder layer's KV cache. Each tensor is [batch, heads, tokens, head width]."""

    source_keys: Tensor
    source_values: Tensor
    keys: Tensor
    values: Tensor


class DecoderLayer(Layer):
    """This layer applies causal self-attention, cross-attention and then a feed-forward layer."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        width = shape.width
        self.source_q = Linear(width, width)
        self.source_kv = Linear(width, 2 * width)
        self.source_out = Linear(width, width, constant(0))
        self.source_norm = LayerNorm(width, shape.norm_eps)

    def forward(self, hidden: Tensor, source: Tensor, lengths: Tensor) -> Tensor:
        ops, heads = self.ops(), self.shape.heads

        def cross_attend(x: Tensor) -> Tensor:
            q, kv = self.source_q(x, ops), self.source_kv(source, ops)
            return ops.cross_attention(q, kv, heads, lengths)

        hidden = self._attend(ops, hidden, None)
        hidden = self._add(ops, hidden, self.source_norm, cross_attend, self.source_out)
        return self._feed_forward(ops, hidden)

    def start(self, ops: Ops, source: Tensor) -> LayerMemory:
        k, v = split_heads(self.source_kv(source, ops), 2, self.shape.heads)
        return LayerMemory(k, v, k[:, :, :0], v[:, :, :0])

    def step(
        self, ops: Ops, hidden: Tensor, memory: LayerMemory, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Decode one token of each sequence.

        Return the output, and the cross-attention weights averaged over the heads.
        """
        heads, found = self.shape.heads, []

        def self_attend(x: Tensor) -> Tensor:
            q, k, v = split_heads(self.qkv(x, ops), 3, heads)
            memory.keys = torch.cat((memory.keys, k), 2)
            memory.values = torch.cat((memory.values, v), 2)
            return attend(q, memory.keys, memory.values, None)

        def cross_attend(x: Tensor) -> Tensor:
            (q,) = split_heads(self.source_q(x, ops), 1, heads)
            scores = (q * q.shape[-1] ** -0.5) @ memory.source_keys.mT
            real = within(lengths, scores.shape[-1])[:, None, None]
            weights = scores.masked_fill(~real, -torch.inf).softmax(-1)
            found.append(weights.mean((1, 2)))
            return (weights @ memory.source_values).transpose(1, 2).flatten(2)

        hidden = self._add(ops, hidden, self.attention_norm, self_attend, self.attention_out)
        hidden = self._add(ops, hidden, self.source_norm, cross_attend, self.source_out)
        return self._feed_forward(ops, hidden), found[0]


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


class Seq2Seq(Translator):
    encoder: Half
    decoder: Half
    gathers_in_16_bits = True

    def __init__(self, settings: Settings[Any, Seq2SeqSettings], vocab_size: int) -> None:
        model = settings.model
        super().__init__(settings, vocab_size, normal(0.5 * model.width**-0.5))
        self.shape = LayerShape.of(model, norm_first=model.norm_first, gelu=False)
        self.encoder = Half(EncoderLayer, self.shape, model.layers)
        self.decoder = Half(DecoderLayer, self.shape, model.layers)
        self._places = torch.empty(0)

    def build_tables(self) -> None:
        with torch.inference_mode(False):  # A table made while generating must serve training too.
            self._places = _sinusoids(self.context, self.width).to(self.device)

    def all_blocks(self) -> Sequence[nn.Module]:
        return [*self.encoder.blocks, *self.decoder.blocks]

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """Average the two kinds of layer: a decoder's keeps about 1.5 times an encoder's."""
        return self.shape.kept_bytes(value_bytes) * 5 // 4

    def encode(self, source: Tensor, lengths: Tensor) -> Tensor:
        return self.encoder(self._embed(source, self.source_weight, self.ops()), lengths)

    def decode(self, encoded: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
        return self.decoder(self._embed(ids, self.embedding, self.ops()), encoded, lengths)

    @torch.no_grad()
    def start(self, source: Tensor, lengths: Tensor) -> TranslationState:
        ops, encoded = self.ops(frozen=True), self.encode(source, lengths)
        memories = [layer.start(ops, encoded) for layer in self._decoder_layers()]
        return TranslationState(ops, lengths, _flattened(memories))

    @torch.no_grad()
    def step(self, ids: Tensor, state: TranslationState) -> Tensor:
        ops, kept = state.ops, state.kept
        hidden = self._embed(ids, self.embedding, ops, state.length)
        each = len(fields(LayerMemory))
        memories = [LayerMemory(*kept[first : first + each]) for first in range(0, len(kept), each)]
        for layer, memory in zip(self._decoder_layers(), memories, strict=True):
            hidden, state.attention = layer.step(ops, hidden, memory, state.source_lengths)
        state.kept, state.length = _flattened(memories), state.length + 1
        return self.logits(self.decoder.norm(hidden[:, 0]), ops)

    def _embed(self, ids: Tensor, embedding: Tensor, ops: Ops, first: int = 0) -> Tensor:
        if self._places.device != ids.device or not len(self._places):
            self.build_tables()
        places, end = self._places, first + ids.shape[1]
        if end > len(places):  # A translation may outgrow the context.
            places = _sinusoids(end, self.width).to(ids.device)
        embedded = ops.embed(ids, embedding, 0.0) * self.width**0.5
        return ops.dropout(embedded + places[first:end], self.dropout_rate)

    def _decoder_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.decoder.blocks if isinstance(layer, DecoderLayer)]


def _flattened(memories: list[LayerMemory]) -> list[Tensor]:
    return [value for memory in memories for value in vars(memory).values()]


def _sinusoids(length: int, width: int) -> Tensor:
    """Return a sine and a cosine of each position, at frequencies from 1 down to 1 / 10,000."""
    angles = torch.arange(length)[:, None] / 10000.0 ** (torch.arange(0, width, 2) / width)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)[:, :width]

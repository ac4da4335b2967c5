"""The Transformer layer as first published, of which encoders and translators are made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.config.schema import ModelSettings, chosen
from lmp.models.base import Role
from lmp.models.network import Module
from lmp.models.parameters import Start, constant, normal, parameter
from lmp.models.primitives import Primitives, attend, split_heads, within


class Linear(Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        start: Start | None = None,
        role: Role = "matrix",
        bias: float = 0.0,
    ) -> None:
        super().__init__()
        self.weight = parameter(role, start or normal(inputs**-0.5), outputs, inputs)
        self.bias = parameter("vector", constant(bias), outputs)

    def forward(self, x: Tensor, ops: Primitives) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class LayerNorm(Module):
    def __init__(self, width: int, eps: float, gain: float = 1.0) -> None:
        super().__init__()
        self.eps = eps
        self.weight = parameter("vector", constant(gain), width)
        self.bias = parameter("vector", constant(0), width)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class LayerShape:
    width: int
    heads: int
    ffn_width: int
    dropout: float
    norm_eps: float
    norm_first: bool
    gelu: bool
    """Otherwise ReLU."""

    @classmethod
    def of(cls, model: ModelSettings, *, gelu: bool) -> Self:
        sizes = chosen(model.width), chosen(model.heads), chosen(model.ffn_width)
        return cls(
            *sizes, chosen(model.dropout), chosen(model.norm_eps), bool(model.norm_first), gelu
        )

    def kept_bytes(self, value_bytes: int) -> int:
        """Of one token, for the backward pass."""
        return 24 * self.width + value_bytes * (6 * self.width + 2 * self.ffn_width)


class Layer(Module):
    """Self-attention, then a feed-forward layer.

    Both start as nothing, with outputs of zero, unless `qkv` gives attention something to do.
    """

    def __init__(self, shape: LayerShape, qkv: Start | None = None) -> None:
        super().__init__(shape.dropout)
        self.shape, width = shape, shape.width
        self.qkv = Linear(width, 3 * width, qkv)
        self.attention_out = Linear(width, width, normal(0.7 * width**-0.5) if qkv else constant(0))
        self.attention_norm = LayerNorm(width, shape.norm_eps)
        self.ffn_in = Linear(width, shape.ffn_width)
        self.ffn_out = Linear(shape.ffn_width, width, constant(0))
        self.ffn_norm = LayerNorm(width, shape.norm_eps)

    def _add(
        self,
        ops: Primitives,
        hidden: Tensor,
        norm: LayerNorm,
        branch: Callable[[Tensor], Tensor],
        out: Linear,
    ) -> Tensor:
        if self.shape.norm_first:
            return ops.join(hidden, out(branch(norm(hidden)), ops), self.dropout)
        return norm(ops.join(hidden, out(branch(hidden), ops), self.dropout))

    def _attend(self, ops: Primitives, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return ops.self_attention(self.qkv(x, ops), self.shape.heads, lengths)

        return self._add(ops, hidden, self.attention_norm, branch, self.attention_out)

    def _feed_forward(self, ops: Primitives, hidden: Tensor) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return (ops.gelu if self.shape.gelu else F.relu)(self.ffn_in(x, ops))

        return self._add(ops, hidden, self.ffn_norm, branch, self.ffn_out)


class EncoderLayer(Layer):
    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        return self.as_block(self._forward, hidden, lengths)

    def _forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.primitives()
        return self._feed_forward(ops, self._attend(ops, hidden, lengths))


@dataclass
class LayerMemory:
    """What a decoder layer keeps between steps, each as [rows, heads, tokens, head width]."""

    source_keys: Tensor
    source_values: Tensor
    keys: Tensor
    values: Tensor


class DecoderLayer(Layer):
    """Causal, and with attention to the source before its feed-forward layer."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        width = shape.width
        self.source_q = Linear(width, width)
        self.source_kv = Linear(width, 2 * width)
        self.source_out = Linear(width, width, constant(0))
        self.source_norm = LayerNorm(width, shape.norm_eps)

    def forward(self, hidden: Tensor, source: Tensor, lengths: Tensor) -> Tensor:
        return self.as_block(self._forward, hidden, source, lengths)

    def _forward(self, hidden: Tensor, source: Tensor, lengths: Tensor) -> Tensor:
        ops, heads = self.primitives(), self.shape.heads

        def look_up(x: Tensor) -> Tensor:
            (q,) = split_heads(self.source_q(x, ops), 1, heads)
            k, v = split_heads(self.source_kv(source, ops), 2, heads)
            return attend(q, k, v, lengths)

        hidden = self._attend(ops, hidden, None)
        hidden = self._add(ops, hidden, self.source_norm, look_up, self.source_out)
        return self._feed_forward(ops, hidden)

    def start(self, ops: Primitives, source: Tensor) -> LayerMemory:
        k, v = split_heads(self.source_kv(source, ops), 2, self.shape.heads)
        return LayerMemory(k, v, k[:, :, :0], v[:, :, :0])

    def step(
        self, ops: Primitives, hidden: Tensor, memory: LayerMemory, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For one token a row: the output, and the heads' mean attention to the source."""
        heads, found = self.shape.heads, []

        def look_back(x: Tensor) -> Tensor:
            q, k, v = split_heads(self.qkv(x, ops), 3, heads)
            memory.keys = torch.cat((memory.keys, k), 2)
            memory.values = torch.cat((memory.values, v), 2)
            return attend(q, memory.keys, memory.values, None)

        def look_up(x: Tensor) -> Tensor:
            (q,) = split_heads(self.source_q(x, ops), 1, heads)
            scores = (q * q.shape[-1] ** -0.5) @ memory.source_keys.mT
            real = within(lengths, scores.shape[-1])[:, None, None]
            weights = scores.masked_fill(~real, -torch.inf).softmax(-1)
            found.append(weights.mean((1, 2)))
            return (weights @ memory.source_values).transpose(1, 2).flatten(2)

        hidden = self._add(ops, hidden, self.attention_norm, look_back, self.attention_out)
        hidden = self._add(ops, hidden, self.source_norm, look_up, self.source_out)
        return self._feed_forward(ops, hidden), found[0]

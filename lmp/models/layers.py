"""Encoders and translation models are built from these layers of the original Transformer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from lmp.kernels.plain import Ops
from lmp.models.base import Module
from lmp.models.parameters import Initializer, Role, constant, normal, parameter
from lmp.models.spec import AttentionSettings


class Linear(Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        initializer: Initializer | None = None,
        role: Role = "matrix",
        bias: float = 0.0,
    ) -> None:
        super().__init__()
        self.weight = parameter(role, initializer or normal(inputs**-0.5), outputs, inputs)
        self.bias = parameter("vector", constant(bias), outputs)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class LayerNorm(Module):
    def __init__(self, width: int, eps: float, initial_weight: float = 1.0) -> None:
        super().__init__()
        self.eps = eps
        self.weight = parameter("vector", constant(initial_weight), width)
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
    """The feed-forward layer has a GELU, or else a ReLU."""

    @classmethod
    def of(cls, model: AttentionSettings, *, norm_first: bool, gelu: bool) -> Self:
        sizes = model.width, model.heads, model.ffn_width
        return cls(*sizes, model.dropout, model.norm_eps, norm_first, gelu)

    def kept_bytes(self, value_bytes: int) -> int:
        """Estimate the memory that a layer keeps of one token for the backward pass."""
        return 24 * self.width + value_bytes * (6 * self.width + 2 * self.ffn_width)


class Layer(Module):
    """This layer applies self-attention and then a feed-forward layer.

    Both output projections start at zero, so the branches add nothing at first. If an initializer
    `qkv` is given, attention's output projection starts with random weights instead.
    """

    def __init__(self, shape: LayerShape, qkv: Initializer | None = None) -> None:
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
        ops: Ops,
        hidden: Tensor,
        norm: LayerNorm,
        branch: Callable[[Tensor], Tensor],
        out: Linear,
    ) -> Tensor:
        if self.shape.norm_first:
            return ops.residual_add(hidden, out(branch(norm(hidden)), ops), self.dropout_rate)
        return norm(ops.residual_add(hidden, out(branch(hidden), ops), self.dropout_rate))

    def _attend(self, ops: Ops, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return ops.self_attention(self.qkv(x, ops), self.shape.heads, lengths)

        return self._add(ops, hidden, self.attention_norm, branch, self.attention_out)

    def _feed_forward(self, ops: Ops, hidden: Tensor) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return (ops.gelu if self.shape.gelu else F.relu)(self.ffn_in(x, ops))

        return self._add(ops, hidden, self.ffn_norm, branch, self.ffn_out)


class EncoderLayer(Layer):
    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        return self._feed_forward(ops, self._attend(ops, hidden, lengths))

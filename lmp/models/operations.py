"""The causal Transformer's operations in plain torch. They define what the kernels do."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.models.cache import LayerCache
from lmp.models.primitives import Primitives
from lmp.models.shape import Shape

Gains = tuple[Tensor | None, Tensor | None]
"""Of the query and key norms, or two Nones without QK-norm."""


class BlockWeights(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Tensor
    ffn_norm: Tensor
    gate_up: Tensor
    ffn_out: Tensor


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair (i, i + half) of a head by the angle whose cosine and sine are in `turns`."""
    (first, second), (cos, sin) = x.chunk(2, -1), turns.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


class Operations(Primitives):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def block(
        self,
        hidden: Tensor,
        weights: BlockWeights,
        turns: Tensor,
        dropout: float,
        past: LayerCache | None = None,
    ) -> Tensor:
        hidden, x = self.fork(hidden, weights.attention_norm)
        x = self.linear(x, weights.qkv)
        x = self.attention(x, (weights.q_norm, weights.k_norm), turns, past)
        hidden = self.join(hidden, self.linear(x, weights.attention_out), dropout)

        hidden, x = self.fork(hidden, weights.ffn_norm)
        x = self.swiglu(self.linear(x, weights.gate_up))
        return self.join(hidden, self.linear(x, weights.ffn_out), dropout)

    def fork(self, hidden: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """Start a residual branch: the stream itself, and its RMSNorm."""
        return hidden, self._norm(hidden, gain)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def attention(
        self, qkv: Tensor, gains: Gains, turns: Tensor, past: LayerCache | None = None
    ) -> Tensor:
        """QK-norm, rotary positions and causal attention, from and to [rows, tokens, features]."""
        shape, count, mask = self.shape, qkv.shape[1], None
        q, k, v = qkv.unflatten(-1, (-1, shape.head_width)).split(shape.qkv_heads, 2)
        if past is not None:
            turns, mask = turns[past.cache.positions(count)], past.cache.visible(count)
        q, k = (
            rotate(x if gain is None else self._norm(x, gain), turns.unsqueeze(-2)).to(v.dtype)
            for x, gain in zip((q, k), gains, strict=True)
        )
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if past is not None:
            k, v = past.extend(k, v)
        causal, grouped = mask is None and count > 1, shape.heads != shape.kv_heads
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
        return mixed.transpose(1, 2).flatten(2)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.shape.norm_eps)

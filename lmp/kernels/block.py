"""A whole block as one kernel, and so as one node of the autograd graph."""

import ctypes
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd import Function

from lmp.kernels.calls import call
from lmp.kernels.layouts import Dropout, Heads, Past, new_log_totals
from lmp.models.cache import LayerCache
from lmp.models.operations import BlockWeights
from lmp.models.shape import Shape


class Sizes(ctypes.Structure):
    _fields_ = (
        ("width", ctypes.c_int64),
        ("ffn_width", ctypes.c_int64),
        ("attention_dropout", Dropout),
        ("ffn_dropout", Dropout),
    )


class Activations(NamedTuple):
    attention_in: Tensor
    qkv: Tensor
    mixed: Tensor
    ffn_in: Tensor
    gate_up: Tensor
    gated: Tensor
    middle: Tensor
    log_totals: Tensor

    @classmethod
    def empty(cls, shape: Shape, x: Tensor, dtype: torch.dtype) -> Self:
        batch, length, width = x.shape

        def new(features: int) -> Tensor:
            return x.new_empty(batch, length, features, dtype=dtype)

        return cls(
            attention_in=new(width),
            qkv=new(sum(shape.qkv_heads) * shape.head_width),
            mixed=new(shape.heads * shape.head_width),
            ffn_in=new(width),
            gate_up=new(2 * shape.ffn_width),
            gated=new(shape.ffn_width),
            middle=torch.empty_like(x),
            log_totals=new_log_totals(shape.heads, x),
        )


class Gradients(NamedTuple):
    qkv: Tensor
    mixed: Tensor
    attention_branch: Tensor
    gate_up: Tensor
    ffn_branch: Tensor

    @classmethod
    def empty(cls, of: Activations) -> Self:
        return cls(*map(torch.empty_like, (of.qkv, of.mixed, of.ffn_in, of.gate_up, of.ffn_in)))


def _pack(
    weights: BlockWeights, sizes: Sizes, heads: Heads, dtype: torch.dtype, *, backward: bool
) -> Tensor:
    matrices = weights.qkv, weights.attention_out, weights.gate_up, weights.ffn_out
    panels = weights.qkv.new_empty(sum(map(Tensor.numel, matrices)), dtype=dtype)
    call("pack_block", dtype, panels, weights, sizes, heads, backward)
    return panels


class Block(Function):
    @staticmethod
    def forward(
        ctx: Any,
        shape: Shape,
        dtype: torch.dtype,
        rate: float,
        turns: Tensor,
        x: Tensor,
        *parameters: Any,
    ) -> Tensor:
        weights, kept = BlockWeights(*parameters), Activations.empty(shape, x, dtype)
        sizes = Sizes(shape.width, shape.ffn_width, Dropout.draw(rate), Dropout.draw(rate))
        heads = Heads.of(shape, kept.qkv, weights.q_norm, weights.k_norm, turns)
        out, panels = torch.empty_like(x), _pack(weights, sizes, heads, dtype, backward=False)
        call("block", dtype, out, x, panels, weights, kept, sizes, heads, None)
        ctx.save_for_backward(turns, x, *weights, *kept)
        ctx.shape, ctx.sizes = shape, sizes
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (turns, x, *rest), count = ctx.saved_tensors, len(BlockWeights._fields)
        weights, kept = BlockWeights(*rest[:count]), Activations(*rest[count:])
        sizes, dtype = ctx.sizes, kept.qkv.dtype
        heads = Heads.of(ctx.shape, kept.qkv, weights.q_norm, weights.k_norm, turns)
        panels = _pack(weights, sizes, heads, dtype, backward=True)
        d_x = torch.empty_like(x)
        d_weights = tuple(None if value is None else torch.empty_like(value) for value in weights)
        given = d_out.contiguous(), x, panels, weights, kept, sizes, heads
        call("block_backward", dtype, d_x, d_weights, Gradients.empty(kept), *given)
        return None, None, None, None, d_x, *d_weights


class FrozenBlock:
    """For decoding: the weights are packed once, and each step reuses the last one's memory."""

    def __init__(self, shape: Shape, dtype: torch.dtype, weights: BlockWeights) -> None:
        self.shape, self.dtype, self.weights = shape, dtype, weights
        self.sizes = Sizes(shape.width, shape.ffn_width)
        self.panels: Tensor | None = None
        self.kept: Activations | None = None

    def __call__(self, x: Tensor, turns: Tensor, past: LayerCache) -> Tensor:
        shape, dtype, weights, kept = self.shape, self.dtype, self.weights, self.kept
        if kept is None or kept.middle.shape != x.shape:
            kept = Activations.empty(shape, x, dtype)
            # A prompt's activations are large, and no later step has their shape.
            self.kept = kept if x.shape[1] == 1 else None
        heads = Heads.of(shape, kept.qkv, weights.q_norm, weights.k_norm, turns)
        if self.panels is None:
            self.panels = _pack(weights, self.sizes, heads, dtype, backward=False)
        out = torch.empty_like(x)
        call("block", dtype, out, x, self.panels, weights, kept, self.sizes, heads, Past.of(past))
        return out

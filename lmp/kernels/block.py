"""The decoder's block runs as one kernel where it can, or else as one for each operation.

Both compute what `Block` in lmp/models/transformer/model.py does. If its attention or its
feed-forward layer is not the stock one, that half of the block is called as it is.
"""

import ctypes
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd import Function

from lmp.kernels import functions
from lmp.kernels.calls import Dropout, Heads, Past, call, multiplies_fast, new_log_totals
from lmp.kernels.functions import run
from lmp.kernels.ops import KernelOps, fit, in_fp32, kernel_dtype
from lmp.kernels.stock import is_stock, is_stock_class


def block_kernel(block: Any, x: Tensor, past: Any) -> Tensor | None:
    """Return the block's output, or None if no kernel applies to this block here and now."""
    if past is not None and past.kernel:
        return past.kernel(x, past)
    # fsdp puts a subclass of its own before the block's class.
    block_class = next(base for base in type(block).__mro__ if "forward" in vars(base))
    dtype = kernel_dtype(*block.parameters())
    if not (dtype and is_stock_class(block_class, "Block")):
        return None
    stock = _has_stock_attention(block), _has_stock_feed_forward(block)
    if not any(stock):
        return None
    width = (block.attention if stock[0] else block.feed_forward).settings.width
    if x.shape[-1] != width:
        raise ValueError(f"Expected {width} features, not {x.shape[-1]}")
    x = x.float().contiguous()
    fused = all(stock) and multiplies_fast(dtype) and _is_fusable(block)
    if past is not None:
        unfused = partial(_by_halves, block, stock, KernelOps(dtype, frozen=True), 0.0)
        past.kernel = _FrozenBlock(block, dtype) if fused else unfused
        return past.kernel(x, past)
    if fused:
        shape, rope = block.attention.settings, _rope(block.attention, x, None)
        return run(_FusedBlock, shape, block.dropout_rate, dtype, rope, x, *BlockWeights.of(block))
    return _by_halves(block, stock, KernelOps(dtype), block.dropout_rate, x, None)


def suits(shape: Any) -> bool:
    """Say whether the kernels handle the matrices of a model with these settings."""
    attention = shape.heads * shape.head_width, 2 * shape.kv_heads * shape.head_width
    return fit(shape.width, shape.ffn_width, *attention)


def _has_stock_attention(block: Any) -> bool:
    attention = block.attention
    if not (is_stock(attention, "Attention") and suits(attention.settings)):
        return False
    shape = attention.settings
    qk_norms = [norm for norm in (attention.q_norm, attention.k_norm) if norm is not None]
    return (
        len(qk_norms) != 1
        and all(_is_stock_norm(norm, shape) for norm in (block.attention_norm, *qk_norms))
        and _is_stock_linear(attention.qkv, (shape.heads + 2 * shape.kv_heads) * shape.head_width)
        and _is_stock_linear(attention.out, shape.width)
    )


def _has_stock_feed_forward(block: Any) -> bool:
    layer = block.feed_forward
    return (
        is_stock(layer, "FeedForward")
        and suits(layer.settings)
        and _is_stock_norm(block.ffn_norm, layer.settings)
        and _is_stock_linear(layer.gate_up, 2 * layer.settings.ffn_width)
        and _is_stock_linear(layer.out, layer.settings.width)
    )


def _is_stock_norm(norm: Any, shape: Any) -> bool:
    return is_stock(norm, "RmsNorm") and norm.eps == shape.norm_eps and in_fp32(norm.weight)


def _is_stock_linear(linear: Any, outputs: int) -> bool:
    is_known = _is_adapted(linear) or (is_stock(linear, "Linear") and in_fp32(linear.weight))
    return is_known and linear.weight.shape[0] == outputs


def _is_adapted(linear: Any) -> bool:
    """A layer with a frozen matrix is called, and chooses its own kernel."""
    return hasattr(linear, "lora_a")


def _is_fusable(block: Any) -> bool:
    attention, feed_forward = block.attention, block.feed_forward
    linears = attention.qkv, attention.out, feed_forward.gate_up, feed_forward.out
    return (
        attention.settings is feed_forward.settings
        and fit(attention.settings.head_width)
        and all(linear.bias is None and not _is_adapted(linear) for linear in linears)
    )


def _rope(attention: Any, x: Tensor, past: Any) -> Tensor:
    return attention.rope(past.cache.capacity if past else x.shape[1], x.device)


def _qk_norms(attention: Any) -> tuple[Tensor | None, Tensor | None]:
    if attention.q_norm is None:
        return None, None
    return attention.q_norm.weight, attention.k_norm.weight


def _by_halves(
    block: Any, stock: tuple[bool, bool], ops: KernelOps, dropout: float, x: Tensor, past: Any
) -> Tensor:
    if stock[0]:
        x, normed = _norm(block.attention_norm, ops, x)
        branch = _attention(block.attention, ops, normed, past)
    else:
        branch = block.attention(block.attention_norm(x), past)
    x = ops.residual_add(x, branch, dropout)

    if stock[1]:
        x, normed = _norm(block.ffn_norm, ops, x)
        gated = run(functions.SwiGLU, _linear(block.feed_forward.gate_up, ops, normed))
        branch = _linear(block.feed_forward.out, ops, gated)
    else:
        branch = block.feed_forward(block.ffn_norm(x))
    return ops.residual_add(x, branch, dropout)


def _attention(attention: Any, ops: KernelOps, x: Tensor, past: Any) -> Tensor:
    shape = attention.settings
    qkv = _linear(attention.qkv, ops, x)
    given = qkv, *_qk_norms(attention), _rope(attention, x, past)
    if not fit(shape.head_width):
        mixed = attention.mix(qkv, past)
    elif past is None:
        mixed = run(functions.Attention, partial(Heads.of, shape), *given)
    else:
        mixed = qkv.new_empty(*qkv.shape[:2], shape.heads * shape.head_width)
        call("attention_cached", ops.dtype, mixed, Past.of(past), Heads.of(shape, *given))
    return _linear(attention.out, ops, mixed)


def _norm(norm: Any, ops: KernelOps, x: Tensor) -> tuple[Tensor, Tensor]:
    return run(functions.RmsNorm, x, norm.weight, float(norm.eps), ops.dtype)


def _linear(linear: Any, ops: KernelOps, x: Tensor) -> Tensor:
    if _is_adapted(linear):
        return linear(x, ops).to(ops.dtype)
    return ops.linear(x, linear.weight, linear.bias)


# The next four classes have twins in block.h, with their fields in the same order.


class BlockWeights(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Tensor
    ffn_norm: Tensor
    gate_up: Tensor
    ffn_out: Tensor

    @classmethod
    def of(cls, block: Any) -> Self:
        attention, feed_forward = block.attention, block.feed_forward
        return cls(
            block.attention_norm.weight,
            attention.qkv.weight,
            *_qk_norms(attention),
            attention.out.weight,
            block.ffn_norm.weight,
            feed_forward.gate_up.weight,
            feed_forward.out.weight,
        )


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
    def empty(cls, shape: Any, x: Tensor, dtype: torch.dtype) -> Self:
        batch, length, width = x.shape

        def new(features: int) -> Tensor:
            return x.new_empty(batch, length, features, dtype=dtype)

        return cls(
            attention_in=new(width),
            qkv=new((shape.heads + 2 * shape.kv_heads) * shape.head_width),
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


class _FusedBlock(Function):
    """The whole block is one kernel each way, and so one node of the autograd graph."""

    @staticmethod
    def forward(
        ctx: Any,
        shape: Any,
        dropout: float,
        dtype: torch.dtype,
        rope: Tensor,
        x: Tensor,
        *parameters: Any,
    ) -> Tensor:
        weights, kept = BlockWeights(*parameters), Activations.empty(shape, x, dtype)
        dropouts = Dropout.draw(dropout), Dropout.draw(dropout)
        sizes = Sizes(shape.width, shape.ffn_width, *dropouts)
        heads = Heads.of(shape, kept.qkv, weights.q_norm, weights.k_norm, rope)
        out, panels = torch.empty_like(x), _pack(weights, sizes, heads, dtype, backward=False)
        call("block", dtype, out, x, panels, weights, kept, sizes, heads, None)
        ctx.save_for_backward(rope, x, *weights, *kept)
        ctx.shape, ctx.sizes = shape, sizes
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (rope, x, *rest), count = ctx.saved_tensors, len(BlockWeights._fields)
        weights, kept = BlockWeights(*rest[:count]), Activations(*rest[count:])
        sizes, dtype = ctx.sizes, kept.qkv.dtype
        heads = Heads.of(ctx.shape, kept.qkv, weights.q_norm, weights.k_norm, rope)
        panels = _pack(weights, sizes, heads, dtype, backward=True)
        d_x = torch.empty_like(x)
        d_weights = tuple(None if value is None else torch.empty_like(value) for value in weights)
        given = d_out.contiguous(), x, panels, weights, kept, sizes, heads
        call("block_backward", dtype, d_x, d_weights, Gradients.empty(kept), *given)
        return None, None, None, None, d_x, *d_weights


class _FrozenBlock:
    """A decoding block packs its weights once, and each step reuses the last one's memory."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        self.attention, self.dtype = block.attention, dtype
        self.weights = BlockWeights.of(block)
        shape = block.attention.settings
        self.sizes = Sizes(shape.width, shape.ffn_width)
        self.panels: Tensor | None = None
        self.kept: Activations | None = None

    def __call__(self, x: Tensor, past: Any) -> Tensor:
        shape, rope = self.attention.settings, _rope(self.attention, x, past)
        dtype, weights, kept = self.dtype, self.weights, self.kept
        if kept is None or kept.middle.shape != x.shape:
            kept = Activations.empty(shape, x, dtype)
            # A prompt's activations are large, and no later step has their shape.
            self.kept = kept if x.shape[1] == 1 else None
        heads = Heads.of(shape, kept.qkv, weights.q_norm, weights.k_norm, rope)
        if self.panels is None:
            self.panels = _pack(weights, self.sizes, heads, dtype, backward=False)
        out = torch.empty_like(x)
        call("block", dtype, out, x, self.panels, weights, kept, self.sizes, heads, Past.of(past))
        return out

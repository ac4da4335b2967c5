"""The decoder's block runs as one kernel where it can, or else as one for each operation.

Both compute what `Block` in lmp/models/transformer/model.py does. Once that class is edited they
would compute something else, so they then leave the work to it.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd import Function

from lmp.kernels import functions
from lmp.kernels.calls import Dropout, Heads, Past, call, multiplies_fast, new_log_totals
from lmp.kernels.functions import run
from lmp.kernels.ops import KernelOps, fit, kernel_dtype
from lmp.storage import digest
from lmp.terminal import log

BLOCK_SOURCE = "70c2264ff2b4e8ff"
"""This is the `source_digest` of the methods of the `Block` that the kernels were written for."""


def block_kernel(block: Any, x: Tensor, rope: Tensor, past: Any) -> Tensor | None:
    """Return the block's output, or None if no kernel applies to this block here and now."""
    if past is not None and past.kernel:
        return past.kernel(x, rope, past)
    dtype = kernel_dtype(block.qkv)
    if not (dtype and suits(block) and _is_unedited(*_methods(type(block)))):
        return None
    if x.shape[-1] != block.width:
        raise ValueError(f"Expected {block.width} features, not {x.shape[-1]}")
    x = x.float().contiguous()
    fused = multiplies_fast(dtype) and fit(block.head_width) and block.qkv_bias is None
    if past is not None:
        unfused = partial(_by_operations, block, KernelOps(dtype, frozen=True), 0.0)
        past.kernel = _FrozenBlock(block, dtype) if fused else unfused
        return past.kernel(x, rope, past)
    if fused:
        return run(_FusedBlock, block, dtype, rope, x, *BlockWeights.of(block))
    return _by_operations(block, KernelOps(dtype), block.dropout_rate, x, rope, None)


def suits(block: Any) -> bool:
    """Say whether the kernels handle matrices of this block's sizes."""
    attention = block.heads * block.head_width, 2 * block.kv_heads * block.head_width
    return fit(block.width, block.ffn_width, *attention)


def source_digest(*methods: Callable[..., Any]) -> str:
    """Hash the code of the methods, without comments and blank lines."""
    lines = "".join(map(inspect.getsource, methods)).splitlines()
    return digest([code for line in lines if (code := line.partition("#")[0].rstrip())])[:16]


def edit_of(block_class: type) -> str | None:
    """Return a digest of the class's code, or None if it is the code that the kernels compute."""
    return _edit(*_methods(block_class))


def _methods(block_class: type) -> Iterable[Callable[..., Any]]:
    return filter(callable, vars(block_class).values())


@cache
def _edit(*methods: Callable[..., Any]) -> str | None:
    try:
        found = source_digest(*methods)
    except (OSError, TypeError):
        return "code without a source file"
    return None if found == BLOCK_SOURCE else found


@cache
def _is_unedited(*methods: Callable[..., Any]) -> bool:
    if _edit(*methods) is None:
        return True
    log.warning(
        "The decoder's Block differs from the one that the CPU kernels compute, so it runs in "
        "plain torch, which is slower."
    )
    return False


def _by_operations(
    block: Any, ops: KernelOps, rate: float, x: Tensor, rope: Tensor, past: Any
) -> Tensor:
    eps, dtype, norms = float(block.norm_eps), ops.dtype, (block.q_norm, block.k_norm)
    x, normed = run(functions.RmsNorm, x, block.attention_norm, eps, dtype)
    qkv = ops.linear(normed, block.qkv, block.qkv_bias)
    if not fit(block.head_width):
        mixed = block.attention(qkv, rope, past)
    elif past is None:
        mixed = run(functions.Attention, partial(Heads.of, block), qkv, *norms, rope)
    else:
        mixed = qkv.new_empty(*qkv.shape[:2], block.heads * block.head_width)
        call("attention_cached", dtype, mixed, Past.of(past), Heads.of(block, qkv, *norms, rope))
    x = ops.residual_add(x, ops.linear(mixed, block.attention_out), rate)

    x, normed = run(functions.RmsNorm, x, block.ffn_norm, eps, dtype)
    gated = run(functions.SwiGLU, ops.linear(normed, block.gate_up))
    return ops.residual_add(x, ops.linear(gated, block.ffn_out), rate)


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
        return cls(*(getattr(block, name) for name in cls._fields))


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
    def empty(cls, block: Any, x: Tensor, dtype: torch.dtype) -> Self:
        batch, length, width = x.shape

        def new(features: int) -> Tensor:
            return x.new_empty(batch, length, features, dtype=dtype)

        return cls(
            attention_in=new(width),
            qkv=new((block.heads + 2 * block.kv_heads) * block.head_width),
            mixed=new(block.heads * block.head_width),
            ffn_in=new(width),
            gate_up=new(2 * block.ffn_width),
            gated=new(block.ffn_width),
            middle=torch.empty_like(x),
            log_totals=new_log_totals(block.heads, x),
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
        ctx: Any, block: Any, dtype: torch.dtype, rope: Tensor, x: Tensor, *parameters: Any
    ) -> Tensor:
        weights, kept = BlockWeights(*parameters), Activations.empty(block, x, dtype)
        dropouts = Dropout.draw(block.dropout_rate), Dropout.draw(block.dropout_rate)
        sizes = Sizes(block.width, block.ffn_width, *dropouts)
        heads = Heads.of(block, kept.qkv, weights.q_norm, weights.k_norm, rope)
        out, panels = torch.empty_like(x), _pack(weights, sizes, heads, dtype, backward=False)
        call("block", dtype, out, x, panels, weights, kept, sizes, heads, None)
        ctx.save_for_backward(rope, x, *weights, *kept)
        ctx.shape, ctx.sizes = block, sizes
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
        return None, None, None, d_x, *d_weights


class _FrozenBlock:
    """A decoding block packs its weights once, and each step reuses the last one's memory."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        self.block, self.dtype, self.weights = block, dtype, BlockWeights.of(block)
        self.sizes = Sizes(block.width, block.ffn_width)
        self.panels: Tensor | None = None
        self.kept: Activations | None = None

    def __call__(self, x: Tensor, rope: Tensor, past: Any) -> Tensor:
        block, dtype, weights, kept = self.block, self.dtype, self.weights, self.kept
        if kept is None or kept.middle.shape != x.shape:
            kept = Activations.empty(block, x, dtype)
            # A prompt's activations are large, and no later step has their shape.
            self.kept = kept if x.shape[1] == 1 else None
        heads = Heads.of(block, kept.qkv, weights.q_norm, weights.k_norm, rope)
        if self.panels is None:
            self.panels = _pack(weights, self.sizes, heads, dtype, backward=False)
        out = torch.empty_like(x)
        call("block", dtype, out, x, self.panels, weights, kept, self.sizes, heads, Past.of(past))
        return out

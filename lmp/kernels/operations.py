"""The causal Transformer's operations, done by the kernels."""

from functools import partial

import torch
from torch import Tensor

from lmp.kernels import functions
from lmp.kernels.block import Block, FrozenBlock
from lmp.kernels.calls import call, multiplies_fast
from lmp.kernels.functions import run
from lmp.kernels.layouts import Heads, Past
from lmp.kernels.primitives import KernelPrimitives, fit, kernel_dtype
from lmp.models.cache import LayerCache
from lmp.models.operations import BlockWeights, Gains, Operations
from lmp.models.shape import Shape


def suits(shape: Shape) -> bool:
    """Whether the kernels handle the matrices of a model of this shape."""
    heads = shape.heads, sum(shape.qkv_heads)
    return fit(shape.width, shape.ffn_width, *(count * shape.head_width for count in heads))


def fastest(shape: Shape, parameter: Tensor, *, frozen: bool = False) -> Operations:
    """As many of the kernels as apply to this model here and now, which may be none."""
    if not suits(shape) or (dtype := kernel_dtype(parameter)) is None:
        return Operations(shape)
    whole = multiplies_fast(dtype) and fit(shape.head_width)
    return (BlockKernels if whole else Kernels)(shape, dtype, frozen=frozen)


class Kernels(KernelPrimitives, Operations):
    """One kernel an operation."""

    def __init__(self, shape: Shape, dtype: torch.dtype, *, frozen: bool = False) -> None:
        super().__init__(dtype, frozen=frozen)
        self.shape = shape

    def fork(self, hidden: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        eps = float(self.shape.norm_eps)
        return run(functions.Fork, self._stream(hidden), gain, eps, self.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return run(functions.SwiGLU, gate_up)

    def attention(
        self, qkv: Tensor, gains: Gains, turns: Tensor, past: LayerCache | None = None
    ) -> Tensor:
        if not fit(self.shape.head_width):
            return super().attention(qkv, gains, turns, past).to(self.dtype).contiguous()
        if past is None:
            return run(functions.Attention, partial(Heads.of, self.shape), qkv, *gains, turns)
        out = qkv.new_empty(*qkv.shape[:2], self.shape.heads * self.shape.head_width)
        heads = Heads.of(self.shape, qkv, *gains, turns)
        call("attention_cached", self.dtype, out, Past.of(past), heads)
        return out

    def _stream(self, hidden: Tensor) -> Tensor:
        if hidden.shape[-1] != self.shape.width:
            raise ValueError(f"Expected {self.shape.width} features, not {hidden.shape[-1]}")
        return hidden.float().contiguous()


class BlockKernels(Kernels):
    """One kernel a block."""

    def __init__(self, shape: Shape, dtype: torch.dtype, *, frozen: bool = False) -> None:
        super().__init__(shape, dtype, frozen=frozen)
        self.blocks: dict[Tensor, FrozenBlock] = {}

    def block(
        self,
        hidden: Tensor,
        weights: BlockWeights,
        turns: Tensor,
        dropout: float,
        past: LayerCache | None = None,
    ) -> Tensor:
        hidden = self._stream(hidden)
        if past is None:
            return run(Block, self.shape, self.dtype, dropout, turns, hidden, *weights)
        if weights.qkv not in self.blocks:
            self.blocks[weights.qkv] = FrozenBlock(self.shape, self.dtype, weights)
        return self.blocks[weights.qkv](hidden, turns, past)

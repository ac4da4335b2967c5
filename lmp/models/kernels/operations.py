"""The Transformer's operations, done by the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lmp.models import head
from lmp.models.base import IGNORED
from lmp.models.cache import LayerCache
from lmp.models.kernels import available, functions
from lmp.models.kernels.block import Block, FrozenBlock
from lmp.models.kernels.calls import PRECISIONS, call, multiplier, multiplies_fast, weight_gradient
from lmp.models.kernels.layouts import PANEL, Heads, Past
from lmp.models.operations import BlockWeights, Gains, Operations
from lmp.models.shape import Shape


def suits(shape: Shape) -> bool:
    """Whether the kernels handle the matrices of a model of this shape."""
    heads = shape.heads, sum(shape.qkv_heads)
    widths = shape.width, shape.ffn_width, *(count * shape.head_width for count in heads)
    return all(width % PANEL == 0 for width in widths)


def fastest(shape: Shape, parameter: Tensor, *, frozen: bool = False) -> Operations:
    """As many of the kernels as apply to this model here and now, which may be none."""
    if torch.compiler.is_compiling() or not parameter.is_cpu or parameter.dtype != torch.float32:
        return Operations(shape)
    dtype = head.compute_dtype(parameter)
    if not (dtype in PRECISIONS and suits(shape) and available(PRECISIONS[dtype])):
        return Operations(shape)
    whole = multiplies_fast(dtype) and shape.head_width % PANEL == 0
    return (BlockKernels if whole else Kernels)(shape, dtype, frozen=frozen)


class _Unrecorded:
    """Stands in for autograd's context, whose bookkeeping takes longer than a one-token kernel."""

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _run(function: type[Function], *arguments: Any) -> Any:
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_Unrecorded(), *arguments)


def _check_range(ids: Tensor, size: int) -> None:
    if ids.is_floating_point():
        raise TypeError(f"Tokens must be integers, not {ids.dtype}")
    if ids.numel():
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= size:
            raise IndexError(f"Token {low if low < 0 else high} is out of range for {size} tokens")


class Kernels(Operations):
    """One kernel an operation. If `frozen`, the weights must not change, and are packed once."""

    def __init__(self, shape: Shape, dtype: torch.dtype, *, frozen: bool = False) -> None:
        super().__init__(shape)
        self.dtype = dtype
        self.packed: dict[Tensor, Callable[[Tensor], Tensor]] | None = {} if frozen else None

    def embed(self, ids: Tensor, table: Tensor, dropout: float) -> Tensor:
        _check_range(ids, len(table))
        return _run(functions.Embed, ids.long().contiguous(), table, dropout, self.dtype)

    def fork(self, hidden: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        eps = float(self.shape.norm_eps)
        return _run(functions.Fork, self._stream(hidden), gain, eps, self.dtype)

    def join(self, hidden: Tensor, branch: Tensor, dropout: float) -> Tensor:
        return _run(functions.Join, hidden, branch, dropout)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        if self.packed is None:
            return _run(functions.Linear, x.to(self.dtype), weight)
        if weight not in self.packed:
            self.packed[weight] = multiplier(weight.T, self.dtype)
        return self.packed[weight](x)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return _run(functions.SwiGLU, gate_up)

    def attention(
        self, qkv: Tensor, gains: Gains, turns: Tensor, past: LayerCache | None = None
    ) -> Tensor:
        if self.shape.head_width % PANEL:
            return super().attention(qkv, gains, turns, past).to(self.dtype).contiguous()
        if past is None:
            return _run(functions.Attention, self.shape, qkv, *gains, turns)
        out = qkv.new_empty(*qkv.shape[:2], self.shape.heads * self.shape.head_width)
        heads = Heads.of(self.shape, qkv, *gains, turns)
        call("attention_cached", self.dtype, out, Past.of(past), heads)
        return out

    def cross_entropy(
        self, hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int
    ) -> Tensor:
        if len(hidden) != len(targets):
            raise ValueError(f"There are {len(targets)} targets for {len(hidden)} positions")
        _check_range(targets.masked_fill(targets == IGNORED, 0), vocab_size)
        hidden, targets = hidden.to(self.dtype).contiguous(), targets.long().contiguous()
        return head.eager_gradients(_score_in_chunks, hidden, table, targets, vocab_size)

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
            return _run(Block, self.shape, self.dtype, dropout, turns, hidden, *weights)
        if weights.qkv not in self.blocks:
            self.blocks[weights.qkv] = FrozenBlock(self.shape, self.dtype, weights)
        return self.blocks[weights.qkv](hidden, turns, past)


def _score_in_chunks(
    hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int, differentiate: bool
) -> tuple[Tensor, head.Gradients | None]:
    dtype, rows = hidden.dtype, head.chunk_rows(table)
    to_logits = multiplier(table.T, dtype)
    from_logits = multiplier(table, dtype) if differentiate else None
    losses = table.new_empty(len(hidden))
    d_hidden, d_table = [], None
    for inputs, wanted, own_losses in zip(
        hidden.split(rows), targets.split(rows), losses.split(rows), strict=True
    ):
        logits = to_logits(inputs)
        call("cross_entropy", dtype, own_losses, logits, wanted, *logits.shape, vocab_size)
        if from_logits:
            d_hidden.append(from_logits(logits))
            d_table = weight_gradient(logits, inputs, d_table)
    return losses.sum(), None if d_table is None else (torch.cat(d_hidden), d_table)

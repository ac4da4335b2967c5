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
from lmp.models.kernels.calls import PRECISIONS, call, multiplier, weight_gradient
from lmp.models.operations import Gains, Operations
from lmp.models.shape import Shape


def suits(shape: Shape) -> bool:
    """Whether the kernels handle a model of this shape."""
    widths = shape.width, shape.head_width, shape.ffn_width
    return all(width % functions.PANEL == 0 for width in widths)


def fastest(shape: Shape, parameter: Tensor, *, frozen: bool = False) -> Operations:
    """The kernels if they apply to this model here and now, and plain torch if not."""
    if not torch.compiler.is_compiling() and parameter.is_cpu and parameter.dtype == torch.float32:
        dtype = head.compute_dtype(parameter)
        if dtype in PRECISIONS and suits(shape) and available():
            return Kernels(shape, dtype, frozen=frozen)
    return Operations(shape)


class _Unrecorded:
    """Stands in for autograd's context, whose bookkeeping takes longer than a one-token kernel."""

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _run(function: type[Function], *arguments: Any) -> Any:
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_Unrecorded(), *arguments)


def _check_range(ids: Tensor, size: int) -> None:
    if ids.numel():
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= size:
            raise IndexError(f"Token {low if low < 0 else high} is out of range for {size} tokens")


class Kernels(Operations):
    """If `frozen`, the weights must not change, and each is packed only once."""

    def __init__(self, shape: Shape, dtype: torch.dtype, *, frozen: bool = False) -> None:
        super().__init__(shape)
        self.dtype = dtype
        self.packed: dict[Tensor, Callable[[Tensor], Tensor]] | None = {} if frozen else None

    def embed(self, ids: Tensor, table: Tensor, dropout: float) -> Tensor:
        _check_range(ids, len(table))
        return _run(functions.Embed, ids.long().contiguous(), table, dropout)

    def fork(self, hidden: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        assert hidden.shape[-1] == len(gain)
        hidden = hidden.float().contiguous()
        return _run(functions.Fork, hidden, gain, float(self.shape.norm_eps), self.dtype)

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
        if past is None:
            return _run(functions.Attention, self.shape, qkv, *gains, turns)
        if qkv.shape[1] > 1 or past.store.dtype != qkv.dtype:
            return super().attention(qkv, gains, turns, past)
        out = qkv.new_empty(len(qkv), 1, self.shape.heads * self.shape.head_width)
        cache, heads = past.cache, functions.heads(self.shape, qkv, *gains, turns)
        place = past.store, cache.padding, cache.length, cache.capacity
        call("attention_step", qkv.dtype, out, *place, heads)
        return out

    def cross_entropy(
        self, hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int
    ) -> Tensor:
        if len(hidden) != len(targets):
            raise ValueError(f"There are {len(targets)} targets for {len(hidden)} positions")
        _check_range(targets.masked_fill(targets == IGNORED, 0), vocab_size)
        hidden, targets = hidden.to(self.dtype).contiguous(), targets.long().contiguous()
        return head.eager_gradients(_score_in_chunks, hidden, table, targets, vocab_size)


def _score_in_chunks(
    hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int, differentiate: bool
) -> tuple[Tensor, head.Gradients | None]:
    dtype, rows = hidden.dtype, head.chunk_rows(table)
    to_logits = multiplier(table.T, dtype)
    from_logits = multiplier(table, dtype) if differentiate else None
    losses = table.new_empty(len(hidden))
    d_hidden, d_table = [], None
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        logits = to_logits(hidden[chunk])
        call("cross_entropy", dtype, losses[chunk], logits, targets[chunk], *logits.shape, vocab_size)
        if from_logits:
            d_hidden.append(from_logits(logits))
            d_table = weight_gradient(logits, hidden[chunk], d_table)
    return losses.sum(), None if d_table is None else (torch.cat(d_hidden), d_table)

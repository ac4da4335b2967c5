"""Pair each kernel with its backward kernel in an autograd `Function`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from lmp.kernels.calls import (
    TASK,
    Dropout,
    Heads,
    bias_gradient,
    call,
    multiplier,
    new_log_totals,
    rows_and_width,
    weight_gradient,
)

Gradients = tuple[Tensor | None, ...]


def want_sparse_gradient(table: Tensor, wanted: bool) -> None:
    """Ask the kernels to give this table a gradient that holds only the rows in use."""
    vars(table)["wants_sparse_gradient"] = wanted


class _Table(NamedTuple):
    """This describes a matrix with a row for each token, for the backward pass."""

    size: torch.Size
    sparse: bool

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        return cls(weight.shape, getattr(weight, "wants_sparse_gradient", False))

    def gradient(
        self,
        ids: Tensor,
        d_rows: Tensor,
        dtype: torch.dtype,
        dropout: Dropout,
        scale: Tensor | None = None,
    ) -> Tensor:
        """Add up the gradients of the rows `ids`, which may repeat."""
        if self.sparse:
            is_used = np.zeros(self.size[0], bool)
            is_used[ids.numpy()] = True
            used = np.flatnonzero(is_used)
            places = np.empty(self.size[0], np.int64)
            places[used] = np.arange(len(used))
            ids = torch.from_numpy(places[ids.numpy()])
        sums = d_rows.new_zeros(len(used) if self.sparse else self.size[0], self.size[1])
        call("embed_backward", dtype, sums, d_rows, ids, *rows_and_width(d_rows), dropout)
        if scale is not None:
            sums *= scale
        if not self.sparse:
            return sums
        rows = torch.from_numpy(used)[None]
        return torch.sparse_coo_tensor(rows, sums, self.size, check_invariants=False)


class Embed(Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, embedding: Tensor, rate: float, dtype: torch.dtype
    ) -> Tensor:
        out = embedding.new_empty(*ids.shape, embedding.shape[1])
        ctx.save_for_backward(ids)
        ctx.table, ctx.dtype, ctx.dropout = _Table.of(embedding), dtype, Dropout.draw(rate)
        call("embed", dtype, out, embedding, ids, *rows_and_width(out), ctx.dropout)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (ids,) = ctx.saved_tensors
        return None, ctx.table.gradient(ids, d_out.contiguous(), ctx.dtype, ctx.dropout), None, None


class SampledCrossEntropy(Function):
    """The forward pass finds the gradients too, so that no logit is kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        batch, length, width = hidden.shape
        losses, d_hidden = head.new_empty(batch, length), torch.empty_like(hidden)
        d_rows, sizes = head.new_empty(*ids.shape, width), (batch, length, ids.shape[1] - length)
        given = hidden, head, ids, offsets, *sizes, width
        call("sampled_cross_entropy", hidden.dtype, losses, d_hidden, d_rows, *given)
        ctx.save_for_backward(d_hidden, d_rows, ids)
        ctx.table = _Table.of(head)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Gradients:
        d_hidden, d_rows, ids = ctx.saved_tensors
        d_head = ctx.table.gradient(ids.clamp_min(0), d_rows, d_hidden.dtype, Dropout(), scale)
        return d_hidden * float(scale), d_head, None, None


class RmsNorm(Function):
    """This returns its input too, so that both gradients arrive here and are added in one pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        normed = torch.empty_like(x, dtype=dtype)
        call("norm", dtype, normed, x, weight, *rows_and_width(x), eps)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return x, normed

    @staticmethod
    def backward(ctx: Any, d_skip: Tensor | None, d_normed: Tensor | None) -> Gradients:
        if d_normed is None:
            return d_skip, None, None, None
        x, weight = ctx.saved_tensors
        rows, width = rows_and_width(x)
        d_x, d_norms = torch.empty_like(x), x.new_empty(-(-rows // TASK), width)
        given = d_normed.contiguous(), None if d_skip is None else d_skip.contiguous()
        call("norm_backward", d_normed.dtype, d_x, d_norms, *given, x, weight, rows, width, ctx.eps)
        return d_x, d_norms.sum(0), None, None


class ResidualAdd(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor | None, branch: Tensor, rate: float) -> Tensor:
        out = torch.empty_like(branch, dtype=torch.float32)
        ctx.dtype, ctx.dropout = branch.dtype, Dropout.draw(rate)
        call("add_branch", ctx.dtype, out, x, branch, *rows_and_width(out), ctx.dropout)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        d_x = d_out if ctx.needs_input_grad[0] else None
        if ctx.dtype == d_out.dtype and not ctx.dropout.rate:
            return d_x, d_out, None
        d_out = d_out.contiguous()
        d_branch = torch.empty_like(d_out, dtype=ctx.dtype)
        sizes = rows_and_width(d_out)
        call("add_branch_backward", ctx.dtype, d_branch, d_out, *sizes, ctx.dropout)
        return d_x, d_branch, None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return multiplier(weight.T, x.dtype, bias)(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (x, weight), d_out = ctx.saved_tensors, d_out.contiguous()
        d_weight = weight_gradient(d_out, x) if ctx.needs_input_grad[1] else None
        d_bias = bias_gradient(d_out) if ctx.needs_input_grad[2] else None
        return multiplier(weight, x.dtype)(d_out), d_weight, d_bias


class Gelu(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        call("gelu", x.dtype, out, x, *rows_and_width(x))
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        d_x = torch.empty_like(x)
        call("gelu_backward", x.dtype, d_x, d_out.contiguous(), x, *rows_and_width(x))
        return d_x


class SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        call("swiglu", out.dtype, out, gate_up, *rows_and_width(out))
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (gate_up,), d_out = ctx.saved_tensors, d_out.contiguous()
        d_gate_up = torch.empty_like(gate_up)
        call("swiglu_backward", d_out.dtype, d_gate_up, d_out, gate_up, *rows_and_width(d_out))
        return d_gate_up


class Attention(Function):
    """`describe` builds `Heads` from the tensors, of which the last is RoPE's or the lengths."""

    @staticmethod
    def forward(ctx: Any, describe: Callable[..., Heads], qkv: Tensor, *rest: Any) -> Tensor:
        heads = describe(qkv, *rest)
        out = qkv.new_empty(heads.batch, heads.length, heads.heads * heads.width)
        log_totals = new_log_totals(heads.heads, qkv)
        call("attention", qkv.dtype, out, log_totals, heads)
        ctx.save_for_backward(out, log_totals, qkv, *rest)
        ctx.describe = describe
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        out, log_totals, qkv, *norm_weights, last = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv)
        d_norms = [None if weight is None else torch.empty_like(weight) for weight in norm_weights]
        given = d_out.contiguous(), out, log_totals, ctx.describe(qkv, *norm_weights, last)
        call("attention_backward", qkv.dtype, d_qkv, *d_norms, *given)
        return None, d_qkv, *d_norms, None


class _Unrecorded:
    """This replaces autograd's context, whose bookkeeping takes longer than a one-token kernel."""

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def run(function: type[Function], *arguments: Any) -> Any:
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_Unrecorded(), *arguments)

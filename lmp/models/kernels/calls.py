"""Call a kernel with tensors, and multiply matrices by whichever way is faster here."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lmp.models.kernels.build import library

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}

_ARGUMENTS: dict[type, Callable[[Any], Any]] = {
    int: ctypes.c_int64,
    bool: ctypes.c_int64,
    float: ctypes.c_float,
    type(None): ctypes.c_void_p,
}


def call(name: str, dtype: torch.dtype, *arguments: Any) -> None:
    """Run the kernel that was built for activations of type `dtype`."""
    kernels, threads = _load(dtype)
    threads.value = torch.get_num_threads()
    getattr(kernels, name)(*[_ARGUMENTS.get(type(value), _pointer)(value) for value in arguments])


def _pointer(value: Tensor | ctypes.Structure) -> Any:
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    assert value.is_contiguous()
    return ctypes.c_void_p(value.data_ptr())


@cache
def _load(dtype: torch.dtype) -> tuple[ctypes.CDLL, ctypes.c_int]:
    kernels = library(PRECISIONS[dtype])
    return kernels, ctypes.c_int.in_dll(kernels, "threads")


@cache
def multiplies_fast(dtype: torch.dtype) -> bool:
    return bool(_load(dtype)[0].multiplies_fast())


def rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def multiplier(matrix: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The function x -> x @ matrix, for an fp32 matrix or the transposed view of one."""
    if not multiplies_fast(dtype):
        rounded = matrix.to(dtype)
        return lambda x: x @ rounded
    depth, columns = matrix.shape
    transposed = not matrix.is_contiguous()
    panels = torch.empty(depth * columns, dtype=dtype)
    stored = matrix.T.contiguous() if transposed else matrix
    call("pack", dtype, panels, stored, depth, columns, transposed)

    def multiply(x: Tensor) -> Tensor:
        assert x.dtype == dtype and x.shape[-1] == depth
        out = x.new_empty(*x.shape[:-1], columns)
        call("multiply", dtype, out, x, panels, *rows_and_width(x), columns)
        return out

    return multiply


def weight_gradient(d_out: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
    """d_out.T @ x over all tokens, in fp32, added in place to `total` if there is one."""
    (tokens, rows), columns = rows_and_width(d_out), x.shape[-1]
    if not multiplies_fast(x.dtype):
        product = d_out.view(tokens, rows).T @ x.view(tokens, columns)
        return product.float() if total is None else total.add_(product)
    out = torch.empty(rows, columns, dtype=torch.float32) if total is None else total
    call("multiply_transposed", x.dtype, out, d_out, x, tokens, rows, columns, total is not None)
    return out

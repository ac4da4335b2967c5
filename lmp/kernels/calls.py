"""Call a kernel with tensors, and define the structs that Python shares with the C++ code."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from lmp.kernels import library

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}
PANEL = 32
TASK = 64


def address(tensor: Tensor | None) -> int | None:
    """Return a tensor's data pointer, after checking that a kernel can read it."""
    if tensor is None:
        return None
    # A sharded parameter, or one whose storage was freed, has a shape but no address.
    pointer = tensor.data_ptr()
    if not (tensor.is_cpu and tensor.is_contiguous() and (pointer or not tensor.numel())):
        raise ValueError("The kernels need whole, contiguous tensors on the CPU")
    return pointer


def _argument(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, tuple):
        return (ctypes.c_void_p * len(value))(*map(address, value))
    return ctypes.c_void_p(address(value))


def call(name: str, dtype: torch.dtype, *arguments: Any) -> None:
    """Run a kernel on activations of type `dtype`. A tuple of tensors is a struct of pointers."""
    kernels = library(PRECISIONS[dtype])
    kernels.set_threads(torch.get_num_threads())
    getattr(kernels, name)(*map(_argument, arguments))


@cache
def multiplies_fast(dtype: torch.dtype) -> bool:
    return bool(library(PRECISIONS[dtype]).multiplies_fast())


def rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def packed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Round an fp32 matrix, or its transposed view, and lay it out as a product's right operand."""
    transposed = not matrix.is_contiguous()
    panels = matrix.new_empty(matrix.numel(), dtype=dtype)
    stored = matrix.T.contiguous() if transposed else matrix
    call("pack", dtype, panels, stored, *matrix.shape, transposed)
    return panels


def multiplier(
    matrix: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Return the function x -> x @ matrix + bias, for an fp32 matrix or its transposed view."""
    if not multiplies_fast(dtype):
        rounded = matrix.to(dtype)
        return lambda x: x @ rounded if bias is None else (x @ rounded).add_(bias)
    depth, columns = matrix.shape
    panels = packed(matrix, dtype)

    def multiply(x: Tensor) -> Tensor:
        if x.dtype != dtype or x.shape[-1] != depth:
            raise ValueError(
                f"Expected {depth} features of {dtype}, not {x.shape[-1]} of {x.dtype}"
            )
        out = x.new_empty(*x.shape[:-1], columns)
        call("multiply", dtype, out, x, panels, *rows_and_width(x), columns, bias)
        return out

    return multiply


def weight_gradient(d_out: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
    """Return d_out.T @ x over all tokens, in fp32, added in place to `total` if it is given."""
    (tokens, rows), columns = rows_and_width(d_out), x.shape[-1]
    if not multiplies_fast(x.dtype):
        product = d_out.view(tokens, rows).T @ x.view(tokens, columns)
        return product.float() if total is None else total.add_(product)
    out = x.new_empty(rows, columns, dtype=torch.float32) if total is None else total
    call("multiply_transposed", x.dtype, out, d_out, x, tokens, rows, columns, total is not None)
    return out


def bias_gradient(d_out: Tensor) -> Tensor:
    """Return the sum of d_out over all tokens, in fp32."""
    out = d_out.new_empty(d_out.shape[-1], dtype=torch.float32)
    call("bias_gradient", d_out.dtype, out, d_out, *rows_and_width(d_out))
    return out


class Dropout(ctypes.Structure):
    _fields_ = (("offset", ctypes.c_uint32), ("key", ctypes.c_uint32), ("rate", ctypes.c_float))

    @classmethod
    def draw(cls, rate: float) -> Self:
        """Draw the seed of a new dropout mask from torch's generator."""
        offset, key = torch.randint(2**32, (2,), device="cpu").tolist() if rate else (0, 0)
        return cls(offset, key, rate)


class Heads(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("qkv", "q_norm", "k_norm", "rope", "lengths")),
        *((name, ctypes.c_int64) for name in ("batch", "length", "heads", "kv_heads", "width")),
        ("eps", ctypes.c_float),
    )

    @classmethod
    def of(
        cls, shape: Any, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, rope: Tensor
    ) -> Self:
        """Describe the attention of a decoder with these settings."""
        batch, length, _ = qkv.shape
        sizes = batch, length, shape.heads, shape.kv_heads, shape.head_width
        return cls(*map(address, (qkv, q_norm, k_norm, rope, None)), *sizes, shape.norm_eps)

    @classmethod
    def plain(cls, heads: int, qkv: Tensor, _q: None, _k: None, lengths: Tensor | None) -> Self:
        """Describe attention without QK-norm or rotary positions."""
        batch, length, features = qkv.shape
        sizes = batch, length, heads, heads, features // (3 * heads)
        return cls(*map(address, (qkv, None, None, None, lengths)), *sizes, 0.0)


class Past(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("store", "padding")),
        *((name, ctypes.c_int64) for name in ("length", "capacity")),
    )

    @classmethod
    def of(cls, past: Any) -> Self:
        cache = past.cache
        return cls(address(past.store), address(cache.padding), cache.length, cache.capacity)


def new_log_totals(heads: int, x: Tensor) -> Tensor:
    """Allocate the log-sum-exp of each attention softmax, for `x[batch, length, features]`."""
    batch, length, _ = x.shape
    return x.new_empty(batch, heads, -(-length // PANEL) * PANEL, dtype=torch.float32)

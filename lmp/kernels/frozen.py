"""Multiply by a frozen matrix, in 16 or 4 bits, and by its low-rank adapter.

The matrix is widened only for the moment of each product, and gets no gradient.
"""

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lmp import extras
from lmp.kernels.calls import PANEL, call, multiplier, packed, rows_and_width, weight_gradient

BLOCK = 64
"""In 4 bits, this many neighbouring weights share a scale."""


@cache
def bitsandbytes() -> Any:
    extras.require("bitsandbytes", "lora.base_bits=4")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    with extras.without_hub_kernels():
        return import_module("bitsandbytes.functional")


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix in NF4, as two weights to a byte, and the scales of its blocks."""
    codes, state = bitsandbytes().quantize_4bit(matrix, blocksize=BLOCK, quant_type="nf4")
    return codes.view(len(matrix), -1), state.absmax.view(len(matrix), -1)


def in_16_bits(weight: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return weight
    shape = len(weight), 2 * weight.shape[1]
    given = weight.view(-1, 1), scales.view(-1), BLOCK, "nf4", shape, torch.bfloat16
    return torch.ops.bitsandbytes.dequantize_4bit(*given).view(shape)


class Product(Function):
    """This is x @ weight.T in plain torch. Autograd would keep the widened weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return x @ in_16_bits(weight, scales).to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return d_out @ in_16_bits(*ctx.saved_tensors).to(d_out.dtype), None, None


def multiply(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None = None,
    adapter: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return x @ matrix + bias + low @ up, for a bf16 matrix or its transposed view."""
    rows, depth = rows_and_width(x)
    if depth != len(matrix):
        raise ValueError(f"Expected {len(matrix)} features, not {depth}")
    columns, transposed = matrix.shape[1], not matrix.is_contiguous()
    low, panels = (adapter[0], packed(adapter[1], x.dtype)) if adapter else (None, None)
    out = x.new_empty(*x.shape[:-1], columns)
    sizes = rows, depth, columns, transposed
    given = x, matrix.T if transposed else matrix, *sizes, bias, (low, panels)
    call("multiply_frozen", x.dtype, out, *given, 0 if low is None else low.shape[-1])
    return out


def in_whole_panels(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Pad an adapter's rank with zeros."""
    missing = -len(down) % PANEL
    return F.pad(down, (0, 0, 0, missing)), F.pad(up, (0, missing))


class KernelProduct(Function):
    """This is x @ (weight + up @ down).T + bias, with the adapter's term summed in the kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor,
    ) -> Tensor:
        low = None if down is None else multiplier(down.T, x.dtype)(x)
        ctx.save_for_backward(None if low is None else x, weight, scales, low, down, up)
        adapter = None if low is None else (low, up.T)
        return multiply(x, in_16_bits(weight, scales).T, bias, adapter)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, low, down, up = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_x = d_down = d_up = adapter = None
        if low is not None:
            d_low = multiplier(up, d_out.dtype)(d_out)
            d_down, d_up = weight_gradient(d_low, x), weight_gradient(d_out, low)
            adapter = d_low, down
        if ctx.needs_input_grad[0]:
            d_x = multiply(d_out, in_16_bits(weight, scales), None, adapter)
        return d_x, None, None, None, d_down, d_up

"""The constants and structs that Python shares with the kernels, under the same names."""

import ctypes
from typing import Self

import torch
from torch import Tensor

from lmp.kernels.calls import address
from lmp.models.cache import LayerCache
from lmp.models.shape import Shape

PANEL = 32
TASK = 64


class Dropout(ctypes.Structure):
    _fields_ = (("offset", ctypes.c_uint32), ("key", ctypes.c_uint32), ("rate", ctypes.c_float))

    @classmethod
    def draw(cls, rate: float) -> Self:
        """A new mask, chosen by torch's generator."""
        offset, key = torch.randint(2**32, (2,), device="cpu").tolist() if rate else (0, 0)
        return cls(offset, key, rate)


class Heads(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("qkv", "q_gain", "k_gain", "turns", "lengths")),
        *((name, ctypes.c_int64) for name in ("batch", "length", "heads", "kv_heads", "width")),
        ("eps", ctypes.c_float),
    )

    @classmethod
    def of(
        cls, shape: Shape, qkv: Tensor, q_gain: Tensor | None, k_gain: Tensor | None, turns: Tensor
    ) -> Self:
        batch, length, _ = qkv.shape
        sizes = batch, length, shape.heads, shape.kv_heads, shape.head_width
        return cls(*map(address, (qkv, q_gain, k_gain, turns, None)), *sizes, shape.norm_eps)

    @classmethod
    def plain(cls, heads: int, qkv: Tensor, _q: None, _k: None, lengths: Tensor | None) -> Self:
        """Neither normalised nor turned."""
        batch, length, features = qkv.shape
        sizes = batch, length, heads, heads, features // (3 * heads)
        return cls(*map(address, (qkv, None, None, None, lengths)), *sizes, 0.0)


class Past(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("store", "padding")),
        *((name, ctypes.c_int64) for name in ("length", "capacity")),
    )

    @classmethod
    def of(cls, past: LayerCache) -> Self:
        cache = past.cache
        return cls(address(past.store), address(cache.padding), cache.length, cache.capacity)


def new_log_totals(heads: int, x: Tensor) -> Tensor:
    """Room for what attention keeps of each softmax, for `x[batch, length, features]`."""
    batch, length, _ = x.shape
    return x.new_empty(batch, heads, -(-length // PANEL) * PANEL, dtype=torch.float32)

"""The keys and values that attention keeps between decoding steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lmp.models.shape import Shape


class KeyValueCache:
    def __init__(self, shape: Shape, padding: Tensor, capacity: int, like: Tensor) -> None:
        if padding.ndim != 1 or (padding < 0).any():
            raise ValueError("Padding must be one count for each row, and none negative")
        self.padding = padding.to(like.device, torch.int64).contiguous()
        self.padded = bool(padding.any())
        self.capacity = capacity
        self.length = 0
        self.store = like.new_empty(
            shape.layers, 2, len(padding), shape.kv_heads, capacity, shape.head_width
        )

    def check_room(self, ids: Tensor) -> None:
        rows, count = ids.shape
        if rows != len(self.padding) or not 0 < count <= self.capacity - self.length:
            raise ValueError(
                f"{rows} rows of {count} tokens do not fit a cache of {len(self.padding)} rows "
                f"with {self.capacity - self.length} free positions"
            )

    def positions(self, count: int) -> Tensor:
        """Where the next `count` tokens stand in their own texts, as [rows, count]."""
        slots = torch.arange(self.length, self.length + count, device=self.padding.device)
        return (slots - self.padding[:, None]).clamp_min(0)

    def visible(self, count: int) -> Tensor | None:
        """The attention mask of the next `count` tokens, or None where causality says it all."""
        if not self.padded and (count == 1 or self.length == 0):
            return None
        keys = torch.arange(self.length + count, device=self.padding.device)
        queries = keys[self.length :, None]
        # Padding sees itself, because a query that sees nothing gives NaN on some devices.
        first = torch.minimum(self.padding[:, None, None, None], queries)
        return (first <= keys) & (keys <= queries)

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.padding.device)
        filled = self.store[..., : self.length, :].index_select(2, rows)
        if len(rows) != len(self.padding):
            self.store = filled.new_empty(*filled.shape[:4], *self.store.shape[4:])
        self.store[..., : self.length, :] = filled
        self.padding = self.padding[rows]


@dataclass
class LayerCache:
    """One layer's part of a cache."""

    cache: KeyValueCache
    store: Tensor

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all that there are so far."""
        known = self.cache.length
        all_keys, all_values = self.store[..., : known + keys.shape[2], :]
        all_keys[:, :, known:] = keys
        all_values[:, :, known:] = values
        return all_keys, all_values

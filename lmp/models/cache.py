"""The keys and values that attention keeps between decoding steps."""

import torch
from torch import Tensor

from lmp.models.shape import Shape


class KeyValueCache:
    def __init__(self, shape: Shape, padding: Tensor, capacity: int, like: Tensor) -> None:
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

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store one layer's new keys and values, and return all that it has so far."""
        all_keys, all_values = self.store[layer, :, :, :, : self.length + keys.shape[2]]
        all_keys[:, :, self.length :] = keys
        all_values[:, :, self.length :] = values
        return all_keys, all_values

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.padding.device)
        filled = self.store[..., : self.length, :].index_select(2, rows)
        if len(rows) != len(self.padding):
            self.store = filled.new_empty(*filled.shape[:4], *self.store.shape[4:])
        self.store[..., : self.length, :] = filled
        self.padding = self.padding[rows]

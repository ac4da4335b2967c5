"""Keep attention's keys and values between decoding steps, and say which a query may see."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lmp.kernels.plain import compute_dtype

if TYPE_CHECKING:
    from lmp.models.transformer.model import Transformer


@dataclass(frozen=True)
class Span:
    """The queries stand in the slots from `start` to `end`, and the keys in all up to `end`."""

    start: int
    end: int
    device: torch.device
    padding: Tensor | None = None
    """The first `padding[i]` slots of sequence i are blank."""

    @property
    def distances(self) -> Tensor:
        """Return by how many tokens each query comes after each key, as [queries, keys]."""
        slots = torch.arange(self.end, device=self.device)
        return slots[self.start :, None] - slots

    @property
    def visible(self) -> Tensor:
        """Return which keys each query may see, to broadcast over [batch, heads, queries, keys]."""
        distances = self.distances
        if self.padding is None:
            return distances >= 0
        is_token = torch.arange(self.end, device=self.device) >= self.padding[:, None, None, None]
        # Padding sees itself, because a query that sees nothing gives NaN on some devices.
        return (distances == 0) | ((distances > 0) & is_token)

    @property
    def needs_mask(self) -> bool:
        """Say whether `visible` is neither all true nor the usual triangle."""
        return self.padding is not None or 0 < self.start < self.end - 1

    def of_queries(self, by_position: Tensor) -> Tensor:
        """Return the rows of a table for where the queries stand in their own sequences."""
        if self.padding is None:
            return by_position[self.start : self.end]
        slots = torch.arange(self.start, self.end, device=self.device)
        return by_position[(slots - self.padding[:, None]).clamp_min(0)]


class KVCache:
    """The keys and values that attention keeps between decoding steps. Padding is on the left."""

    def __init__(self, model: "Transformer", padding: Tensor, capacity: int) -> None:
        if padding.ndim != 1 or (padding < 0).any():
            raise ValueError("Padding must be one count for each sequence, and none negative")
        self.model, self.ops = model, model.ops(frozen=True)
        self.padding, self.padded = padding.to(model.device, torch.long), bool(padding.any())
        self.capacity, self.length = capacity, 0
        size = 2, len(padding), model.settings.kv_heads, capacity, model.settings.head_width
        new = partial(model.embedding.new_empty, size, dtype=compute_dtype(model.embedding))
        # Without a reference cycle, the memory is freed as soon as the decoding ends.
        self.layers = [LayerCache(weakref.proxy(self), new()) for _ in model.blocks]

    def check(self, model: "Transformer", ids: Tensor) -> None:
        """Refuse what would make a kernel write outside the cache."""
        (batch, time), free = ids.shape, self.capacity - self.length
        if model is not self.model:
            raise ValueError("This decoding state was started by another model")
        if batch != len(self.padding) or not 0 < time <= free:
            raise ValueError(
                f"{batch} sequences of {time} tokens do not fit a cache of {len(self.padding)} "
                f"sequences with {free} free positions"
            )

    def span(self, time: int) -> Span:
        """Return where the next `time` tokens stand."""
        padding = self.padding if self.padded else None
        return Span(self.length, self.length + time, self.padding.device, padding)

    def reorder(self, rows: Tensor) -> None:
        """Keep these sequences of the batch, in this order. One may be kept several times."""
        rows = rows.to(self.padding.device)
        for layer in self.layers:
            filled = layer.store[..., : self.length, :].index_select(1, rows)
            if len(rows) != len(self.padding):
                layer.store = filled.new_empty(*filled.shape[:3], *layer.store.shape[3:])
            layer.store[..., : self.length, :] = filled
        self.padding = self.padding[rows]


@dataclass
class LayerCache:
    """One block's part of a cache."""

    cache: KVCache
    store: Tensor
    """This holds the keys and the values, as [2, batch, kv_heads, capacity, head_width]."""
    kernel: Any = None
    """The block's kernel keeps its packed weights here until the decoding ends."""

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all that there are so far."""
        known = self.cache.length
        all_keys, all_values = self.store[..., : known + keys.shape[2], :]
        all_keys[:, :, known:] = keys
        all_values[:, :, known:] = values
        return all_keys, all_values

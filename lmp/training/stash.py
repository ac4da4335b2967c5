"""Keep the weights of one update ago, at which `train.weight_stashing` takes each gradient."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Stash:
    def __init__(self, weights: Mapping[str, Tensor], is_streamed: bool) -> None:
        """If it `is_streamed`, passes with the newest weights are under way during each update."""
        self._weights, self._is_streamed = weights, is_streamed
        self._previous = {name: torch.empty_like(value.data) for name, value in weights.items()}

    @property
    def state(self) -> dict[str, Tensor]:
        return {f"{name}.previous": value for name, value in self._previous.items()}

    @torch.no_grad()
    def advance(self) -> None:
        """Make the present weights the previous ones. The update then changes a copy."""
        for name, weight in self._weights.items():
            copy = self._previous[name].copy_(weight)
            if self._is_streamed:
                self._previous[name], weight.data = weight.data, copy

    def version(self, *, previous: bool) -> dict[Tensor, nn.Parameter]:
        """Return stand-ins for the weights, which share their memory but not their gradients."""
        found = {}
        for name, weight in self._weights.items():
            found[weight] = nn.Parameter((self._previous[name] if previous else weight).data)
            vars(found[weight]).update(vars(weight))
        return found

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model the previous weights for a while, where there is no pipeline."""
        exchange(self._weights, self._previous)
        try:
            yield
        finally:
            exchange(self._weights, self._previous)


@torch.no_grad()
def exchange(weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> None:
    """Swap the values in place, one tensor at a time."""
    for name, weight in weights.items():
        held = weight.clone()
        weight.copy_(others[name])
        others[name].copy_(held)

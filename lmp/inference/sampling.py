"""Choosing the next token from logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from lmp.errors import InputError

# Below this, dividing by the temperature would overflow, and the result is greedy anyway.
_COLDEST = 1e-6


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    def __call__(self, logits: Tensor, draws: Sequence[Random]) -> list[int]:
        """A token for each row. Each has its own generator, so its neighbours cannot affect it."""
        if self.temperature < _COLDEST or self.top_k == 1:
            return logits.argmax(-1).tolist()
        mass = self.probabilities(logits.cpu()).cumsum(-1)
        # In (0, 1], so that the first entry to reach it always has some probability of its own.
        shares = mass.new_tensor([[1 - draw.random()] for draw in draws])
        return torch.searchsorted(mass, shares * mass[:, -1:]).flatten().tolist()

    def probabilities(self, logits: Tensor) -> Tensor:
        """Up to a factor: top-k first, then the shortest likeliest set with a mass of top-p."""
        probabilities = (logits.double() / self.temperature).softmax(-1)
        if self.top_k is None and self.top_p == 1:
            return probabilities
        ranked, order = probabilities.topk(min(self.top_k or 2**31, logits.shape[-1]))
        mass = ranked.cumsum(-1)
        ranked *= mass - ranked < self.top_p * mass[:, -1:]
        return torch.zeros_like(probabilities).scatter_(-1, order, ranked)

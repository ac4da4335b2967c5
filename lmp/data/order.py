"""Map each position in a run to an example, as a pure function in constant time and memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmp.seeding import derive_seed

_ROUNDS = 6
_MIXING_PERIOD = 10_000


class Example(NamedTuple):
    source: int
    epoch: int
    number: int


def shuffled(position: int, size: int, seed: int) -> int:
    """Return element `position` of a seeded permutation of range(size), without building it.

    A Feistel network permutes the numbers of as many bits; repeating it until the result is in
    range permutes range(size).
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = position >> half, position & mask
        for turn in range(_ROUNDS):
            mixed = (right + seed + turn * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 % 2**64
            mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB % 2**64
            left, right = right, left ^ mixed >> (64 - half)
        position = left << half | right
        if position < size:
            return position


def picked(size: int, count: int) -> np.ndarray:
    """Return a fixed random sample of range(size). A stride could match a pattern in the file."""
    return (
        np.arange(size) if count >= size else np.sort([shuffled(n, size, 0) for n in range(count)])
    )


class Order:
    """This interleaves the sources in proportion to their weights, and reshuffles each epoch."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes, self._seed = sizes, seed
        shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._turns = [max(1, round(share * _MIXING_PERIOD)) for share in shares]
        # Each source's turns are spread evenly over the period, so short runs get the mix too.
        period = sorted(
            ((turn + 0.5) / turns, source, turn)
            for source, turns in enumerate(self._turns)
            for turn in range(turns)
        )
        self._period = [(source, turn) for _, source, turn in period]

    def __getitem__(self, position: int) -> Example:
        periods, place = divmod(position, len(self._period))
        source, turn = self._period[place]
        size = self._sizes[source]
        epoch, place = divmod(periods * self._turns[source] + turn, size)
        seed = derive_seed(self._seed, "order", source, epoch)
        return Example(source, epoch, shuffled(place, size, seed))

"""Every random choice has its own seed, derived from the run's seed and what it is for."""

import hashlib
from functools import lru_cache

import numpy as np


@lru_cache(typed=True)
def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed that depends on nothing but the arguments."""
    key = repr((seed, *purpose)).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def uniform(seed: int, counters: np.ndarray) -> np.ndarray:
    """Return a random number in [0, 1) for each counter: that element of SplitMix64's sequence."""
    x = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return (x >> np.uint64(11)) * 2.0**-53

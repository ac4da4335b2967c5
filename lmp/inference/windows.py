"""A stream of ids as rows of inputs and targets, and the scores that their losses add up to."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmp.models.base import IGNORED


class Window(NamedTuple):
    """Reads `ids[start:end]`, going round at the end, and counts its last `scored` guesses."""

    ids: np.ndarray
    start: int
    end: int
    scored: int


def covering(ids: np.ndarray, context: int, stride: int, most: int = 0) -> Iterator[Window]:
    """Windows that score each id but the first exactly once, or `most` evenly spaced ones."""
    tokens = len(ids) - 1
    count = 1 + max(0, math.ceil((tokens - context) / stride))
    taken = min(count, most or count)
    for number in range(taken):
        start = number * count // taken * stride
        end = min(start + context, tokens)
        yield Window(ids, start, end, end - start - (context - stride if start else 0))


def pack(
    windows: Sequence[Window | None], length: int, unscored: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. None gives a row that weighs nothing; `unscored` is never a target."""
    inputs = np.zeros((len(windows), length), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, window in enumerate(windows):
        if window is not None:
            ids, start, end, scored = window
            span = (
                ids[start : end + 1] if end < len(ids) else ids[np.r_[start : end + 1] % len(ids)]
            )
            inputs[row, : end - start] = span[:-1]
            targets[row, end - start - scored : end - start] = span[-scored:]
    if unscored is not None:
        targets[targets == unscored] = IGNORED
    return inputs, targets


def scores(total_loss: float, tokens: int, size: int) -> dict[str, float]:
    """From the summed loss of `tokens` tokens that spell `size` bytes."""
    loss = total_loss / tokens
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),  # beyond that a float overflows
        "bits_per_byte": total_loss / math.log(2) / max(1, size),
        "tokens": tokens,
        "bytes": size,
    }

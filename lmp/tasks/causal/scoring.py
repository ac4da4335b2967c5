"""Compute the loss of a causal model on a stream of ids, which it reads in windows."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from lmp.kernels.plain import IGNORED
from lmp.models.base import LanguageModel
from lmp.tasks.base import BATCH_TOKENS
from lmp.terminal import progress

_CARRIED_SEQUENCES = 64


class Window(NamedTuple):
    """A window reads `ids[start:end]`, wrapping around, and scores the last `scored` targets."""

    ids: np.ndarray
    start: int
    end: int
    scored: int
    position: int = 0
    """A training window has this position in the order of the data."""
    mask: np.ndarray | None = None
    """If given, only the targets for which this is true are scored. It is as long as `ids`."""

    def targets(self) -> np.ndarray:
        """Return the ids that are scored. The window must not wrap around."""
        span = slice(self.end + 1 - self.scored, self.end + 1)
        return self.ids[span] if self.mask is None else self.ids[span][self.mask[span]]


def covering(ids: np.ndarray, context: int, stride: int, most: int = 0) -> Iterator[Window]:
    """Yield windows that score each id but the first exactly once, or `most` evenly spaced ones."""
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
    """Return the inputs and the targets of a batch of windows.

    None gives a sequence whose targets are all ignored. The token `unscored` is never a target.
    """
    inputs = np.zeros((len(windows), length), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, window in enumerate(windows):
        if window is not None:
            ids, start, end, scored, _, mask = window
            span = (
                ids[start : end + 1] if end < len(ids) else ids[np.r_[start : end + 1] % len(ids)]
            )
            inputs[row, : end - start] = span[:-1]
            targets[row, end - start - scored : end - start] = span[-scored:]
            if mask is not None:
                targets[row, : end - start][~mask[start + 1 : end + 1]] = IGNORED
    if unscored is not None:
        targets[targets == unscored] = IGNORED
    return inputs, targets


def scores(summed: float, tokens: int, size: int) -> dict[str, float]:
    """Return the scores for the summed loss of `tokens` tokens, whose text has `size` bytes."""
    loss = summed / tokens
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),  # beyond that a float overflows
        "bits_per_byte": summed / math.log(2) / max(1, size),
        "tokens": tokens,
        "bytes": size,
    }


@torch.no_grad()
def total_loss(
    model: LanguageModel, ids: np.ndarray, context: int, stride: int, unscored: int | None
) -> tuple[float, int]:
    """Return the summed loss of every id but the first and `unscored`, and the count of those."""
    remaining, device = covering(ids, context, stride), model.device
    total, tokens = 0.0, 0
    with progress("Scoring", len(ids)) as report:
        while batch := list(islice(remaining, max(1, BATCH_TOKENS // context))):
            length = max(window.end - window.start for window in batch)
            inputs, targets = map(torch.from_numpy, pack(batch, length, unscored))
            total += model.loss(model(inputs.to(device)), targets.to(device)).item()
            tokens += int((targets != IGNORED).sum())
            report(batch[-1].end, f"loss {total / max(1, tokens):.3f}")
    return total, tokens


@torch.no_grad()
def carried_loss(model: Any, ids: np.ndarray, unscored: int | None) -> tuple[float, int]:
    """Compute `total_loss`, but carry the recurrent state through each whole document."""
    edges = np.unique([0, *np.flatnonzero(ids == ids[0]), len(ids) - 1])
    # Documents of similar length share a batch.
    documents = sorted(pairwise(edges.tolist()), key=lambda edge: edge[0] - edge[1])
    total, tokens = 0.0, 0
    with progress("Scoring", len(ids)) as report:
        for first in range(0, len(documents), _CARRIED_SEQUENCES):
            unread = documents[first : first + _CARRIED_SEQUENCES]
            memory = model.start(torch.zeros(len(unread), dtype=torch.long), capacity=len(ids))
            while unread:
                length = min(BATCH_TOKENS // len(unread), unread[0][1] - unread[0][0])
                ends = [min(end, start + length) for start, end in unread]
                batch = [
                    Window(ids, start, end, end - start)
                    for (start, _), end in zip(unread, ends, strict=True)
                ]
                packed = pack(batch, length, unscored)
                inputs, targets = (torch.from_numpy(x).to(model.device) for x in packed)
                total += model.loss(model.read(inputs, memory), targets).item()
                tokens += int((targets != IGNORED).sum())
                unread = [(start + length, end) for start, end in unread if start + length < end]
                memory.reorder(torch.arange(len(unread)))
                report(tokens, f"loss {total / max(1, tokens):.3f}")
    return total, tokens

"""Batches of examples of many lengths. Each epoch has every example once."""

from itertools import pairwise

import numpy as np

from lmp.config.schema import TaskSettings, chosen
from lmp.errors import InputError
from lmp.seeding import derive_seed

_SHARD_BATCHES = 80
_BUCKET_GROWTH = 1.2


def bucket_bounds(shortest: int, longest: int, count: int, widths: str) -> np.ndarray:
    """The longest length that each bucket takes."""
    j, span = np.arange(1, count + 1), longest - shortest
    if widths == "constant":
        bounds = np.maximum(shortest, longest - (count - j) * max(1, (span + 1) // count))
    elif widths == "linear":
        bounds = np.rint(shortest + j + (span - count) * j * (j + 1) / (count * (count + 1)))
    else:
        bounds = np.rint(shortest + span * (_BUCKET_GROWTH**j - 1) / (_BUCKET_GROWTH**count - 1))
    # With more buckets than lengths, the linear bounds overshoot.
    return np.minimum(bounds, longest).astype(int)


def padding_share(lengths: np.ndarray) -> float:
    """Of a batch with these `lengths[examples, sides]`."""
    return float(1 - lengths.sum() / (len(lengths) * lengths.max(0).sum()))


class Batches:
    """Which examples make the batch of a step: a pure function of the seed and the step.

    A batch has `rows` examples, or else as many as make `tokens` on the longer side.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        task: TaskSettings,
        rows: int | None,
        tokens: int | None,
        seed: int = 0,
    ) -> None:
        self._lengths, self._longer = lengths, lengths.max(1)
        self._task, self._rows, self._tokens, self._seed = task, rows, tokens, seed
        if tokens and tokens < (longest := self._longer.max()):
            raise InputError(
                f"An example has {longest} tokens, more than train.batch_tokens ({tokens}). "
                "Raise that, or lower model.context."
            )
        self._epoch, self._batches = 0, self._shuffled(0)
        # Only the members of the batches change from one epoch to the next, never their sizes.
        self.per_epoch, self.most_rows = len(self._batches), max(map(len, self._batches))

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, number = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffled(epoch)
        return self._batches[number]

    def _shuffled(self, epoch: int) -> list[np.ndarray]:
        draw = np.random.default_rng(derive_seed(self._seed, "batches", epoch))
        order = draw.permutation(len(self._lengths))
        match self._task.batching:
            case "tokens":
                batches = self._by_budget(order[np.lexsort(self._lengths[order].T[::-1])])
            case "buckets":
                batches = self._by_bucket(order)
            case "shards":
                shards = _pieces(order, _SHARD_BATCHES * chosen(self._rows))
                ranked = [s[self._lengths[s].sum(1).argsort(kind="stable")] for s in shards]
                batches = _pieces(np.concatenate(ranked), chosen(self._rows))
            case _:
                batches = _pieces(order, chosen(self._rows))
        return [batches[number] for number in draw.permutation(len(batches))]

    def _by_budget(self, order: np.ndarray) -> list[np.ndarray]:
        longer, budget, edges = self._longer[order], chosen(self._tokens), [0]
        while (start := edges[-1]) < len(order):
            widest = np.maximum.accumulate(longer[start : start + budget // longer[start]])
            edges.append(start + int((widest * np.arange(1, len(widest) + 1) <= budget).sum()))
        return [order[start:end] for start, end in pairwise(edges)]

    def _by_bucket(self, order: np.ndarray) -> list[np.ndarray]:
        count, widths = chosen(self._task.buckets), chosen(self._task.bucket_widths)
        fitting = [
            bucket_bounds(side.min(), side.max(), count, widths).searchsorted(side[order])
            for side in self._lengths.T
        ]
        buckets, batches = np.max(fitting, 0), []
        for members in (order[buckets == bucket] for bucket in np.unique(buckets)):
            longer = np.sort(self._longer[members])  # so that no sum depends on the order
            rows = self._rows or int(chosen(self._tokens) / (longer.mean() + longer.std()))
            batches += _pieces(members, max(1, rows))
        return batches


def _pieces(order: np.ndarray, size: int) -> list[np.ndarray]:
    return [order[start : start + size] for start in range(0, len(order), size)]

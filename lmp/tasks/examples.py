"""Form the batches of tasks whose sequences are the user's own examples, and so vary in length."""

from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from lmp.errors import InputError
from lmp.seeding import derive_seed
from lmp.settings import Draft, TaskSettings, automatic
from lmp.tasks.sizing import BatchShape, Sizing

_SHARD_BATCHES = 80
_BUCKET_GROWTH = 1.2
_ORDER: dict[str, Any] = {"on_branch": "kept", "on_init_from": "reset"}


class BatchingSettings(TaskSettings):
    batching: Literal["tokens", "buckets", "shards", "random"] = automatic(**_ORDER)
    """This chooses which examples share a batch. `tokens` sorts them by length and fills each batch
    up to `train.batch_tokens`, `buckets` draws from one range of lengths, `shards` sorts by length
    within shards of 80 batches, and `random` ignores length."""
    buckets: Annotated[int, Field(ge=1, le=1000)] | None = automatic(
        **_ORDER, only_with=("task.batching", "buckets")
    )
    """Batching by buckets has this many ranges of length, by default 20."""
    bucket_widths: Literal["constant", "linear", "exponential"] | None = automatic(
        **_ORDER, only_with=("task.batching", "buckets")
    )
    """The buckets' ranges of length grow in this way, by default exponentially."""


class ExampleSizing(Sizing):
    draft: Draft[BatchingSettings]
    usual_batching: str

    def sequence_tokens(self) -> float:
        lengths = self.stats.lengths
        return super().sequence_tokens() if lengths is None else float(lengths[:, -1].mean())

    def fill_batch(self, tokens: float) -> None:
        task, train = self.draft.task, self.draft.train
        by_tokens = "tokens" if train.batch_tokens else self.usual_batching
        usual = "shards" if train.batch_size else by_tokens
        bucketed = task.buckets or task.bucket_widths
        task.fill(batching="buckets" if bucketed else usual)
        if train.batch_size and task.batching == "tokens":
            raise InputError(
                "task.batching=tokens fills each batch up to train.batch_tokens. Give that in "
                "place of train.batch_size, or batch by buckets, by shards or at random."
            )
        if task.batching == "buckets":
            task.fill(buckets=20, bucket_widths="exponential")
        if task.batching in ("shards", "random"):
            train.fill(batch_size=max(1, round(tokens / self.sequence_tokens())))
        elif not train.batch_size:
            train.fill(batch_tokens=max(round(tokens), self.draft.model.context))

    def batch_shape(self) -> BatchShape:
        train, context = self.draft.train, self.draft.model.context
        tokens = None if train.batch_size else train.batch_tokens
        if (lengths := self.stats.lengths) is None:
            tokens = tokens or (train.batch_size or 0) * context
            return BatchShape(tokens, tokens // context, context)
        batches = Batches(lengths, self.draft.task, train.batch_size, tokens)
        average = self.stats.train_tokens / batches.per_epoch
        return BatchShape(average, batches.max_size, int(lengths.max()))


class Batches:
    """This gives the examples of each step's batch, as a pure function of the seed and the step.

    A batch has `size` examples, or else as many as make `tokens` tokens. Of a source and its
    target, the longer one counts.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        task: BatchingSettings,
        size: int | None,
        tokens: int | None,
        seed: int = 0,
    ) -> None:
        self._lengths, self._longer = lengths, lengths.max(1)
        self._task, self._size, self._tokens, self._seed = task, size or 0, tokens or 0, seed
        if tokens and tokens < (longest := self._longer.max()):
            raise InputError(
                f"An example has {longest} tokens, more than train.batch_tokens ({tokens}). "
                "Raise that, or lower model.context."
            )
        self._epoch, self._batches = 0, self._shuffled(0)
        # Only the members of the batches change from one epoch to the next, never their sizes.
        self.per_epoch, self.max_size = len(self._batches), max(map(len, self._batches))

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
                shards = _split(order, _SHARD_BATCHES * self._size)
                ranked = [s[self._lengths[s].sum(1).argsort(kind="stable")] for s in shards]
                batches = _split(np.concatenate(ranked), self._size)
            case _:
                batches = _split(order, self._size)
        return [batches[number] for number in draw.permutation(len(batches))]

    def _by_budget(self, order: np.ndarray) -> list[np.ndarray]:
        longer, budget, edges = self._longer[order], self._tokens, [0]
        while (start := edges[-1]) < len(order):
            widest = np.maximum.accumulate(longer[start : start + budget // longer[start]])
            edges.append(start + int((widest * np.arange(1, len(widest) + 1) <= budget).sum()))
        return [order[start:end] for start, end in pairwise(edges)]

    def _by_bucket(self, order: np.ndarray) -> list[np.ndarray]:
        count, widths = self._task.buckets or 1, str(self._task.bucket_widths)
        fitting = [
            bucket_bounds(side.min(), side.max(), count, widths).searchsorted(side[order])
            for side in self._lengths.T
        ]
        buckets, batches = np.max(fitting, 0), []
        for members in (order[buckets == bucket] for bucket in np.unique(buckets)):
            longer = np.sort(self._longer[members])  # so that no sum depends on the order
            size = self._size or int(self._tokens / (longer.mean() + longer.std()))
            batches += _split(members, max(1, size))
        return batches


def bucket_bounds(shortest: int, longest: int, count: int, widths: str) -> np.ndarray:
    """Return the maximum length of each bucket."""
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
    """Return the fraction of padding in a batch with these `lengths[examples, sides]`."""
    return float(1 - lengths.sum() / (len(lengths) * lengths.max(0).sum()))


def _split(order: np.ndarray, size: int) -> list[np.ndarray]:
    return [order[start : start + size] for start in range(0, len(order), size)]

"""Build each step's batch, in other processes and ahead of the step if the device is fast."""

import gc
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import current_process, get_context
from typing import Any, NamedTuple

import torch

from lmp.distributed.strategy import Strategy
from lmp.errors import RunError
from lmp.hardware import host
from lmp.settings import TrainSettings
from lmp.tasks.base import Task, as_batch

_MOST_WORKERS = 12
_source: tuple[Task, Strategy]


class StepBatch(NamedTuple):
    """This is one process's part of a global batch."""

    micro_batches: list[dict[str, Any]]
    counts: dict[str, int]
    """These are its tokens, and its share of what each loss term is divided by."""
    metrics: dict[str, float]


def build(task: Task, strategy: Strategy, step: int) -> StepBatch:
    own = strategy.own(examples := task.examples(step))
    counts = task.counts(own) | {"tokens": task.tokens(own)}
    return StepBatch(strategy.collated(examples, task.collate), counts, task.batch_metrics(step))


def worker_count(train: TrainSettings, strategy: Strategy) -> int:
    # Forking is safe only on Linux, and a daemon, such as a worker of a Pool, may have no children.
    if sys.platform != "linux" or current_process().daemon:
        return 0
    if train.workers is not None:
        return train.workers
    spare = host.cores() // strategy.layout.local_processes - 1
    return 0 if strategy.device.type == "cpu" else min(_MOST_WORKERS, max(0, spare))


class BatchLoader:
    """A batch depends only on its step, so it is the same whichever process builds it."""

    def __init__(self, task: Task, strategy: Strategy, workers: int) -> None:
        self._source, self._workers = (task, strategy), workers
        self._pool: ProcessPoolExecutor | None = None
        self._ahead: dict[int, Future[StepBatch]] = {}

    def __getitem__(self, step: int) -> StepBatch:
        try:
            coming = self._ahead.pop(step, None)
            # The first batch is built here, so that the workers inherit what the task caches.
            batch = _with_tensors(coming.result()) if coming else build(*self._source, step)
            self._order(range(step + 1, step + 1 + 2 * self._workers))
        except BrokenProcessPool as error:
            raise RunError(
                "A process that builds batches has died, perhaps for lack of memory. "
                "Run the same command with --set train.workers=0."
            ) from error
        return batch

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._ahead = None, {}

    def _order(self, steps: range) -> None:
        if steps and not self._pool:
            self._pool = ProcessPoolExecutor(
                self._workers, get_context("fork"), _start, self._source
            )
        for step in steps:
            if self._pool and step not in self._ahead:
                self._ahead[step] = self._pool.submit(_build_arrays, step)


def _start(task: Task, strategy: Strategy) -> None:
    global _source
    _source = task, strategy
    gc.freeze()  # Collecting the parent's garbage could call CUDA, which aborts after a fork.
    host.serve_parent()
    torch.set_num_threads(1)


def _build_arrays(step: int) -> StepBatch:
    """Tensors would travel through shared memory, of which a container has little."""
    batch = build(*_source, step)
    arrays = [{key: value.numpy() for key, value in own.items()} for own in batch.micro_batches]
    return batch._replace(micro_batches=arrays)


def _with_tensors(batch: StepBatch) -> StepBatch:
    return batch._replace(micro_batches=list(map(as_batch, batch.micro_batches)))

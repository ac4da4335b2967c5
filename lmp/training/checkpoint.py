"""Save a trainer's tensors to checkpoints, and load them back."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmp.distributed.layout import Layout
from lmp.errors import Diverged
from lmp.experiment.checkpoints import Checkpoint, Checkpoints, TrainState
from lmp.experiment.stored import StoredModel
from lmp.hardware import host
from lmp.settings import Settings
from lmp.tasks.base import Task
from lmp.tensorfile import Fetch, Tensors
from lmp.terminal import log
from lmp.training.optim import decay_start
from lmp.training.trainer import Trainer

BACKGROUND_BYTES = 2**25
"""A checkpoint of this size or more is written while training goes on."""


def load(trainer: Trainer, own: Checkpoint | None, parent: StoredModel | None) -> None:
    """Load a new trainer's state from the run's `own` checkpoint, or else its initial state."""
    train, strategy = trainer.settings.train, trainer.strategy

    def parents_checkpoint() -> Checkpoint:
        """Open the parent's checkpoint again, to verify the optimizer state's checksum too."""
        assert parent and parent.checkpoint
        return Checkpoint.open(parent.checkpoint.path)

    if own:
        _restore(trainer, own)
    elif train.branch_from:
        # A branch does not inherit the parent's scores, weight average or metrics.
        kept = {"step", "tokens", "earlier_updates", "loss_scale", "steps_at_scale"}
        source = strategy.run_on_main(parents_checkpoint)
        state = TrainState(**source.state.model_dump(include=kept))
        _restore(trainer, replace(source, state=state))
    else:
        fetch, inherited = first_weights(parent, trainer.task)
        initialise(trainer, fetch)
        _load_buffers(trainer, fetch, inherited)
        if train.keep_optimizer:
            _take_over_optimizer(trainer, strategy.run_on_main(parents_checkpoint), inherited)


def first_weights(parent: StoredModel | None, task: Task) -> tuple[Fetch, set[str]]:
    """Return a function that fetches each initial weight, and the names that `parent` supplies."""
    if parent is None:
        return task.initial_value, set()
    inherited = {name for name in parent.names if task.inherits(name, parent.settings)}
    if new := {name.partition(".")[0] for name in task.model.declarations.keys() - inherited}:
        log.info(f"Newly initialised, not from {parent.source}: {', '.join(sorted(new))}.")

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        return (parent.fetch if name in inherited else task.initial_value)(name, shape)

    return fetch, inherited


def initialise(trainer: Trainer, fetch: Fetch | None = None) -> None:
    """Start from the given weights, or from the task's initial values."""
    trainer.strategy.fill(trainer.weights, fetch or trainer.task.initial_value)


def _load_buffers(trainer: Trainer, fetch: Fetch, names: Container[str]) -> None:
    """The main process reads those of the model's buffers that are among `names`."""
    for name, buffer in trainer.model.stored_buffers().items():
        if trainer.strategy.is_main and name in names:
            buffer.copy_(fetch(name, tuple(buffer.shape)))
    trainer.strategy.broadcast_buffers()


def _take_over_optimizer(trainer: Trainer, parent: Checkpoint, weights: Container[str]) -> None:
    """Load the optimizer state of the `weights` that came from `parent`.

    The parent's update count comes along, since Adam's bias correction depends on it.
    """

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        inherited = name.rpartition(".")[0] in weights
        return parent.tensor("optimizer", name, shape) if inherited else torch.zeros(shape)

    trainer.strategy.fill(trainer.optimizer.state, fetch)
    trainer.state.earlier_updates = parent.state.earlier_updates + parent.state.step


def _restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    trainer.state = checkpoint.state.model_copy(deep=True)
    if trainer.state.averaged:
        trainer.start_average()
    for part, tensors in tensors_by_part(trainer).items():
        trainer.strategy.fill(tensors, partial(checkpoint.tensor, part))
    _load_buffers(trainer, partial(checkpoint.tensor, "buffers"), trainer.model.stored_buffers())


def save(trainer: Trainer, checkpoints: Checkpoints) -> None:
    Saver(trainer, checkpoints).save(wait=True)


def saves_in_background(size: int, settings: Settings, layout: Layout) -> bool:
    """On a CPU, a copy of a divided model would take the memory that dividing it has saved."""
    return size >= BACKGROUND_BYTES and (settings.train.device != "cpu" or layout.shards == 1)


class Saver:
    """The main process writes the checkpoints: a large one from a copy, while training goes on."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._writing: Future[None] | None = None
        self._copies: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def save(self, *, wait: bool) -> None:
        """Save the trainer's state. Without `wait`, the checkpoint may be complete only later."""
        self.close()
        trainer, strategy = self._trainer, self._trainer.strategy
        parts = {part: _whole(trainer, own) for part, own in tensors_by_part(trainer).items()}
        if not strategy.is_main:
            for tensors in parts.values():
                for name in sorted(tensors.shapes):
                    tensors.fetch(name)
        elif wait or not self._worth_copying(parts):
            self._write(trainer.state, parts, trainer.model.stored_buffers())
        else:
            copies = {part: _copied(own, self._copies[part]) for part, own in parts.items()}
            buffers = {k: v.to("cpu", copy=True) for k, v in trainer.model.stored_buffers().items()}
            state, pool = trainer.state.model_copy(deep=True), ThreadPoolExecutor(1)
            self._writing = pool.submit(self._write, state, copies, buffers)
            pool.shutdown(wait=False)
        strategy.barrier()

    def check(self) -> None:
        """Raise if the checkpoint that was being written has failed."""
        if self._writing and self._writing.done():
            self.close()

    def close(self) -> None:
        """Wait until the last checkpoint is complete."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _worth_copying(self, parts: Mapping[str, Tensors]) -> bool:
        size = sum(4 * math.prod(shape) for own in parts.values() for shape in own.shapes.values())
        wanted = saves_in_background(size, self._trainer.settings, self._trainer.strategy.layout)
        return wanted and bool(self._copies or 3 * size < host.free_memory())

    def _write(
        self, state: TrainState, parts: Mapping[str, Tensors], buffers: dict[str, Tensor]
    ) -> None:
        def finite(tensors: Tensors, name: str) -> np.ndarray:
            values = tensors.fetch(name).cpu().numpy()
            if not np.isfinite(values).all():
                raise diverged(state.step, name)
            return values

        files = {part: Tensors(own.shapes, partial(finite, own)) for part, own in parts.items()}
        self._checkpoints.save(state, files, buffers)
        settings = self._trainer.settings
        self._checkpoints.prune(settings.train.keep, (state.best_step, decay_start(settings)))


def _whole(trainer: Trainer, tensors: Mapping[str, Tensor]) -> Tensors:
    """Every process must fetch each of these, which gathers it on the main process."""
    shapes = trainer.strategy.whole_shapes(tensors)
    return Tensors(
        shapes, lambda name: trainer.strategy.whole(tensors, name, shapes[name]).detach()
    )


def _copied(tensors: Tensors, room: dict[str, Tensor]) -> Tensors:
    """Copy the tensors into the `room` of their last copy, which is faster than new memory."""
    for name, shape in sorted(tensors.shapes.items()):
        room.setdefault(name, torch.empty(shape)).copy_(tensors.fetch(name))
    return Tensors(tensors.shapes, room.__getitem__)


def diverged(step: int, what: str) -> Diverged:
    return Diverged(
        f"Training diverged at step {step}: {what} is not finite. Any earlier checkpoints are "
        "intact. Lower optim.lr under a new --name; --branch-from starts from a checkpoint."
    )


def tensors_by_part(trainer: Trainer) -> dict[str, Mapping[str, Tensor]]:
    """Return the trainer's tensors, grouped by the checkpoint file that holds them."""
    parts = {
        "model": trainer.weights,
        "optimizer": trainer.optimizer.state,
        "average": trainer.average,
    }
    return {part: tensors for part, tensors in parts.items() if tensors}

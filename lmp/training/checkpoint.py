"""Save a trainer's tensors to checkpoints, and load them back."""

from collections import defaultdict
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from lmp.distributed.layout import Layout
from lmp.errors import Diverged, InputError
from lmp.experiment.checkpoints import Checkpoint, Checkpoints, TrainState
from lmp.experiment.stored import StoredModel
from lmp.hardware import host
from lmp.models import lora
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
        strategy.run_on_main(lambda: _refuse_other_frozen(trainer, own))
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


def _refuse_other_frozen(trainer: Trainer, own: Checkpoint) -> None:
    if (stored := set(own.names("frozen"))) and (changed := stored ^ trainer.model.frozen()):
        raise InputError(
            f"The run began with other frozen parameters, such as {min(changed)}. Undo that change "
            "to the model, or start a new run with --branch-from."
        )


def first_weights(parent: StoredModel | None, task: Task) -> tuple[Fetch, set[str]]:
    """Return a function that fetches each initial weight, and the names that `parent` supplies."""
    if parent is None:
        return task.initial_value, set()
    has_same_adapters = parent.settings.lora.rank and parent.settings.lora == task.settings.lora
    source = parent if has_same_adapters else parent.merged()
    inherited = {name for name in source.names if task.inherits(name, parent.settings)}
    missing = task.model.declarations.keys() - inherited - lora.added_names(task.model)
    if task.settings.lora.rank and (untrained := missing & task.model.frozen()):
        raise InputError(
            f"{parent.source} lacks {min(untrained)}, which LoRA would leave at random values. "
            "Train all the weights, with --set lora.rank=0."
        )
    if new := {task.model.part_name(name) for name in missing}:
        log.info(f"Newly initialised, not from {parent.source}: {', '.join(sorted(new))}.")

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        return (source.fetch if name in inherited else task.initial_value)(name, shape)

    return fetch if has_same_adapters else lora.quantizing(task.model, fetch), inherited


def initialise(trainer: Trainer, fetch: Fetch | None = None) -> None:
    """Start from the given weights, or from the task's initial values."""
    strategy = trainer.strategy
    strategy.fill(trainer.weights | strategy.frozen, fetch or trainer.task.initial_value)
    trainer.restart()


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
    trainer.strategy.fill(trainer.optimizer.state, _moments(parent, weights))
    trainer.state.earlier_updates = parent.state.earlier_updates + parent.state.step


def _moments(checkpoint: Checkpoint, weights: Container[str]) -> Fetch:
    """Fetch the optimizer state of those `weights` that were trained. The rest starts at zero."""
    trained = cache(lambda: set(checkpoint.names("model")))  # Only the main process can read.

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        weight = name.rpartition(".")[0]
        is_kept = weight in weights and weight in trained()
        return checkpoint.tensor("optimizer", name, shape) if is_kept else torch.zeros(shape)

    return fetch


def _restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    strategy = trainer.strategy
    trainer.state = checkpoint.state.model_copy(deep=True)
    initialise(trainer, checkpoint.weight)
    strategy.fill(trainer.optimizer_state, _moments(checkpoint, trainer.model.declarations))
    if trainer.state.averaged:
        trainer.start_average()
        strategy.fill(trainer.average, partial(checkpoint.tensor, "average"))
    _load_buffers(trainer, checkpoint.weight, trainer.model.stored_buffers())


def saves_in_background(size: int, settings: Settings, layout: Layout) -> bool:
    """On a CPU, a copy of a divided model would take the memory that dividing it has saved."""
    return size >= BACKGROUND_BYTES and (settings.train.device != "cpu" or layout.shards == 1)


class Saver:
    """The main process writes the checkpoints: a large one from a copy, while training goes on."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._writing: Future[None] | None = None
        self._copies: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._frozen_checksum: str | None = None

    def save(self, *, wait: bool) -> None:
        """Save the trainer's state. Without `wait`, the checkpoint may be complete only later."""
        self.close()
        trainer, strategy = self._trainer, self._trainer.strategy
        if self._frozen_checksum is None and trainer.model.frozen():
            self._frozen_checksum = self._save_frozen()
        parts = {part: strategy.gathered(held) for part, held in tensors_by_part(trainer).items()}
        if buffers := trainer.model.stored_buffers():
            parts["buffers"] = Tensors.of(buffers)
        if not strategy.is_main:
            _send(*parts.values())
        elif wait or not self._worth_copying(parts):
            self._write(trainer.state, parts)
        else:
            copies = {part: _copied(whole, self._copies[part]) for part, whole in parts.items()}
            pool = ThreadPoolExecutor(1)
            self._writing = pool.submit(self._write, trainer.state.model_copy(deep=True), copies)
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
        size = sum(outline.bytes for part in parts.values() for outline in part.outlines.values())
        wanted = saves_in_background(size, self._trainer.settings, self._trainer.strategy.layout)
        return wanted and bool(self._copies or 3 * size < host.free_memory())

    def _save_frozen(self) -> str:
        """Write the frozen weights, unless the run has them. Return their checksum."""
        strategy = self._trainer.strategy
        if checksum := strategy.run_on_main(self._checkpoints.frozen_checksum):
            return checksum
        frozen = strategy.gathered(strategy.frozen)
        if strategy.is_main:
            return self._checkpoints.save_frozen(frozen)
        _send(frozen)
        return ""

    def _write(self, state: TrainState, parts: Mapping[str, Tensors]) -> None:
        def finite(part: str, name: str) -> Tensor:
            values = parts[part].fetch(name).cpu()
            # A buffer, such as a mask, may hold infinities.
            if part != "buffers" and not np.isfinite(values.float().numpy()).all():
                raise diverged(state.step, name)
            return values

        files = {part: replace(whole, fetch=partial(finite, part)) for part, whole in parts.items()}
        self._checkpoints.save(state, files, self._frozen_checksum)
        settings = self._trainer.settings
        self._checkpoints.prune(settings.train.keep, (state.best_step, decay_start(settings)))


def _send(*parts: Tensors) -> None:
    """Take part in gathering the tensors, which the main process is writing."""
    for tensors in parts:
        for name in tensors.names():
            tensors.fetch(name)


def _copied(tensors: Tensors, room: dict[str, Tensor]) -> Tensors:
    """Copy the tensors into the `room` of their last copy, which is faster than new memory."""
    for name in tensors.names():
        shape, dtype = tensors.outlines[name]
        room.setdefault(name, torch.empty(shape, dtype=dtype)).copy_(tensors.fetch(name))
    return Tensors.of(room)


def diverged(step: int, what: str) -> Diverged:
    return Diverged(
        f"Training diverged at step {step}: {what} is not finite. Any earlier checkpoints are "
        "intact. Lower optim.lr under a new --name; --branch-from starts from a checkpoint."
    )


def tensors_by_part(trainer: Trainer) -> dict[str, Mapping[str, Tensor]]:
    """Return the tensors that training changes, grouped by the checkpoint file that holds them."""
    parts = {
        "model": trainer.weights,
        "optimizer": trainer.optimizer_state,
        "average": trainer.average,
    }
    return {part: tensors for part, tensors in parts.items() if tensors}

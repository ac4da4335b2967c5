"""Save a trainer's tensors to checkpoints, and load them back."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmp.errors import RunError
from lmp.experiment.checkpoints import Checkpoint, Checkpoints, TrainState
from lmp.experiment.stored import StoredModel
from lmp.tensorfile import Fetch, Tensors
from lmp.training.init_from import first_weights
from lmp.training.optim import decay_start
from lmp.training.trainer import Trainer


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
    """Save a checkpoint. The main process writes it, gathering one tensor at a time."""
    strategy = trainer.strategy
    parts = {part: _whole(trainer, tensors) for part, tensors in tensors_by_part(trainer).items()}
    if strategy.is_main:
        checkpoints.save(trainer.state, parts, trainer.model.stored_buffers())
        spared = trainer.state.best_step, decay_start(trainer.settings)
        checkpoints.prune(trainer.settings.train.keep, spared)
    else:
        for tensors in parts.values():
            for name in sorted(tensors.shapes):
                tensors.fetch(name)
    strategy.barrier()


def _whole(trainer: Trainer, tensors: Mapping[str, Tensor]) -> Tensors:
    strategy = trainer.strategy
    shapes = strategy.whole_shapes(tensors)

    def fetch(name: str) -> np.ndarray:
        whole = strategy.whole(tensors, name, shapes[name])
        values = whole.detach().cpu().numpy() if strategy.is_main else np.empty(0)
        if not np.isfinite(values).all():
            raise diverged(trainer.state.step, name)
        return values

    return Tensors(shapes, fetch)


def diverged(step: int, what: str) -> RunError:
    return RunError(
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

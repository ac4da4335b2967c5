"""Moving a trainer's tensors to and from checkpoints."""

from collections.abc import Container, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmp.errors import RunError
from lmp.experiment.checkpoints import Checkpoint, Checkpoints, Tensors
from lmp.interop.stored import Fetch
from lmp.training.trainer import Trainer


def initialise(trainer: Trainer, weight: Fetch | None = None) -> None:
    """Start from the given weights, or from the task's initial values."""
    trainer.strategy.fill(trainer.weights, weight or trainer.task.initial_value)


def take_over_optimizer(trainer: Trainer, parent: Checkpoint, weights: Container[str]) -> None:
    """For the `weights` that came from `parent`. Adam's correction must know how old it is."""

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        inherited = name.rpartition(".")[0] in weights
        return parent.tensor("optimizer", name, shape) if inherited else torch.zeros(shape)

    trainer.strategy.fill(trainer.optimizer.state, fetch)
    trainer.progress.earlier_updates = parent.progress.earlier_updates + parent.progress.step


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    trainer.progress = checkpoint.progress.model_copy(deep=True)
    if trainer.progress.averaged:
        trainer.start_average()
    for part, tensors in tensors_by_part(trainer).items():
        trainer.strategy.fill(tensors, partial(checkpoint.tensor, part))


def save(trainer: Trainer, checkpoints: Checkpoints) -> None:
    """The leader writes, and the other processes hand it their parts as it asks for them."""
    strategy = trainer.strategy
    parts = {part: _whole(trainer, tensors) for part, tensors in tensors_by_part(trainer).items()}
    if strategy.is_main:
        checkpoints.save(trainer.progress, parts)
        checkpoints.prune(trainer.settings.train.keep, trainer.progress.best_step)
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
            raise diverged(trainer.progress.step, name)
        return values

    return Tensors(shapes, fetch)


def diverged(step: int, what: str) -> RunError:
    return RunError(
        f"Training diverged at step {step}: {what} is not finite. Any earlier checkpoints are "
        "intact. Lower optim.lr under a new --name; --branch-from goes on from a checkpoint."
    )


def tensors_by_part(trainer: Trainer) -> dict[str, Mapping[str, Tensor]]:
    """All that a checkpoint holds of a trainer."""
    parts = {
        "model": trainer.weights,
        "optimizer": trainer.optimizer.state,
        "average": trainer.average,
    }
    return {part: tensors for part, tensors in parts.items() if tensors}

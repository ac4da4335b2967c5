"""Moving a trainer's tensors to and from checkpoints."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmp.errors import RunError
from lmp.experiment.checkpoints import Checkpoint, Checkpoints
from lmp.experiment.tensorfile import Tensors
from lmp.interop.stored import Fetch
from lmp.training.trainer import Trainer


def initialise(trainer: Trainer, weight: Fetch | None = None) -> None:
    """Start from the given weights, or from the model's own initial values."""
    seed = trainer.settings.train.seed
    _fill(trainer.weights, weight or (lambda name, _: trainer.backbone.initial_value(name, seed)))


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    trainer.progress = checkpoint.progress.model_copy(deep=True)
    if trainer.progress.averaged:
        trainer.start_average()
    for part, tensors in _parts(trainer).items():
        _fill(tensors, partial(checkpoint.tensor, part))


def save(trainer: Trainer, checkpoints: Checkpoints) -> None:
    def fetch(tensors: Mapping[str, Tensor], name: str) -> np.ndarray:
        values = tensors[name].detach().cpu().numpy()
        if not np.isfinite(values).all():
            raise diverged(trainer.progress.step, name)
        return values

    parts = {
        part: Tensors(
            {name: tuple(t.shape) for name, t in tensors.items()}, partial(fetch, tensors)
        )
        for part, tensors in _parts(trainer).items()
    }
    checkpoints.save(trainer.progress, parts)
    checkpoints.prune(trainer.settings.train.keep, trainer.progress.best_step)


def diverged(step: int, what: str) -> RunError:
    return RunError(
        f"Training diverged at step {step}: {what} is not finite. Earlier checkpoints are intact. "
        "Start again, or --branch-from one of them, with a lower optim.lr."
    )


def _parts(trainer: Trainer) -> dict[str, Mapping[str, Tensor]]:
    parts = {
        "model": trainer.weights,
        "optimizer": trainer.optimizer.state,
        "average": trainer.average,
    }
    return {part: tensors for part, tensors in parts.items() if tensors}


@torch.no_grad()
def _fill(tensors: Mapping[str, Tensor], fetch: Fetch) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(fetch(name, tuple(tensor.shape)))

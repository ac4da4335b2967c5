"""A task of your own: predict the next token of a text that has typos, with a z-loss.

lmp train my_texts/ --plugin examples/own_task.py --task example --set task.typos=0.2
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp import plugin


class Settings(plugin.TaskSettings):
    typos: float = 0.1
    """This share of the input tokens is replaced by others from the same sequence."""
    z_loss: float = 1e-4
    """This is the weight of a loss term that keeps the logits small."""


class Typos(plugin.Task):
    def example(self, ids: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        inputs, targets = ids[:-1], ids[1:]
        others = inputs[torch.randperm(len(inputs), generator=generator)]
        replaced = torch.rand(len(inputs), generator=generator) < self.settings.task.typos
        return torch.where(replaced, others, inputs), targets

    def losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each term has a value for each target. Validation reports the mean of each."""
        return {
            "loss": F.cross_entropy(logits, targets, reduction="none"),
            "z": logits.logsumexp(-1).square(),
            "accuracy": logits.argmax(-1) == targets,
        }

    def loss_weights(self) -> dict[str, float]:
        """Training minimises "loss" plus these terms. Any other term is only a score."""
        return {"z": self.settings.task.z_loss}


@plugin.register("example")
class Spec(plugin.TaskSpec):
    task, settings = Typos, Settings
    metrics = {
        "loss": plugin.Metric(lower_is_better=True),
        "accuracy": plugin.Metric(lower_is_better=False, maximum=1),
    }

"""Cutting a task's module into the stages of a pipeline."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from lmp.errors import InputError


def cut(layers: Sequence[Sequence[Tensor]], stages: int) -> list[range]:
    """Which layers each stage runs: the embedding, the blocks, and last the heads with the loss.

    Every stage gets a block, and about as many weights to multiply by as the others. Looking up
    embeddings counts as no work. A module without blocks has only one place to cut.
    """
    blocks = len(layers) - 2
    if not blocks:
        return [range(1), range(1, 2)]
    if blocks < stages:
        raise InputError(
            f"A pipeline of {stages} stages needs as many layers, and the model has {blocks}. "
            "Lower --stages, or raise model.layers."
        )
    work = list(accumulate((sum(map(Tensor.numel, layer)) for layer in layers[1:]), initial=0))
    starts = [0]
    for stage in range(1, stages):
        allowed = range(max(1, starts[-1]) + 1, blocks - (stages - stage) + 2)
        fair = work[-1] * stage / stages
        starts.append(min(allowed, key=lambda start: abs(work[start - 1] - fair)))
    return list(map(range, starts, [*starts[1:], len(layers)]))


class Stage(nn.Module):
    """Every stage builds the batch for itself, so that only the hidden state has to travel."""

    def __init__(
        self, module: Any, layers: range, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.objective, self._autocast = module, autocast
        self._blocks = list(module.blocks)[max(0, layers.start - 1) : layers.stop - 1]
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(module.blocks) + 2
        self.terms: list[str] = []

    def forward(self, hidden: Tensor, **batch: Tensor) -> Tensor:
        """The next stage's input. From the last stage, one row of sums in the order of `terms`."""
        with self._autocast():
            if self.is_first:
                hidden = self.objective.embed(batch)
            for block in self._blocks:
                hidden = self.objective.through(block, hidden, batch)
            if not self.is_last:
                return hidden
            sums = self.objective.finish(hidden, batch)
        self.terms = list(sums)
        return torch.stack([value.double().reshape(1) for value in sums.values()], 1)

"""A task, a strategy and an optimizer, put together to make one update after another."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.data.dataset import Streams
from lmp.data.tokenizers import Tokenizer
from lmp.experiment.checkpoints import Progress
from lmp.hardware import devices
from lmp.parallel.single import Strategy
from lmp.seeding import derive_seed
from lmp.tasks import TASKS
from lmp.tasks.base import Task
from lmp.training.optimizers import Optimizer
from lmp.training.schedules import learning_rate

_LARGEST_LOSS_SCALE = 8192.0
_STEPS_TO_DOUBLE_SCALE = 128


@dataclass(frozen=True)
class Update:
    """What a step measured. The tensors stay on the device, so that the host need not wait."""

    step: int
    tokens: int
    lr: float
    losses: dict[str, Tensor]
    grad_norm: Tensor


class Trainer:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, streams: Streams, strategy: Strategy
    ) -> None:
        self.settings, self.strategy = settings, strategy
        self.progress = Progress()
        self.task: Task = resolve_name(TASKS[settings.task.kind])(settings, tokenizer, streams)
        self.backbone = self.task.module.backbone
        self.backbone.recompute = settings.train.recompute
        self.backbone.kernels = settings.train.kernels
        strategy.prepare(self.task.module, settings.train)
        self.weights = strategy.parameters
        self.optimizer = Optimizer(
            self.weights,
            self.backbone.roles(),
            settings.optim,
            settings.train.precision,
            settings.train.kernels is True,
            strategy=strategy,
        )
        self.average: dict[str, Tensor] = {}

    def update(self) -> Update:
        settings, progress = self.settings, self.progress
        examples = self.task.examples(progress.step)
        # Global counts keep the gradient the same however the batch is split.
        scales = {term: 1 / max(1, count) for term, count in self.task.counts(examples).items()}
        find = self._scaled_gradients if settings.train.precision == "fp16" else self._gradients
        sums, grad_norm = find(examples, scales)
        if settings.optim.clip:
            self._scale_gradients((settings.optim.clip / grad_norm).clamp_max(1))

        lr, tokens = learning_rate(settings, progress.step), self.task.tokens(examples)
        progress.step += 1
        progress.tokens += tokens
        self.optimizer.step(progress.step, lr)
        self._track_average()
        losses = {term: sums[term] * scale for term, scale in scales.items()}
        return Update(progress.step, tokens, lr, losses, grad_norm)

    def evaluate(self) -> dict[str, float]:
        """The scores of all validation text together, and of each set if there are several."""
        task = self.task
        with self._evaluating():
            sums = {
                name: self.strategy.evaluate(examples, task.collate)
                for name, examples in task.validation().items()
            }
        scores = task.scores(sums)
        for name in sums if len(sums) > 1 else ():
            scores |= {f"{name}/{k}": v for k, v in task.scores({name: sums[name]}).items()}
        return scores

    def sample(self) -> str:
        with self._evaluating():
            return self.task.sample()

    def _gradients(
        self, examples: Sequence[Any], scales: Mapping[str, float]
    ) -> tuple[dict[str, Tensor], Tensor]:
        # With a seed of its own, a step needs no generator state from the steps before it.
        seed = derive_seed(self.settings.train.seed, "step", self.progress.step, self.strategy.rank)
        devices.seed(self.strategy.device, seed)
        sums = self.strategy.forward_backward(examples, self.task.collate, scales)
        return sums, self.strategy.gradient_norm()

    def _scaled_gradients(
        self, examples: Sequence[Any], scales: Mapping[str, float]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Lift small gradients into fp16's range, and repeat the step if that overflows."""
        progress = self.progress
        factor = progress.loss_scale or _LARGEST_LOSS_SCALE
        while True:
            sums, norm = self._gradients(examples, {t: s * factor for t, s in scales.items()})
            if math.isfinite(norm) or factor <= 1:
                break
            factor, progress.steps_at_scale = factor / 2, 0
        self._scale_gradients(norm.new_tensor(1 / factor))
        progress.steps_at_scale = (progress.steps_at_scale + 1) % _STEPS_TO_DOUBLE_SCALE
        progress.loss_scale = min(
            _LARGEST_LOSS_SCALE, factor * (1 if progress.steps_at_scale else 2)
        )
        return sums, norm / factor

    def _scale_gradients(self, factor: Tensor) -> None:
        torch._foreach_mul_([w.grad for w in self.weights.values() if w.grad is not None], factor)

    @torch.no_grad()
    def _track_average(self) -> None:
        steps, progress = chosen(self.settings.train.steps), self.progress
        if progress.step > steps - math.ceil(self.settings.train.average_ratio * steps):
            self.start_average()
            progress.averaged += 1
            weights = list(self.weights.values())
            torch._foreach_lerp_(list(self.average.values()), weights, 1 / progress.averaged)

    def start_average(self) -> None:
        if not self.average:
            self.average = {name: torch.zeros_like(value) for name, value in self.weights.items()}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.task.module.eval()
        try:
            yield
        finally:
            self.task.module.train()

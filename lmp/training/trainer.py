"""A task, a strategy and an optimizer, put together to make one update after another."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from lmp import models
from lmp.config.schema import Settings, chosen
from lmp.data.datasets import Prepared
from lmp.data.tokenizers import Tokenizer
from lmp.distributed.strategy import Strategy
from lmp.experiment.checkpoints import TrainState
from lmp.hardware import devices
from lmp.models.network import Network
from lmp.seeding import derive_seed
from lmp.tasks import TASKS
from lmp.tasks.base import Task
from lmp.tasks.scoring import score
from lmp.training.optimizers import Optimizer
from lmp.training.schedules import learning_rate

_LARGEST_LOSS_SCALE = 8192.0
_STEPS_TO_DOUBLE_SCALE = 128
_LENGTH_STEP = 8


@dataclass(frozen=True)
class Update:
    """What a step measured. The tensors stay on the device, so that the host need not wait."""

    step: int
    tokens: int
    lr: float
    loss: Tensor
    losses: dict[str, Tensor]
    """Its terms, before their weights."""
    grad_norm: Tensor
    measures: dict[str, float]


class Trainer:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: Prepared, strategy: Strategy
    ) -> None:
        self.settings, self.strategy = settings, strategy
        self.progress = TrainState()
        self.backbone = models.build(settings, tokenizer.vocab_size)
        kind = resolve_name(TASKS[settings.task.kind])
        self.task: Task = kind(settings, tokenizer, data, self.backbone)
        if strategy.layout.stages > 1 or settings.train.compile:
            self.task.length_step = _LENGTH_STEP
        self.backbone.recompute = settings.train.recompute
        self.backbone.kernels = settings.train.kernels is True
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
        settings, progress, task = self.settings, self.progress, self.task
        examples, measures = task.examples(progress.step), task.measures(progress.step)
        # Global counts keep the gradient the same however the batch is split.
        counts = self.strategy.count(
            examples, lambda own: task.counts(own) | {"tokens": task.tokens(own)}
        )
        tokens = counts.pop("tokens")
        scales = {term: task.weights.get(term, 1) / max(1, n) for term, n in counts.items()}
        find = self._scaled_gradients if settings.train.precision == "fp16" else self._gradients
        sums, grad_norm = find(examples, scales)
        if settings.optim.clip:
            self._scale_gradients((settings.optim.clip / grad_norm).clamp_max(1))

        lr = learning_rate(settings, progress.step)
        progress.step += 1
        progress.tokens += tokens
        self.optimizer.step(progress.earlier_updates + progress.step, lr)
        self._track_average()
        loss = torch.stack([sums[term] * scale for term, scale in scales.items()]).sum()
        losses = {term: sums[term] / max(1, count) for term, count in counts.items()}
        return Update(progress.step, tokens, lr, loss, losses, grad_norm, measures)

    def evaluate(self) -> dict[str, float]:
        with self._evaluating():
            model = self._whole_model() if self.task.writes else None
            written = self.strategy.run_on_main(lambda: self.task.write(model) if model else {})
            scores = score(self.task, self.strategy.evaluate, written, each_set=True)
        return {key: value for key, value in scores.items() if not isinstance(value, str)}

    def evaluate_average(self) -> dict[str, float]:
        self._swap_average()
        try:
            return self.evaluate()
        finally:
            self._swap_average()

    def sample(self) -> str | None:
        with self._evaluating():
            return self.task.sample(self.backbone if self.strategy.holds_whole_model else None)

    @torch.no_grad()
    def _whole_model(self) -> Network | None:
        """For the leader: the model itself, or a copy made of every process's parts."""
        strategy = self.strategy
        if strategy.holds_whole_model:
            return self.backbone
        model = models.build(self.settings, self.backbone.vocab_size) if strategy.is_main else None
        for name, shape in sorted(strategy.whole_shapes(self.weights).items()):
            value = strategy.whole(self.weights, name, shape)
            if model:
                model.get_parameter(name).copy_(value)
        if model:
            model.to(strategy.device).eval().kernels = self.backbone.kernels
        return model

    @torch.no_grad()
    def _swap_average(self) -> None:
        for name, weight in self.weights.items():
            held = weight.clone()
            weight.copy_(self.average[name])
            self.average[name].copy_(held)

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

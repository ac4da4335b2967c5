"""Perform one update of a model: forward, backward, clip and step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmp.data.dataset import Prepared
from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch, Strategy
from lmp.distributed.stream import Stream, Work
from lmp.errors import InputError
from lmp.experiment.checkpoints import TrainState
from lmp.hardware import devices
from lmp.models.base import Network
from lmp.seeding import derive_seed
from lmp.settings import Settings
from lmp.tasks.base import Task
from lmp.tasks.spec import build_model, task_spec
from lmp.training.batches import BatchLoader, StepBatch, worker_count
from lmp.training.optim import Optimizer, learning_rate
from lmp.training.stash import Stash, exchange

_LARGEST_LOSS_SCALE = 8192.0
_STEPS_TO_DOUBLE_SCALE = 128
_LENGTH_MULTIPLE = 8


@dataclass(frozen=True)
class Update:
    """This holds a step's measurements. Tensors stay on the device, so the host need not wait."""

    step: int
    tokens: int
    lr: float
    loss: Tensor
    losses: dict[str, Tensor]
    """These are the terms of the loss, before they are weighted."""
    grad_norm: Tensor
    batch_metrics: dict[str, float]


class Trainer:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: Prepared, strategy: Strategy
    ) -> None:
        self.settings, self.strategy, self.state = settings, strategy, TrainState()
        train, self.model = settings.train, build_model(settings, tokenizer.vocab_size)
        spec = task_spec(settings.task.kind)
        self.task: Task = spec.task(settings, tokenizer, data, self.model)
        if train.compile and spec.running_text:  # One shape is compiled once, and costs little.
            self.task.length_multiple, self.task.objective.ragged = settings.model.context, False
        elif strategy.layout.stages > 1 or train.compile or train.device == "mps":
            self.task.length_multiple = _LENGTH_MULTIPLE
        if self.model.frozen() == self.model.declarations.keys():
            raise InputError("Every parameter is frozen, so there is nothing to train.")
        if train.recompute:
            self.model.recompute_blocks()
        self.model.use_kernels(kernels := train.kernels is True)
        strategy.prepare(self.task.objective, train)
        self.weights = strategy.parameters
        """These are the weights that are trained. The others are `strategy.frozen`."""
        self.optimizer = Optimizer(
            self.weights, self.model.roles(), settings.optim, train.precision, kernels, strategy
        )
        self.loader = BatchLoader(self.task, strategy, worker_count(train, strategy))
        self.average: dict[str, Tensor] = {}
        self.stash = (
            Stash(self.weights, strategy.layout.stages > 1) if train.weight_stashing else None
        )
        self._stream: Stream | None = None
        self._next: tuple[int, StepBatch] | None = None
        if self.stash and train.precision == "fp16":
            raise InputError("train.weight_stashing cannot redo a step, as fp16 must. Use fp32.")

    @property
    def optimizer_state(self) -> dict[str, Tensor]:
        return self.optimizer.state | (self.stash.state if self.stash else {})

    def restart(self) -> None:
        """The weights have been set, so nothing that was begun with others holds."""
        self._stream = self._next = None
        if self.stash:
            self.stash.advance()

    def update(self) -> Update:
        with self.strategy.arithmetic():
            step, ahead = self.state.step, self._next
            return self._update(ahead[1] if ahead and ahead[0] == step else self._batch(step))

    def _batch(self, step: int) -> StepBatch:
        """Return this process's part of a batch, with the counts of the whole."""
        batch = self.loader[step]
        return batch._replace(counts=self.strategy.total(batch.counts))

    def _scales(self, batch: StepBatch) -> dict[str, float]:
        """Each loss term is a sum, divided by its count over the global batch.

        That keeps the gradient the same however the batch is split.
        """
        weights, terms = self.task.loss_weights(), batch.counts.items()
        return {term: weights.get(term, 1) / max(1, n) for term, n in terms if term != "tokens"}

    def _update(self, batch: StepBatch) -> Update:
        settings, state, counts = self.settings, self.state, dict(batch.counts)
        tokens, scales = counts.pop("tokens"), self._scales(batch)

        if settings.train.precision == "fp16":
            sums, grad_norm = self._forward_backward_with_loss_scale(batch.micro_batches, scales)
        else:
            sums = (
                self._delayed(batch, self.stash)
                if self.stash
                else self._forward_backward(batch.micro_batches, scales)
            )
            grad_norm = self.strategy.gradient_norm()

        if settings.optim.clip:
            self._scale_gradients((settings.optim.clip / grad_norm).clamp_max(1))

        lr = learning_rate(settings, state.step)
        state.step += 1
        state.tokens += tokens
        if self.stash:
            self.stash.advance()
        self.optimizer.step(state.earlier_updates + state.step, lr)
        self.strategy.broadcast_buffers()
        self._track_average()

        losses = {term: sums[term] / max(1, count) for term, count in counts.items()}
        return Update(state.step, tokens, lr, _loss(sums, scales), losses, grad_norm, batch.metrics)

    def _forward_backward(
        self, micro_batches: Sequence[Batch], scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Find the gradient of the loss terms times their `scales`, and return the terms' sums."""
        strategy, train = self.strategy, self.settings.train
        # With a seed of its own, a step needs no generator state from the steps before it.
        seed = derive_seed(train.seed, "step", self.state.step, strategy.rank)
        devices.seed(strategy.device, seed)
        if strategy.layout.stages > 1:  # A pipeline interleaves the two passes by its own schedule.
            return strategy.run_pipeline(micro_batches, scales)

        def forward(micro_batch: Batch) -> Batch:
            with devices.autocast(strategy.device, train.precision):
                return strategy.forward(strategy.to_device(micro_batch))

        micro_batches = self.task.coupled(micro_batches, forward, strategy)
        devices.seed(strategy.device, seed)
        strategy.zero_grad()
        totals: dict[str, Tensor] = {}
        for number, micro_batch in enumerate(micro_batches, 1):
            strategy.begin_micro_batch(last=number == len(micro_batches))
            sums = forward(micro_batch)
            _loss(sums, scales).backward()
            totals = {term: totals.get(term, 0) + sums[term].detach() for term in scales}
        return strategy.reduce(totals)

    def _delayed(self, batch: StepBatch, stash: Stash) -> dict[str, Tensor]:
        """Do as `_forward_backward`, at the weights of one update ago."""
        strategy: Any = self.strategy
        step = self.state.step
        if strategy.layout.stages == 1:
            with stash.in_place():
                return self._forward_backward(batch.micro_batches, self._scales(batch))

        def work(own: StepBatch, own_step: int) -> Work:
            seed = derive_seed(self.settings.train.seed, "step", own_step, strategy.rank)
            micro_batches = [*map(strategy.to_device, own.micro_batches)]
            weights = stash.version(previous=own_step == step)
            return Work(micro_batches, self._scales(own), seed, weights)

        if not (self._stream and self._next and self._next[0] == step):
            self._stream = strategy.new_stream()
            self._stream.add(work(batch, step))
        self._next = step + 1, self._batch(step + 1)
        self._stream.add(work(self._next[1], step + 1))
        return strategy.finish_oldest(self._stream)

    def _forward_backward_with_loss_scale(
        self, micro_batches: Sequence[Batch], scales: Mapping[str, float]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Scale the loss to keep small gradients in fp16's range. Redo a step that overflows."""
        state = self.state
        factor = state.loss_scale or _LARGEST_LOSS_SCALE
        while True:
            sums = self._forward_backward(micro_batches, {t: s * factor for t, s in scales.items()})
            norm = self.strategy.gradient_norm()
            if math.isfinite(norm) or factor <= 1:
                break
            factor, state.steps_at_scale = factor / 2, 0
        self._scale_gradients(norm.new_tensor(1 / factor))
        state.steps_at_scale = (state.steps_at_scale + 1) % _STEPS_TO_DOUBLE_SCALE
        state.loss_scale = min(_LARGEST_LOSS_SCALE, factor * (1 if state.steps_at_scale else 2))
        return sums, norm / factor

    def _scale_gradients(self, factor: Tensor) -> None:
        if factor.is_cpu and factor == 1:  # On a GPU, the host would have to wait to see that.
            return
        if gradients := self.strategy.gradients():
            torch._foreach_mul_(gradients, factor)

    @torch.no_grad()
    def _track_average(self) -> None:
        train, state = self.settings.train, self.state
        steps = train.planned_at(0)
        averaged = math.ceil(train.average_ratio * steps)
        if averaged and train.position(state.step) > steps - averaged:
            self.start_average()
            state.averaged += 1
            weights = list(self.weights.values())
            torch._foreach_lerp_(list(self.average.values()), weights, 1 / state.averaged)

    def start_average(self) -> None:
        if not self.average:
            self.average = {name: torch.zeros_like(value) for name, value in self.weights.items()}

    def evaluate(self) -> dict[str, float]:
        """Score all the validation sets together, and each one too if there are several."""
        task, strategy = self.task, self.strategy
        with self._evaluating():
            model = self._whole_model() if task.generates_for_scores else None
            generated = strategy.run_on_main(lambda: task.generate_for_scores(model))
            sums = task.validation_sums(strategy, task.collate, generated)
        scores = task.scores(sums)
        for name in sums if len(sums) > 1 else ():
            scores |= {f"{name}/{k}": v for k, v in task.scores({name: sums[name]}).items()}
        return {key: value for key, value in scores.items() if not isinstance(value, str)}

    def evaluate_average(self) -> dict[str, float]:
        exchange(self.weights, self.average)
        try:
            return self.evaluate()
        finally:
            exchange(self.weights, self.average)

    def sample(self) -> str | None:
        strategy, train = self.strategy, self.settings.train
        # In another precision than the run's, the kernels would have to be compiled again.
        precision = train.precision if train.kernels else "fp32"
        with self._evaluating(), devices.autocast(strategy.device, precision):
            return self.task.sample(self.model if strategy.holds_whole_model else None)

    @torch.no_grad()
    def _whole_model(self) -> Network | None:
        """Return the whole model on the main process, gathering a copy if it is sharded."""
        strategy = self.strategy
        if strategy.holds_whole_model:
            return self.model
        model = build_model(self.settings, self.model.vocab_size) if strategy.is_main else None
        weights = strategy.gathered(self.weights | strategy.frozen)
        for name in weights.names():
            value = weights.fetch(name)
            if model:
                model.weights()[name].copy_(value)
        if model:
            for name, buffer in self.model.stored_buffers().items():
                model.stored_buffers()[name].copy_(buffer)
            model.to(strategy.device).eval().use_kernels(self.model.kernels)
        return model

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.task.objective.eval()
        # Scoring has shapes of its own, and is too short to repay compiling them.
        compiled = self.settings.train.compile
        try:
            with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
                yield
        finally:
            self.task.objective.train()


def _loss(sums: Mapping[str, Tensor], scales: Mapping[str, float]) -> Tensor:
    return torch.stack([sums[term] * scale for term, scale in scales.items()]).sum()

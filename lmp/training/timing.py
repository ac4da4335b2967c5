"""`--time`: measure this machine briefly, and choose the settings that fill the time."""

import math
import time
from collections.abc import Callable

import torch

from lmp import models
from lmp.config import layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.distributed.strategy import Strategy
from lmp.hardware import devices
from lmp.terminal import duration, log
from lmp.training import state
from lmp.training.resolution import load_of, resolve, scored_tokens
from lmp.training.sizing import Facts, rule_for
from lmp.training.trainer import Trainer

# Of the matrix-multiply rate: only the first guess, before a real step has been timed.
_GUESSED_EFFICIENCY = 0.6
_PROBES = 3
# Of the time: a glance chooses the model, and a longer look its steps, since speed wanders.
_GLANCE_SHARE, _LOOK_SHARE, _LONGEST_LOOK = 0.004, 0.03, 60
_SAVING_SHARE = 0.015
_TIMED = (
    *("model.layers", "model.width", "model.context", "task.batching"),
    *("train.batch_size", "train.batch_tokens", "train.compile"),
)


class Clock:
    def __init__(self, given: Layer, began: float, strategy: Strategy) -> None:
        self._given = {key: value for key, value in given.items() if key != layers.TIME}
        self._seconds, self._strategy = given[layers.TIME], strategy
        self._end = began + self._seconds
        train = layers.validate(given).train
        device = torch.device(devices.choose_device(train.device))
        precision = devices.choose_precision(train.precision, device)
        rate = devices.matmul_rate(device, precision, 768 if device.type == "cpu" else 4096, 0.1)
        self._flops = strategy.broadcast(_GUESSED_EFFICIENCY * rate * strategy.processes)

    def vocabulary(self, corpus_bytes: int) -> int:
        facts = Facts(corpus_bytes // 4 + 1, 1, vocab_size=4096)
        return rule_for(self._given, facts).vocabulary(self._affordable_tokens(self._given, facts))

    def settings(
        self, given: Layer, facts: Facts, done: int, build: Callable[[Settings], Trainer]
    ) -> Settings:
        """The settings that use up the time, for a run that has `done` steps behind it."""
        given = {key: value for key, value in given.items() if key != layers.TIME}
        # A probe has no use for a schedule, and its guessed length might not suit the user's.
        plain = {key: value for key, value in given.items() if "warmup" not in key}
        timed: Layer = {}
        trainer: Trainer | None = None
        for _ in range(_PROBES):
            tokens = self._affordable_tokens(plain, facts)
            candidate = self._strategy.broadcast(resolve(plain | {"train.tokens": tokens}, facts))
            shape = {key: layers.as_layer(candidate)[key] for key in _TIMED}
            if shape == timed:
                break
            timed, settings = shape, candidate
            trainer = None  # or two models would be in memory at once
            trainer = _probe(build(settings.model_copy(deep=True)))
            step_seconds = self._step_seconds(trainer, _GLANCE_SHARE)
            batch = load_of(settings, facts).tokens
            self._flops = batch * trainer.backbone.flops_per_token() / step_seconds

        train, step_seconds = settings.train, self._step_seconds(chosen(trainer), _LOOK_SHARE)
        evaluations = math.ceil(chosen(train.steps) / chosen(train.eval_every))
        rule = rule_for(given, facts)
        scoring_steps = evaluations * scored_tokens(settings, facts) * rule.scoring_cost / batch
        steps = self._left() * (1 - _SAVING_SHARE) / step_seconds - scoring_steps
        if steps > (most := rule.most_epochs * facts.corpus_tokens / batch):
            log.info(f"More than {rule.most_epochs} epochs would not help, so this ends early.")
            steps = most
        if time.monotonic() > self._end - self._seconds / 4:
            log.warning(f"Preparing took most of the {duration(self._seconds)}, so this runs over.")
        budget = {"train.steps": done + max(1, round(steps))}
        return resolve(layers.merge(given, timed, budget), facts)

    def _left(self) -> float:
        return self._strategy.broadcast(max(self._end - time.monotonic(), self._seconds / 4))

    def _affordable_tokens(self, given: Layer, facts: Facts) -> int:
        """The largest budget whose own choice of model gets through it in time."""
        rule, flops = rule_for(given, facts), self._flops * self._left()
        low, high = 1e3, min(1e15, rule.most_epochs * facts.corpus_tokens)
        while high > 1.02 * low:
            tokens = math.sqrt(low * high)
            settings = layers.validate(rule.model(given, tokens) | {"model.dropout": 0.0})
            fits = tokens * models.outline(settings, facts.vocab_size).flops_per_token() <= flops
            low, high = (tokens, high) if fits else (low, tokens)
        return round(low)

    def _step_seconds(self, trainer: Trainer, share: float) -> float:
        wanted, began, steps = min(share * self._seconds, _LONGEST_LOOK), time.perf_counter(), 0
        while self._strategy.broadcast(steps < 2 or time.perf_counter() - began < wanted):
            trainer.update()
            devices.synchronize(trainer.strategy.device)
            steps += 1
        return self._strategy.broadcast((time.perf_counter() - began) / steps)


def _probe(trainer: Trainer) -> Trainer:
    """Past its first step, which allocates and compiles."""
    state.initialise(trainer)
    trainer.settings.train.steps = 2**40  # so that it never outruns its schedule
    trainer.update()
    devices.synchronize(trainer.strategy.device)
    return trainer

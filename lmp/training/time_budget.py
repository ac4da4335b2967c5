"""Implement `--time`: measure this machine briefly, and choose settings that fill the time."""

import copy
import math
import time
from collections.abc import Callable

import torch

from lmp.distributed.strategy import Strategy
from lmp.hardware import devices
from lmp.settings import Draft, Settings
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import outline, sizing_for
from lmp.terminal import duration, log
from lmp.training import checkpoint
from lmp.training.autoconfig import resolve, save_seconds, scored_tokens, scoring_cost
from lmp.training.trainer import Trainer

# Until a real step has been timed, training is assumed to reach this share of the matmul FLOP/s.
_GUESSED_EFFICIENCY = 0.6
_PROBES = 3
# These are shares of the time budget. A short timing chooses the model, and a longer one the number
# of steps, since throughput varies. The last value caps either, in seconds.
_SHORT_SHARE, _LONG_SHARE, _MAX_SECONDS = 0.004, 0.03, 60
# Python takes about this long to start before the clock does, and to exit.
_PROCESS_SECONDS = 0.8


class TimeBudget:
    def __init__(self, draft: Draft, seconds: float, began: float, strategy: Strategy) -> None:
        self._seconds, self._end, self._strategy = seconds, began + seconds, strategy
        device = torch.device(devices.choose_device(draft.train.device))
        precision = devices.choose_precision(draft.train.precision, device)
        rate = devices.matmul_rate(device, precision, 768 if device.type == "cpu" else 4096, 0.1)
        self._flops = strategy.broadcast(_GUESSED_EFFICIENCY * rate * strategy.processes)

    def max_vocab_size(self, draft: Draft, corpus_bytes: int) -> int:
        stats = DataStats(corpus_bytes // 4 + 1, 1, vocab_size=4096)
        return sizing_for(draft, stats).max_vocab_size(self._affordable_tokens(draft, stats))

    def fill(
        self, draft: Draft, stats: DataStats, done: int, build: Callable[[Settings], Trainer]
    ) -> Draft:
        """Return a draft that uses up the time, for a run that has already taken `done` steps."""
        probe, timed = copy.deepcopy(draft), None
        # A timing run needs no warmup, and the user's might be longer than its guessed length.
        probe.schedule.warmup_steps = 0
        for _ in range(_PROBES):
            probe.train.tokens = self._affordable_tokens(probe, stats)
            candidate = self._strategy.broadcast(resolve(probe, stats, self._strategy.layout))
            if timed == (shaped := _with_shape_of(candidate, draft)):
                break
            timed, settings = shaped, candidate
            trainer = None  # Otherwise two models would be in memory at once.
            trainer = _warmed_up(build(copy.deepcopy(settings)))
            step_seconds = self._step_seconds(trainer, _SHORT_SHARE)
            batch = (sizing := sizing_for(settings, stats)).batch_shape().tokens
            self._flops = batch * trainer.model.flops_per_token() / step_seconds

        assert trainer
        if settings.train.start_from_counts and not done:
            checkpoint.initialise(trainer)  # Counting takes a while. The run reuses the result.
        step_seconds = self._step_seconds(trainer, _LONG_SHARE)
        shaped, left = _with_shape_of(settings, probe), self._left()
        shaped.train.tokens, shaped.train.steps = None, max(1, round(left / step_seconds))
        planned = self._strategy.broadcast(resolve(shaped, stats, self._strategy.layout))
        steps = (left - _pauses(planned, stats, step_seconds / batch)) / step_seconds
        if steps > (most := sizing.max_epochs * stats.train_tokens / batch):
            log.info(f"More than {sizing.max_epochs} epochs would not help, so this ends early.")
            steps = most
        if time.monotonic() > self._end - self._seconds / 4:
            log.warning(f"Preparing took most of the {duration(self._seconds)}, so this runs over.")
        result = _with_shape_of(settings, draft)
        result.train.steps = done + max(1, round(steps))
        return result

    def _left(self) -> float:
        return self._strategy.broadcast(max(self._end - time.monotonic(), self._seconds / 4))

    def _affordable_tokens(self, draft: Draft, stats: DataStats) -> int:
        """Return the largest token budget that the model sized for it can finish in time."""
        flops, epochs = self._flops * self._left(), sizing_for(draft, stats).max_epochs
        low, high = 1e3, min(1e15, epochs * stats.train_tokens)
        while high > 1.02 * low:
            tokens, sized = math.sqrt(low * high), copy.deepcopy(draft)
            sizing_for(sized, stats).fill_model(tokens)
            sized.model.fill(dropout=0.0)
            sized.check()
            fits = tokens * outline(sized, stats.vocab_size).flops_per_token() <= flops
            low, high = (tokens, high) if fits else (low, tokens)
        return round(low)

    def _step_seconds(self, trainer: Trainer, share: float) -> float:
        wanted, began, steps = min(share * self._seconds, _MAX_SECONDS), time.perf_counter(), 0
        while self._strategy.broadcast(steps < 2 or time.perf_counter() - began < wanted):
            trainer.update()
            devices.synchronize(trainer.strategy.device)
            steps += 1
        return self._strategy.broadcast((time.perf_counter() - began) / steps)


def _pauses(settings: Settings, stats: DataStats, token_seconds: float) -> float:
    """Estimate the seconds of a run that are not spent on training steps."""
    train, saving = settings.train, save_seconds(settings, stats)
    scoring = scored_tokens(settings, stats) * scoring_cost(settings, stats) * token_seconds
    # After a validation come a sample and a checkpoint, which take about equally long.
    validations = math.ceil(train.steps / train.eval_every) * (scoring + 2 * saving)
    return _PROCESS_SECONDS + validations + (1 + train.steps // train.save_every) * saving


def _with_shape_of(timed: Settings, draft: Draft) -> Draft:
    """Copy the draft, with those settings of `timed` that decide how long a step takes."""
    result, model, train = copy.deepcopy(draft), timed.model, timed.train
    result.model.fill(layers=model.layers, width=model.width, context=model.context)
    result.train.batch_size, result.train.batch_tokens = train.batch_size, train.batch_tokens
    result.train.compile = train.compile
    return result


def _warmed_up(trainer: Trainer) -> Trainer:
    """Take the trainer past its first step, which allocates and compiles."""
    checkpoint.initialise(trainer, lambda name, _: trainer.model.initial_value(name, 0))
    trainer.settings.train.steps = 2**40  # so that it never outruns its schedule
    trainer.update()
    devices.synchronize(trainer.strategy.device)
    return trainer

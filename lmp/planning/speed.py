"""Predict how long a step takes: from the device's matrix multiplication, then by timing steps."""

import copy
import gc
import time
from collections.abc import Callable

import torch

from lmp import terminal
from lmp.distributed.strategy import Strategy
from lmp.hardware import devices
from lmp.settings import Draft, Settings
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import outline, sizing_for
from lmp.training import checkpoint
from lmp.training.trainer import Trainer

Build = Callable[[Settings], Trainer]

# Training is assumed to reach this share of the measured matmul FLOP/s, and those of the peak.
_EFFICIENCY, _MATMUL_SHARE = 0.6, 0.7
# A model of this width is half as efficient as a very wide one.
_HALF_WIDTH, _HALF_WIDTH_ON_GPU, _MOST_SLOWDOWN = 60, 200, 4
# Compiling takes too long to try on each model, so it is assumed to gain this much on a GPU.
_COMPILED_SPEEDUP = 1.5
# A dry run times no step that would take longer than this, and each model for as long at most.
_BRIEF_SECONDS = 1.0
_LEAST_STEP_SECONDS = 0.002


class Speed:
    def __init__(self, draft: Draft, strategy: Strategy, brief: bool) -> None:
        """If `brief`, nothing is compiled, and a large model is estimated and not timed."""
        self._strategy, self._brief, gpu = strategy, brief, strategy.layout.gpu
        if gpu:
            self.on_gpu, rate = True, _MATMUL_SHARE * gpu.peak_flops
        else:
            device = torch.device(devices.choose_device(draft.train.device))
            self.on_gpu = device.type != "cpu"
            precision = devices.choose_precision(draft.train.precision, device)
            # One thread is timed, since others may be busy with something else just now.
            threads = 1 if self.on_gpu else torch.get_num_threads()
            with devices.threads(0 if self.on_gpu else 1):
                size, seconds = (4096, 0.1) if self.on_gpu else (384, 0.02)
                rate = threads * devices.matmul_rate(device, precision, size, seconds)
        self._flops = strategy.broadcast(_EFFICIENCY * rate * strategy.processes)
        self.trainer: Trainer | None = None
        """This is the trainer that was timed last."""

    def token_seconds(self, draft: Draft, vocab_size: int) -> float:
        """Predict the time per token, for a model that is compiled if that helps."""
        width = draft.model.width
        narrowness = 1 + (_HALF_WIDTH_ON_GPU / width if self.on_gpu else (_HALF_WIDTH / width) ** 3)
        narrowness = narrowness if self.on_gpu else min(narrowness, _MOST_SLOWDOWN)
        return narrowness * outline(draft, vocab_size).flops_per_token() / self._flops

    def predicted_step_seconds(self, settings: Settings, stats: DataStats) -> float:
        batch = sizing_for(settings, stats).batch_shape().tokens
        return max(_LEAST_STEP_SECONDS, batch * self.token_seconds(settings, stats.vocab_size))

    def step_seconds(
        self, settings: Settings, stats: DataStats, build: Build, seconds: float, exact: bool
    ) -> float:
        """Time steps for about `seconds`. Only if `exact` is a compiled model really compiled."""
        predicted = self.predicted_step_seconds(settings, stats)
        if self._strategy.layout.gpu or (self._brief and predicted > _BRIEF_SECONDS):
            return predicted
        timed = copy.deepcopy(settings)
        timed.train.steps = 2**40  # so that it never outruns its schedule
        if eager := timed.train.compile and (self._brief or not exact):
            timed.train.compile = False
            timed.train.micro_batch_size = max(1, timed.train.micro_batch_size // 2)
        seconds = min(seconds, _BRIEF_SECONDS) if self._brief else seconds
        measured = self._time(self._warmed_up(timed, build), seconds)
        measured /= _COMPILED_SPEEDUP if eager and self.on_gpu else 1
        self._flops *= predicted / measured
        return measured

    def release(self) -> None:
        """Free the timed model, so that two are never in memory at once."""
        if self.trainer:
            self.trainer.loader.close()
            self.trainer = None
            self._strategy.release()
            if self.on_gpu or self._strategy.processes > 1:
                gc.collect()  # Wrapped and compiled modules refer to themselves.

    def _warmed_up(self, settings: Settings, build: Build) -> Trainer:
        """Return a trainer that is past its first step, which allocates and compiles."""
        if not (self.trainer and self.trainer.settings == settings):
            self.release()
            if settings.train.compile:
                terminal.log.info("Compiling the model.")
            self.trainer = trainer = build(settings)
            checkpoint.initialise(trainer, lambda name, _: trainer.model.initial_value(name, 0))
            trainer.update()
            devices.synchronize(self._strategy.device)
        return self.trainer

    def _time(self, trainer: Trainer, seconds: float) -> float:
        began, steps, model = time.perf_counter(), 0, trainer.settings.model
        with terminal.progress("Timing", seconds) as report:
            while self._strategy.broadcast(steps < 2 or time.perf_counter() - began < seconds):
                trainer.update()
                steps += 1
                report(time.perf_counter() - began, f"{model.layers} layers of {model.width}")
            devices.synchronize(self._strategy.device)
        return self._strategy.broadcast((time.perf_counter() - began) / steps)

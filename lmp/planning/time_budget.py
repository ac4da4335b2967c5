"""Implement `--time`: choose the model, the batch and the steps that fill the time."""

import copy
import math
import time

from lmp.distributed.strategy import Strategy
from lmp.planning.autoconfig import resolve
from lmp.planning.cost import COMPILE_SECONDS, pause_seconds
from lmp.planning.speed import Build, Speed
from lmp.settings import Draft, Settings
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import sizing_for
from lmp.terminal import duration, log
from lmp.training import checkpoint

_PROBES = 3
# These are shares of the time budget. A short timing chooses the model, and a longer one the number
# of steps, since throughput varies. The last two values cap them, in seconds.
_SHORT_SHARE, _LONG_SHARE, _SHORT_SECONDS, _LONG_SECONDS = 0.004, 0.03, 10, 60
# A GPU waits for its host if a step gives it fewer tokens. A run keeps this many steps, though.
_TOKENS_PER_GPU, _FEWEST_STEPS = 2**14, 500
# A text is not repeated more often than this, unless it is so small that its epochs cost little.
_MOST_EPOCHS, _CHEAP_TOKENS = 100, 1e8


class TimeBudget:
    def __init__(
        self, draft: Draft, seconds: float, began: float, strategy: Strategy, dry_run: bool
    ) -> None:
        self._seconds, self._end, self._strategy = seconds, began + seconds, strategy
        self._speed, self._dry_run = Speed(draft, strategy, brief=dry_run), dry_run
        self.step_seconds = math.nan
        """A step of the settings that `fill` chose takes this long."""

    def with_tokens(self, draft: Draft, stats: DataStats) -> Draft:
        """Return a copy of the draft whose budget is about as many tokens as the time allows."""
        result = copy.deepcopy(draft)
        result.train.tokens = self._affordable_tokens(draft, stats)
        return result

    def fill(self, draft: Draft, stats: DataStats, done: int, build: Build) -> Draft:
        """Return a draft that uses up the time, for a run that has already taken `done` steps."""
        probe, timed, speed = copy.deepcopy(draft), None, self._speed
        # A timing run needs no warmup, and the user's might be longer than its guessed length.
        probe.schedule.warmup_steps = 0
        short = min(_SHORT_SHARE * self._seconds, _SHORT_SECONDS)
        for _ in range(_PROBES):
            candidate = self._candidate(probe, stats)
            if timed == (shaped := _with_shape_of(candidate, draft)):
                break
            timed, settings = shaped, candidate
            speed.step_seconds(settings, stats, build, short, exact=False)

        if speed.trainer and settings.train.start_from_counts and not (done or self._dry_run):
            checkpoint.initialise(
                speed.trainer
            )  # Counting takes a while. The run reuses the result.
        long = min(_LONG_SHARE * self._seconds, _LONG_SECONDS)
        self.step_seconds = step = speed.step_seconds(settings, stats, build, long, exact=True)
        speed.release()

        shaped, left = _with_shape_of(settings, probe), self._left()
        if self._dry_run:  # The run itself would have spent this much by now.
            compiled = settings.train.compile is True
            left = max(left / 4, left - 2 * short - long - COMPILE_SECONDS * compiled)
        batch = sizing_for(settings, stats).batch_shape().tokens
        most = _most_tokens(draft, stats) / batch
        shaped.train.tokens, shaped.train.steps = None, max(1, round(min(most, left / step)))
        planned = self._strategy.broadcast(resolve(shaped, stats, self._strategy.layout))
        steps = (left - pause_seconds(planned, stats, self._strategy.layout, step)) / step
        if steps > most:
            epochs = most * batch / stats.train_tokens
            log.info(f"More than {epochs:,.0f} epochs would not help, so this ends early.")
        if time.monotonic() > self._end - self._seconds / 4 and not self._dry_run:
            log.warning(f"Preparing took most of the {duration(self._seconds)}, so this runs over.")
        result = _with_shape_of(settings, draft)
        result.train.steps = done + max(1, round(min(steps, most)))
        return result

    def _left(self) -> float:
        return self._strategy.broadcast(max(self._end - time.monotonic(), self._seconds / 4))

    def _candidate(self, probe: Draft, stats: DataStats) -> Settings:
        """Return the settings for the affordable tokens, with a batch that keeps the GPUs busy."""
        draft, layout = self.with_tokens(probe, stats), self._strategy.layout
        tokens = draft.train.tokens or 0
        if self._speed.on_gpu and not (draft.train.batch_size or draft.train.batch_tokens):
            wanted = min(_TOKENS_PER_GPU * layout.replicas, tokens / _FEWEST_STEPS)
            if sizing_for(draft, stats).batch_tokens(tokens) < wanted:
                draft.train.batch_tokens = 2 ** int(math.log2(wanted))
        return self._strategy.broadcast(resolve(draft, stats, layout))

    def _affordable_tokens(self, draft: Draft, stats: DataStats) -> int:
        """Return the largest token budget that the model sized for it can finish in time."""
        left, low, high = self._left(), 1e3, min(1e15, _most_tokens(draft, stats))
        while high > 1.02 * low:
            tokens, sized = math.sqrt(low * high), copy.deepcopy(draft)
            sizing_for(sized, stats).fill_model(tokens)
            sized.model.fill(dropout=0.0)
            sized.check()
            fits = tokens * self._speed.token_seconds(sized, stats.vocab_size) <= left
            low, high = (tokens, high) if fits else (low, tokens)
        return round(low)


def _most_tokens(draft: Draft, stats: DataStats) -> float:
    useful = max(_MOST_EPOCHS * stats.train_tokens, _CHEAP_TOKENS)
    return min(useful, sizing_for(draft, stats).max_epochs * stats.train_tokens)


def _with_shape_of(timed: Settings, draft: Draft) -> Draft:
    """Copy the draft, with those settings of `timed` that decide how long a step takes."""
    result, model, train = copy.deepcopy(draft), timed.model, timed.train
    result.model.fill(layers=model.layers, width=model.width, context=model.context)
    result.train.batch_size, result.train.batch_tokens = train.batch_size, train.batch_tokens
    result.train.compile = train.compile
    if train.compile:  # Any other value would be compiled again.
        result.model.fill(dropout=model.dropout)
        result.train.micro_batch_size = train.micro_batch_size
    return result

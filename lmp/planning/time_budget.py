"""Turn `--time` into a sample of the text, a model and a first plan of its steps.

training/deadline.py then corrects the steps as the run goes. Nothing else depends on a clock.
"""

import copy
import math
import time

from lmp.config.catalog import takes
from lmp.data.dataset import hub_bytes, local_bytes
from lmp.data.sources import Sources
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError
from lmp.models.spec import power_of_two
from lmp.planning import Request
from lmp.planning.autoconfig import resolve
from lmp.planning.cost import COMPILE_SECONDS, closing_seconds, pause_seconds, validation_seconds
from lmp.planning.speed import Build, Speed
from lmp.settings import DataSettings, Draft, Settings
from lmp.tasks.sizing import BYTES_PER_TOKEN, DataStats
from lmp.tasks.spec import sizing_for, task_spec
from lmp.terminal import duration, human, log
from lmp.training.deadline import FEWEST_STEPS, Allowance, too_short

_PROBES = 3
_WORTH_TIMING_SECONDS = 300
_MAY_REPEAT_EPOCHS = 0.7
_LEAST_SHARE_LEFT = 0.1
# A token has about four bytes, and a sample leaves room for the run to be faster than expected.
_SAMPLED_BYTES_PER_TOKEN, _LEAST_SAMPLE_BYTES, _SLOWLY_READ_BYTES = 5, 2**24, 2.5e8
# These are shares of the time budget. A short timing chooses the model, and a longer one the number
# of steps, since throughput varies. The last two values cap them, in seconds.
_SHORT_SHARE, _LONG_SHARE, _SHORT_SECONDS, _LONG_SECONDS = 0.004, 0.03, 10, 60
# A GPU waits for its host if a step gives it fewer tokens. A run keeps this many steps, though.
_TOKENS_PER_GPU, _FEWEST_STEPS = 2**14, 500
# A text is not repeated more often than this, unless it is so small that its epochs cost little.
_MOST_EPOCHS, _CHEAP_TOKENS = 100, 1e8


class TimeBudget:
    def __init__(self, draft: Draft, seconds: float, request: Request, strategy: Strategy) -> None:
        self._seconds, self._end, self._strategy = seconds, request.began + seconds, strategy
        self._speed, self._dry_run = Speed(draft, strategy, request.dry_run), request.dry_run
        self._keeps_steps = request.dry_run or request.is_for_sweep
        """If true, the steps will not be planned again, so they must be timed now."""
        self._is_for_sweep = request.is_for_sweep
        self._fewest_steps = self._most_steps = 0
        self.step_seconds = math.nan
        """A step of the settings that `fill` chose takes this long."""

    def limit_reading(self, draft: Draft) -> None:
        """Set how much of the text to read, if the run could get through only a part of it."""
        data = draft.data
        is_limited = data.max_bytes or data.max_documents or data.sample_bytes is not None
        if is_limited or not takes(task_spec(draft.task.kind), "data.sample_bytes"):
            return
        local, remote, has_valid = self._strategy.run_on_main(lambda: _size_of(data))
        # A part has other held-out text than the whole, so that scores would not compare.
        if local > (0 if has_valid else _SLOWLY_READ_BYTES):
            data.sample_bytes = self._useful_bytes(draft, local)
        elif remote > _SLOWLY_READ_BYTES and (useful := self._useful_bytes(draft, remote)):
            data.max_bytes = useful
            log.info(
                f"Fetching the first {human(useful, 'B')} of about {human(remote, 'B')} of text. "
                "To fetch it all, --set data.sample_bytes=0."
            )

    def _useful_bytes(self, draft: Draft, size: int) -> int | None:
        """Return how much of a text of this size the run can use, unless that is most of it."""
        guess = DataStats(size // BYTES_PER_TOKEN + 1, 1, draft.tokenizer.vocab_size or 4096)
        wanted = self._affordable_tokens(draft, guess) * _SAMPLED_BYTES_PER_TOKEN
        wanted = max(_LEAST_SAMPLE_BYTES, power_of_two(wanted, 1, 2**60))
        return wanted if wanted < 0.6 * size else None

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
        settings = self._candidate(probe, stats)
        # The kernels' speed is known well enough to choose a model. The deadline does the rest.
        is_predictable = bool(settings.train.kernels) or self._seconds < _WORTH_TIMING_SECONDS
        # But the rate of adapters depends on how often they will see the text.
        tokens = settings.train.steps * sizing_for(settings, stats).batch_shape().tokens
        may_repeat = tokens > _MAY_REPEAT_EPOCHS * stats.train_tokens
        is_predictable &= not (settings.lora.rank and may_repeat)
        short = min(_SHORT_SHARE * self._seconds, _SHORT_SECONDS)
        for _ in range(_PROBES if self._keeps_steps or not is_predictable else 0):
            candidate = self._candidate(probe, stats)
            if timed == (shaped := _with_shape_of(candidate, draft)):
                break
            timed, settings = shaped, candidate
            speed.step_seconds(settings, stats, build, short, exact=False)

        long = min(_LONG_SHARE * self._seconds, _LONG_SECONDS)
        if self._keeps_steps:
            step = speed.step_seconds(settings, stats, build, long, exact=True)
        else:
            step = speed.predicted_step_seconds(settings, stats)
        self.step_seconds = step
        speed.release()

        shaped, left = _with_shape_of(settings, probe), self._left()
        left = max(left / 4, left - COMPILE_SECONDS * (settings.train.compile is True))
        batch = sizing_for(settings, stats).batch_shape().tokens
        most = _most_tokens(draft, stats) / batch
        shaped.train.tokens, shaped.train.steps = None, max(1, round(min(most, left / step)))
        planned = self._strategy.broadcast(resolve(shaped, stats, self._strategy.layout))
        pauses = pause_seconds(planned, stats, self._strategy.layout, step)
        steps = left / (step + pauses / planned.train.steps)
        if steps > most:
            epochs = most * batch / stats.train_tokens
            log.info(f"More than {epochs:,.0f} epochs would not help, so this may end early.")
        elif self._is_for_sweep and steps < FEWEST_STEPS:
            raise InputError(too_short(step))
        self._most_steps = done + max(1, round(most))
        self._fewest_steps = min(done + FEWEST_STEPS, self._most_steps)
        result = _with_shape_of(settings, draft)
        result.train.steps = min(self._most_steps, max(self._fewest_steps, done + round(steps)))
        return result

    def allowance(self, settings: Settings, stats: DataStats) -> Allowance:
        """Return the time that is left for the steps, now that they are about to begin."""
        given = settings, stats, self._strategy.layout, self.step_seconds
        left = self._end - time.monotonic() - closing_seconds(*given, is_timed=True)
        if left < _LEAST_SHARE_LEFT * self._seconds:
            spent = duration(time.monotonic() - self._end + self._seconds)
            raise InputError(
                f"{duration(self._seconds)} is too short to train in, since starting took {spent}. "
                "Give a --time of several times that. What has been read stays in the cache."
            )
        scoring, saving = validation_seconds(*given)
        steps = self._fewest_steps, self._most_steps
        return Allowance(left, *steps, scoring / self.step_seconds, 2 * saving)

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


def _size_of(data: DataSettings) -> tuple[int, int, bool]:
    """Return the training text's bytes here and on the Hub, and if there is validation text."""
    sources = Sources(data)
    return local_bytes(sources.train), hub_bytes(sources.train), bool(sources.valid)


def _most_tokens(draft: Draft, stats: DataStats) -> float:
    useful = max(_MOST_EPOCHS * stats.train_tokens, _CHEAP_TOKENS)
    return min(useful, sizing_for(draft, stats).max_epochs() * stats.train_tokens)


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

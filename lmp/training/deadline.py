"""Keep a run's deadline, by planning its remaining steps again whenever its speed changes.

Each decision is written to config.toml before it takes effect. The learning rate then follows from
the settings alone, so that a replay needs no clock.
"""

import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass

from lmp.errors import RunError
from lmp.experiment.folder import Experiment
from lmp.terminal import log
from lmp.training.trainer import Trainer

FEWEST_STEPS = 8
"""A run of fewer steps has learned next to nothing, and is no success."""
# The speed is a mean over this share of the time left, so it is more current near the end.
_WINDOW, _FEWEST_TIMED = 0.15, 2
# A plan stands while it is off by less than this share of the time left, or that of the whole time.
_TOLERANCE, _LEAST_TOLERANCE = 0.08, 0.004
# One step counts for at most this many usual ones, since a stall says little of the steps to come.
_MOST_SLOWDOWN = 5
# A process that has not seen the clock for this many seconds, though it looks often, was asleep.
_ASLEEP_SECONDS, _LOOK_SECONDS = 10, 1


@dataclass(frozen=True)
class Allowance:
    seconds: float
    """This much time is left for the steps and their pauses."""
    fewest_steps: int
    most_steps: int
    """Fewer steps would be no success, and more would only repeat the text."""
    scoring_steps: float
    saving_seconds: float
    """Until one has been timed, a validation counts as so many steps and so many seconds."""


def too_short(step_seconds: float) -> str:
    return (
        f"The time is too short to train in: a step takes {step_seconds:.2g} seconds. "
        "Give a longer --time, or a smaller model or batch, with --replace."
    )


class _WakingClock:
    """This stands still while the process does, as after Ctrl-Z or in a paused container."""

    def __init__(self) -> None:
        self._seconds, self._seen = 0.0, time.monotonic()
        self._lock = threading.Lock()
        threading.Thread(target=_keep_looking, args=[weakref.ref(self)], daemon=True).start()

    def __call__(self) -> float:
        with self._lock:
            before, self._seen = self._seen, time.monotonic()
            if (gap := self._seen - before) < _ASLEEP_SECONDS:
                self._seconds += gap
            return self._seconds


def _keep_looking(reference: weakref.ref[_WakingClock]) -> None:
    """Look at the clock during long steps, for as long as it is in use."""
    while clock := reference():
        clock()
        del clock
        time.sleep(_LOOK_SECONDS)


class Deadline:
    def __init__(self, trainer: Trainer, experiment: Experiment, allowance: Allowance) -> None:
        self._trainer, self._experiment, self._allowance = trainer, experiment, allowance
        self._clock, self._since = _WakingClock(), 0.0
        self._first = trainer.state.step + 1
        self._steps: deque[float] = deque()
        self._timed = 0.0
        self._validation_seconds: float | None = None

    @property
    def seconds_left(self) -> float:
        return self._allowance.seconds - self._clock()

    def note_step(self) -> None:
        """Time the step that has just ended, with any logging and saving before it."""
        seconds = self._lap()
        if self._trainer.state.step == self._first:  # It allocates and compiles.
            return
        if len(self._steps) >= _FEWEST_TIMED:
            seconds = min(seconds, _MOST_SLOWDOWN * self._step_seconds)
        self._steps.append(seconds)
        self._timed += seconds
        while len(self._steps) > _FEWEST_TIMED and self._timed > _WINDOW * self.seconds_left:
            self._timed -= self._steps.popleft()

    def note_validation(self) -> None:
        self._validation_seconds = self._lap()

    def _lap(self) -> float:
        began, self._since = self._since, self._clock()
        return self._since - began

    def plan_again(self) -> bool:
        """Every process calls this between two steps, and takes the main one's decision.

        It returns whether the plan has changed.
        """
        trainer = self._trainer
        train, step = trainer.settings.train, trainer.state.step
        wanted = self._wanted_steps() if trainer.strategy.is_main else 0
        if not (steps := trainer.strategy.all_reduce_max(wanted)):
            return False
        if steps < self._allowance.fewest_steps:
            raise RunError(too_short(self._step_seconds))
        most = self._allowance.most_steps
        if steps == most and all(planned < most for _, planned in train.earlier_plans):
            log.info("More epochs would not help, so this may end early.")
        # A run that resumes from an earlier checkpoint drops the plans that came after it.
        earlier = [plan for plan in train.earlier_plans if plan[0] < step]
        train.earlier_plans, train.steps = [*earlier, [step, train.planned_at(step - 1)]], steps
        if trainer.strategy.is_main:
            self._experiment.store_settings(trainer.settings)
        return True

    @property
    def _step_seconds(self) -> float:
        return self._timed / max(1, len(self._steps))

    def _wanted_steps(self) -> int:
        """Return the steps that would end on time, or 0 if the present plan will do."""
        train, step = self._trainer.settings.train, self._trainer.state.step
        left, each, planned = self.seconds_left, self._step_seconds, train.planned_at(step)
        is_timed = len(self._steps) >= _FEWEST_TIMED and self._timed >= min(1.0, 0.02 * left)
        if not (is_timed or (self._steps and planned == step + 1)):
            return 0
        validation = self._validation_seconds
        if validation is None:
            validation = self._allowance.scoring_steps * each + self._allowance.saving_seconds

        def seconds_until(last: int) -> float:
            validations = 1 + (last - 1) // train.eval_every - step // train.eval_every
            return (last - step) * each + validations * validation

        tolerance = max(_TOLERANCE * left, _LEAST_TOLERANCE * self._allowance.seconds, each)
        if abs(seconds_until(planned) - left) <= tolerance:
            return 0
        steps = step + round((left - validation / 2) / (each + validation / train.eval_every))
        steps += round((left - seconds_until(max(step + 1, steps))) / each / 2)
        steps = max(step + 1, min(steps, self._allowance.most_steps))
        return 0 if steps == planned else steps

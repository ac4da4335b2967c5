"""Keep a run's scores on the whole validation text, and choose its best checkpoint by them.

Training may validate on a sample, which is enough for a curve. Whatever ranks, averages or
publishes a score asks here. A missing score is computed as `lmp eval` does, and kept in
`scores.json` under the checksum of its weights. Only that computing imports torch.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from lmp import storage
from lmp.errors import InputError, NewerFormat, RunError
from lmp.experiment import project
from lmp.experiment.checkpoints import UNTRAINED, Checkpoint
from lmp.experiment.contents import RUN
from lmp.experiment.folder import Experiment
from lmp.settings import RELIABLE_TOKENS
from lmp.tasks.spec import best_metric
from lmp.terminal import log

FORMAT = 1
FILE_NAME = "scores.json"
# A larger model may not fit the machine that lists it, so its 16-bit scores stand.
_MOST_RESCORED_PARAMETERS = 5e8
_WEIGHTS = ("model", *UNTRAINED)

Values = dict[str, float]


class _Kept(BaseModel, defer_build=True):
    format: int = FORMAT
    scores: dict[str, dict[str, int | float]] = {}  # by the checksum of the weights
    best_steps: dict[str, int] = {}  # by the checksum of the last checkpoint's weights


@dataclass(frozen=True)
class Score:
    step: int
    values: Values
    sampled: bool
    """If true, the values cover only a sample of the validation text."""


def curve_is_final(eval_tokens: int, precision: str, parameters: int) -> bool:
    """Say whether the scores of training need not be computed again."""
    return not eval_tokens and (precision == "fp32" or parameters > _MOST_RESCORED_PARAMETERS)


class Scores:
    def __init__(self, experiment: Experiment, may_compute: bool = True) -> None:
        self._experiment, self._may_compute = experiment, may_compute
        self._checkpoints = experiment.checkpoints
        self._path = experiment.path / FILE_NAME
        self._settings = experiment.stored_settings()

    def choose(self, choice: str | None) -> tuple[Checkpoint, str]:
        """Return the checkpoint that `--checkpoint` names, and the part that has its weights."""
        if choice and (step := re.fullmatch(r"(?:step-)?([0-9]{1,18})", choice)):
            return self._checkpoints.sound(int(step[1]), _WEIGHTS), "model"
        if choice == "average":
            return self._average(), "average"
        if choice not in (None, "last", "best"):
            raise InputError(f'A checkpoint is last, best, average or a step, not "{choice}".')
        last = self._checkpoints.last(() if choice == "best" else _WEIGHTS)
        # While every validation is the best so far, the steps since the latest one count too.
        if choice == "last" or (choice is None and not last.state.stale_evaluations):
            return last, "model"
        if last.state.best_step is None:
            raise InputError(f"{self._experiment.path} has no best checkpoint: no validation yet.")
        return self._checkpoints.sound(self._best_step(last), _WEIGHTS), "model"

    def best(self, last: Checkpoint) -> Score | None:
        """Return the score of the best checkpoint up to `last`, if there has been a validation."""
        if last.state.best_step is None:
            return None
        return self.of(self._checkpoints.at(self._best_step(last), ()))

    def of(self, checkpoint: Checkpoint, part: str = "model") -> Score | None:
        """Return the score on the whole text or, if that cannot be had, the one from training."""
        state, eval_tokens = checkpoint.state, self._settings["train.eval_tokens"]
        from_curve = None
        if part == "model" and (state.finished or state.best_step == state.step):
            from_curve = Score(state.step, _joint(state.scores), sampled=bool(eval_tokens))
            precision = state.conditions.get("train.precision", "")
            if curve_is_final(eval_tokens, precision, self._experiment.manifest().parameters or 0):
                return from_curve
        values = self._whole(checkpoint, part)
        return Score(state.step, values, sampled=False) if values else from_curve

    def _average(self) -> Checkpoint:
        last = self._checkpoints.last(("average", *UNTRAINED))
        if "average" not in last.checksums:
            raise InputError(
                f"{self._experiment.path} has no averaged weights. They are kept over the last "
                "part of a run with --set train.average_ratio=0.1, if the run gets that far."
            )
        return last

    def _best_step(self, last: Checkpoint) -> int:
        """If a small sample preferred an earlier step to the last, let the whole text decide."""
        step, eval_tokens = last.state.best_step, self._settings["train.eval_tokens"]
        assert step is not None
        if not last.state.stale_evaluations or not 0 < eval_tokens < RELIABLE_TOKENS:
            return step
        if decided := self._read().best_steps.get(last.checksums["model"]):
            return decided
        earlier = self._whole(self._checkpoints.sound(step, ()), "model")
        later = earlier and self._whole(last, "model")
        if not (earlier and later):
            return step
        settings = self._experiment.settings()
        name = settings.train.best_by
        shortfall = best_metric(settings).shortfall(later[name], earlier[name])
        if (shortfall, later["loss"]) <= (0, earlier["loss"]):
            step = last.state.step
        kept = self._read()
        kept.best_steps[last.checksums["model"]] = step
        self._write(kept)
        return step

    def _whole(self, checkpoint: Checkpoint, part: str) -> Values | None:
        checksum = checkpoint.checksums[part]
        if (values := self._read().scores.get(checksum)) or not self._may_compute:
            return values
        name, step = self._experiment.name, checkpoint.state.step
        self._checkpoints.sound(step, (part, *UNTRAINED))
        log.info(f"Scoring {name} at step {step:,} on the whole validation text.")
        from lmp.experiment.scoring import validation_scores

        try:
            with project.cache_for(self._experiment.path):
                values = _joint(validation_scores(self._experiment, checkpoint, part))
        except InputError as error:
            log.warning(f'"{name}" cannot be scored on the whole validation text. {error}')
            self._may_compute = False
            return None
        kept = self._read()
        kept.scores[checksum] = values
        self._write(kept)
        return values

    def _read(self) -> _Kept:
        try:
            return _Kept.model_validate(storage.read_sealed(self._path, FORMAT))
        except NewerFormat:
            raise
        except (InputError, ValidationError):  # Whatever it held is computed again.
            return _Kept()

    def _write(self, kept: _Kept) -> None:
        if not RUN.may_write(self._path):
            return
        with suppress(RunError):  # A run in a read-only folder is scored each time.
            storage.write_sealed(self._path, kept.model_dump())


def _joint(scores: Mapping[str, Any]) -> Values:
    """Leave out the scores of single validation sets, and whatever is not a number."""
    return {
        name: value
        for name, value in scores.items()
        if isinstance(value, int | float) and "/" not in name and name != "sampled"
    }

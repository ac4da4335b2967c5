"""Read what runs have recorded, without disturbing a live run."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.errors import InputError, NewerFormat
from lmp.experiment import lookup
from lmp.experiment.checkpoints import Checkpoint, TrainState
from lmp.experiment.folder import Experiment, Manifest
from lmp.experiment.scores import Score, Scores
from lmp.settings import Overrides
from lmp.tensorfile import open_tensors
from lmp.terminal import log

Line = dict[str, Any]


def read_metrics(folder: Path) -> list[Line]:
    """Return the valid lines of `metrics.jsonl`. The last line may be half written."""
    try:
        lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    except OSError:
        return []
    return [line for line in map(_parsed, lines) if line]


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
        sound = type(line["step"]) is int and all(map(math.isfinite, line.values()))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    return line if sound else None


@dataclass(frozen=True)
class History:
    name: str
    status: str
    settings: Overrides
    state: TrainState
    """This is the state in the newest checkpoint."""
    folder: Path
    parameters: int | None
    inputs: str
    """This is a digest of the run's text and of its plug-ins' code."""
    validation: str
    """This is a digest of the validation text. Scores compare only if it is equal."""
    seen_by: str | None
    """The run starts from this one, which was trained on its validation text."""
    tokenizer: str
    """This is its fingerprint. Losses per token compare only if it is equal."""
    best: Score | None

    @classmethod
    def read(cls, experiment: Experiment) -> "History":
        """Read a run. Unless it is training, compute its best score if that is missing."""
        manifest = experiment.manifest()
        # A run is listed without its plug-ins, which alone could check its settings.
        if manifest.plugins:
            settings = experiment.stored_settings() | manifest.settings
        else:
            settings = experiment.settings().select()
        status, checkpoint, best = _progress(experiment)
        return cls(
            experiment.name,
            status,
            settings,
            checkpoint.state if checkpoint else TrainState(),
            experiment.path,
            manifest.parameters or (_parameters(checkpoint) if checkpoint else None),
            storage.digest(manifest.data, manifest.plugins),
            _validation_digest(manifest),
            manifest.seen_by,
            manifest.tokenizer[:8],
            best,
        )

    @property
    def lines(self) -> list[Line]:
        """The metrics are read anew each time, so that only one run's are ever in memory."""
        return read_metrics(self.folder)

    def position(self) -> tuple[int, int, float]:
        """Return the step, tokens and seconds. A live run is ahead of its newest checkpoint."""
        saved, lines = self.state, self.lines if self.status == "running" else []
        if not lines or lines[-1]["step"] <= saved.step:
            return saved.step, saved.tokens, saved.seconds
        step, seconds = lines[-1]["step"], self._seconds()
        before = max((time for at, time in seconds.items() if at <= saved.step), default=0.0)
        return step, step * self._batch_tokens(), saved.seconds + seconds[step] - before

    def curve(self, tag: str, against: str) -> tuple[list[float], list[float]]:
        """Return the "steps", "tokens" or "time" at which `tag` was logged, and its values."""
        lines = [line for line in self.lines if tag in line]
        steps, values = [line["step"] for line in lines], [line[tag] for line in lines]
        if against == "time":
            return [*map(self._seconds().__getitem__, steps)], values
        unit = self._batch_tokens() if against == "tokens" else 1
        return [step * unit for step in steps], values

    def _batch_tokens(self) -> int:
        """Return the mean tokens per step, or an upper bound until there is a checkpoint."""
        settings, saved = self.settings, self.state
        if saved.step:
            return round(saved.tokens / saved.step)
        sequences = settings.get("train.batch_size") or 0
        return settings.get("train.batch_tokens") or sequences * settings["model.context"]

    def _seconds(self) -> dict[int, float]:
        """Return the time spent on updates up to each logged step, from the logged throughput."""
        parent_step = (self.settings.get("train.branch_from") or "").rpartition(":")[2]
        timed = int(parent_step) if parent_step.isdecimal() else 0
        seconds, total, pace = {}, 0.0, 0.0
        for line in self.lines:
            if speed := line.get("train/tokens_per_second"):
                pace = self._batch_tokens() / speed
                total, timed = total + (line["step"] - timed) * pace, line["step"]
            seconds[line["step"]] = total + (line["step"] - timed) * pace
        return seconds


def _progress(experiment: Experiment) -> tuple[str, Checkpoint | None, Score | None]:
    """Return a run's status, its last checkpoint and its best score."""
    running, last, best = storage.is_locked(experiment.path), None, None
    status = "diverged" if experiment.has_diverged() else "stopped"
    try:
        if experiment.checkpoints.steps():
            last = experiment.checkpoints.last(())
            last.check_quickly()
            status = "finished" if last.state.finished else status
            best = Scores(experiment, may_compute=status != "diverged" and not running).best(last)
            if best and best.step != last.state.step:
                experiment.checkpoints.at(best.step, ()).check_quickly()
    except NewerFormat:
        raise
    except InputError as error:
        if not running:  # A live run may have just deleted the checkpoint.
            log.warning(str(error))
            status = "damaged"
    return "running" if running and status != "finished" else status, last, best


def _validation_digest(manifest: Manifest) -> str:
    held_out = manifest.data, manifest.settings.get("data.keep_apart", False)
    text = manifest.data.get("valid") or held_out
    return storage.digest([text, manifest.parent] if manifest.seen_by else text)[:8]


def _parameters(checkpoint: Checkpoint) -> int | None:
    """Count the weights of a run whose manifest is too old to have the number."""
    with suppress(InputError), open_tensors(checkpoint.file("model"), "np") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return None


def histories(patterns: Sequence[str]) -> list[History]:
    """Return the histories of the runs that the names, patterns or sweeps stand for, or of all."""
    found: dict[Path, History] = {}
    for experiment, is_named in lookup.experiments(patterns):
        try:
            found[experiment.path] = History.read(experiment)
        except (InputError, OSError) as error:
            if is_named:
                raise
            log.warning(f"Left out {experiment.path}: {error}")
    return list(found.values())

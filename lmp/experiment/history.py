"""Read what runs have recorded, without torch and without disturbing a live run."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.config.catalog import all_keys
from lmp.errors import InputError, RunError
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import Experiment
from lmp.settings import Settings
from lmp.tasks.spec import best_metric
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
    settings: Settings
    state: TrainState
    """This is the state in the newest checkpoint."""
    folder: Path

    @classmethod
    def read(cls, experiment: Experiment) -> "History":
        checkpoint = experiment.checkpoints.newest(parts=())
        state = checkpoint.state if checkpoint else TrainState()
        status = "finished"
        if not state.finished:
            status = "running" if is_running(experiment) else "stopped"
        return cls(experiment.name, status, experiment.settings(), state, experiment.path)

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

    def best(self) -> Line | None:
        """Return the metrics line with the best validation score. The loss settles ties."""
        step, name = self.position()[0], self.settings.train.best_by
        scored = [line for line in self.lines if f"valid/{name}" in line and line["step"] <= step]
        shortfall = best_metric(self.settings).shortfall

        def rank(line: Line) -> tuple[float, float]:
            return shortfall(line[f"valid/{name}"], 0), line.get("valid/loss", math.inf)

        return min(scored, key=rank, default=None)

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
        train, saved = self.settings.train, self.state
        if saved.step:
            return round(saved.tokens / saved.step)
        return train.batch_tokens or (train.batch_size or 0) * self.settings.model.context

    def _seconds(self) -> dict[int, float]:
        """Return the time spent on updates up to each logged step, from the logged throughput."""
        parent_step = (self.settings.train.branch_from or "").rpartition(":")[2]
        timed = int(parent_step) if parent_step.isdecimal() else 0
        seconds, total, pace = {}, 0.0, 0.0
        for line in self.lines:
            if speed := line.get("train/tokens_per_second"):
                pace = self._batch_tokens() / speed
                total, timed = total + (line["step"] - timed) * pace, line["step"]
            seconds[line["step"]] = total + (line["step"] - timed) * pace
        return seconds


def is_running(experiment: Experiment) -> bool:
    try:
        with storage.lock(experiment.path, wait=False):
            return False
    except InputError:
        return True
    except RunError:  # Nobody is training in a folder that cannot be written.
        return False


def histories(names: Sequence[str]) -> list[History]:
    """Return the histories of the named runs, or else of all runs that are not damaged."""
    if names:
        return [History.read(Experiment.existing(name)) for name in dict.fromkeys(names)]
    found = []
    for manifest in sorted(storage.experiments_root().glob("[!.]*/manifest.json")):
        try:
            found.append(History.read(Experiment(manifest.parent.name)))
        except (InputError, OSError) as error:
            log.warning(f"Left out {manifest.parent}: {error}")
    return found


def compare(runs: Sequence[History]) -> list[dict[str, Any]]:
    """Return a summary of each run, with the settings in which the runs differ."""
    settings = [run.settings.select() for run in runs]
    keys = [k for k in all_keys() if any(own.get(k) != settings[0].get(k) for own in settings)]
    return [
        _summary(run) | {"settings": {key: own.get(key) for key in keys}}
        for run, own in zip(runs, settings, strict=True)
    ]


def _summary(run: History) -> dict[str, Any]:
    (step, tokens, seconds), best = run.position(), run.best() or {}
    return {
        "name": run.name,
        "state": run.status,
        "step": step,
        "steps": run.settings.train.steps,
        "tokens": tokens,
        "seconds": seconds,
        "best_step": best.get("step"),
        "best_loss": best.get("valid/loss"),
        "best_by": (name := run.settings.train.best_by),
        "best_score": best.get(f"valid/{name}"),
        "best_bits_per_byte": best.get("valid/bits_per_byte"),
    }

"""Running a program as a user would, with its time and its peak memory."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    output: str

    @property
    def result(self) -> Any:
        return json.loads(self.output)


def _environment(added: Mapping[str, Any]) -> dict[str, str]:
    return os.environ | {key: str(value) for key, value in added.items()}


def python(
    *arguments: Any,
    cwd: Path = ROOT,
    env: Mapping[str, Any] | None = None,
    interpreter: str | Path = sys.executable,
) -> Finished:
    """Run Python. Keep the caller small: a child starts at its parent's peak memory."""
    command = [str(interpreter), *map(str, arguments)]
    variables = _environment(env or {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(command, cwd=cwd, env=variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            raise click.ClickException(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Finished(seconds, peak, output.read())


class Lmp:
    """The command, with experiments and a cache of its own. The first call finds both empty."""

    def __init__(self, work: Path, code: Path = ROOT) -> None:
        self.folder, self.code = Path(tempfile.mkdtemp(dir=work)), code
        self.env = {"LMP_EXP_DIR": self.folder, "LMP_CACHE_DIR": self.folder / "cache"}

    def __call__(self, *arguments: Any) -> Finished:
        return python("-m", "lmp", *arguments, cwd=self.code, env=self.env)

    def train(self, *arguments: Any) -> Finished:
        return self("train", *arguments, "--name", "run", "--json")

    def seconds_to_first_step(self, *arguments: Any) -> float:
        """Start a run, and end it at the last line that it prints before its first step."""
        command = [sys.executable, "-m", "lmp", "train", *map(str, arguments)]
        variables = _environment(self.env)
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=self.code, env=variables, stderr=subprocess.PIPE) as run:
            has_begun = any(line.startswith(b"Device:") for line in run.stderr or ())
            seconds = time.perf_counter() - began
            run.kill()
        if not has_begun:
            raise click.ClickException(f"{' '.join(command)} took no step.")
        return seconds

    def forget(self) -> None:
        """Delete the run, and keep the cache."""
        shutil.rmtree(self.folder / "run", ignore_errors=True)

    def score(self) -> dict[str, float]:
        """Score the run on the whole validation text."""
        return self("eval", "run", "--json").result

    def metric(self, tag: str) -> list[float]:
        lines = (self.folder / "run" / "metrics.jsonl").read_text().splitlines()
        return [values[tag] for values in map(json.loads, lines) if tag in values]

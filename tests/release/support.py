"""Have a release's own code store what plan.py asks for, and compare today's results with it."""

import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
from filelock import FileLock

from lmp.cli import lmp
from tests.release import documents, inputs, plan
from tests.support import folder, run, run_json

COMMANDS = lmp
RELEASES = ["9857f72", "ecb6274"]
ROUNDING = 1e-3
# Dropout may draw other masks after a change of version, and four steps follow the stop.
OTHER_MASKS = 0.1


@dataclass(frozen=True)
class Release:
    """A folder with a release's code, the data that it read, and all that it wrote.

    Tests only read it. `record` is what recorder.py has found.
    """

    commit: str
    folder: Path
    record: dict

    @classmethod
    def recorded(cls, commit, folder):
        """A record serves later test runs too, until the files that make it change."""
        if not (documents.CHECKOUT / ".git").exists():
            pytest.skip("This is not a git checkout, so the releases' code is not at hand.")
        if not documents.archive(commit):
            pytest.fail(f"git lacks {commit}. In a shallow clone, run git fetch --unshallow.")
        stamp = folder / "made-from.txt"
        with FileLock(folder.with_suffix(".lock")):
            if not stamp.exists() or stamp.read_text() != _makings(folder):
                shutil.rmtree(folder, ignore_errors=True)
                _record(commit, folder)
                stamp.write_text(_makings(folder))
        return cls(commit, folder, json.loads((folder / "record.json").read_bytes()))

    def part(self, key):
        if key not in self.record:
            pytest.skip("This release could not store such a thing.")
        return self.record[key]

    def copy_run(self, name, new_name=None):
        shutil.copytree(self.folder / "exp" / name, folder(new_name or name))

    def old_run(self, name):
        """Copy a finished run, its stopped twin and their parents, and return their record."""
        if name not in self.record["runs"]:
            pytest.skip("This release could not make such a run.")
        old = self.record["runs"][name] | {"name": name}
        for needed in (name, old["stopped"], *old["parents"]):
            self.copy_run(needed)
        return old

    def assert_same_answer(self, asked, varying=(), rounding=ROUNDING):
        """Today's result has the documented keys of the release's, with the same values.

        The keys in `varying` need only be there.
        """
        today = json.loads(run(*asked["command"], "--json", stdin=asked["stdin"]).stdout)
        promised = _documented(asked["result"], documents.words(self.commit), varying)
        found = list(_differences(promised, today, rounding, "result"))
        assert not found, "\n".join([f"lmp {' '.join(asked['command'])}", *found])

    def assert_ends_like(self, old, name):
        """The run `name` has seen the batches of the finished run, and scores as that did."""
        rounding = OTHER_MASKS if old["settings"]["model"]["dropout"] else ROUNDING
        released = losses(self.folder / "exp" / old["name"])
        assert len(released) >= plan.STEPS // 2
        assert losses(folder(name)) == pytest.approx(released, rel=rounding)
        command = ["eval", name, *old["final"]["command"][2:]]
        today = run_json(*command)["loss"]
        assert today == pytest.approx(old["final"]["result"]["loss"], rel=rounding)


def losses(run_folder):
    lines = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["train/loss"] for line in lines if "train/loss" in line}


def _makings(folder):
    sources = [Path(__file__).with_name(name).read_text() for name in ("recorder.py", "inputs.py")]
    makings = [str(folder), version("torch"), plan.as_json(), sources]
    return hashlib.sha256(json.dumps(makings).encode()).hexdigest()


def _record(commit, folder):
    code = folder / "code"
    documents.archive(commit).extractall(code)
    inputs.write_inputs(folder)
    (folder / "plan.json").write_text(json.dumps(plan.as_json()))
    environment = os.environ | {
        "PYTHONPATH": str(code),
        "LMP_EXP_DIR": str(folder / "exp"),
        "LMP_CACHE_DIR": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
    }
    # With -P, Python does not look for modules beside the recorder.
    command = [sys.executable, "-P", Path(__file__).with_name("recorder.py"), code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(f"The release {commit} failed:\n{done.stderr}", pytrace=False)


def _documented(result, words, varying):
    if isinstance(result, list):
        return [_documented(row, words, varying) for row in result]
    promised = {key: ... if key in varying else result[key] for key in result if key in words}
    assert promised, f"The docs show none of {list(result)}."
    return promised


def _differences(released, today, rounding, place):
    """Yield a line for each value that is gone or differs. An object may have gained keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key in today:
                yield from _differences(value, today[key], rounding, f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, (old, new) in enumerate(zip(released, today, strict=True)):
            yield from _differences(old, new, rounding, f"{place}[{index}]")
    elif released is not ... and not _is_close(released, today, rounding):
        yield f"{place} was {released!r}, and is {today!r}"


def _is_close(released, today, rounding):
    if isinstance(released, float) and isinstance(today, int | float):
        return math.isclose(released, today, rel_tol=rounding, abs_tol=1e-6)
    return released == today

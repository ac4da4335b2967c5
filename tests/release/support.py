"""Running a release's own code, and comparing today's results with its record."""

import json
import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest

from tests.release import plan

CHECKOUT = Path(__file__).parents[2]


class Release:
    """A folder with a release's code, the data that it read, and all that it wrote."""

    def __init__(self, commit, folder):
        self.commit, self.folder = commit, folder
        self.code, self.exp, self.cache = folder / "code", folder / "exp", folder / "cache"

    @cached_property
    def record(self):
        """This is what `recorder.py` has found."""
        return json.loads((self.folder / "record.json").read_bytes())

    def record_once(self):
        if (self.folder / "record.json").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        extract(self.commit, self.code)
        (self.folder / "plan.json").write_text(json.dumps(plan.prepare(self.folder)))
        # Only the kernels are shared. Shared tokens would hide a change in today's tokenizers.
        kernels = Path(os.environ["LMP_CACHE_DIR"], "kernels")
        kernels.mkdir(exist_ok=True)
        self.cache.mkdir()
        (self.cache / "kernels").symlink_to(kernels)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self.code), str(CHECKOUT)]),
            "LMP_EXP_DIR": str(self.exp),
            "LMP_CACHE_DIR": str(self.cache),
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "tests.release.recorder", self.code]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            pytest.fail(f"The release {self.commit} failed:\n{done.stderr}", pytrace=False)

    def copy_runs(self, names, exp):
        for name in names:
            shutil.copytree(self.exp / name, exp / name)


def extract(commit, folder):
    """Write the package as it was at `commit` into `folder`."""

    def git(*arguments):
        return subprocess.run(["git", "-C", CHECKOUT, *arguments], capture_output=True)

    if not (CHECKOUT / ".git").exists():
        pytest.skip("This is not a git checkout, so the releases' code is not at hand.")
    folder.mkdir(parents=True)
    archive = folder.with_suffix(".zip")
    done = git("archive", "--output", archive, commit, "lmp")
    if done.returncode:
        pytest.fail(
            f"git cannot give the release {commit}: {done.stderr.decode().strip()}\n"
            "If this is a shallow clone, run git fetch --unshallow.",
            pytrace=False,
        )
    shutil.unpack_archive(archive, folder)


def changes(released, today, place="result"):
    """Yield a line for each value that is gone or differs. An object may have gained keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key in today:
                yield from changes(value, today[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif _lists_objects(released) and _lists_objects(today) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from changes(*pair, f"{place}[{index}]")
    elif released is not ... and released != today:
        yield f"{place} was {released!r}, and is {today!r}"


def _lists_objects(value):
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def assert_kept(released, today, varying=(), place="result"):
    """Today's result says all that the release's did. The `varying` keys need only be there."""
    __tracebackhide__ = True
    if lines := list(changes(_blanked(released, varying), today, place)):
        pytest.fail("\n".join(lines))


def _blanked(value, keys):
    if isinstance(value, dict):
        return {key: ... if key in keys else _blanked(own, keys) for key, own in value.items()}
    return [_blanked(item, keys) for item in value] if isinstance(value, list) else value

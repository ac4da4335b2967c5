"""Find what belongs to a run from its folder, wherever that has moved and wherever lmp is started.

A project is a folder that holds `exp/`, and usually the data and `data/cache` beside it.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lmp import storage
from lmp.errors import InputError, RunError


def is_path(spec: str) -> bool:
    return "/" in spec or os.sep in spec or spec in (".", "..")


def locate(spec: str) -> tuple[Path, str]:
    """Return the folder of runs and the name that `spec` stands for.

    A path to anywhere else than the usual folder must lead to something that lmp has stored.
    """
    root = storage.experiments_root()
    if is_path(spec):
        place = Path(os.path.expanduser(spec))  # noqa: PTH111
        place = place.resolve() if place.name in ("", "..") else place.parent.resolve() / place.name
        if place.parent == root.resolve():
            return root, place.name
        marks = ("manifest.json", "sweep.json", "tokenizer/description.json")
        if any(os.path.exists(place / mark) for mark in marks):  # noqa: PTH110
            return place.parent, place.name
    return root, spec


def parent_of(source: str) -> tuple[Path, str]:
    """Return the folder that `--init-from` or `--branch-from` would open, and its checkpoint."""
    run, checkpoint = split_checkpoint(source)
    return Path(*locate(run)).resolve(), checkpoint


def run_in(source: str) -> Path | None:
    """Return the folder of the run that `source` names, or None for a published model."""
    run, _ = split_checkpoint(source)
    folder = Path(*locate(run))
    if not is_path(run):
        return None if source.startswith("hf:") else folder
    is_run = os.path.exists(folder / "manifest.json") and (folder / "config.toml").exists()  # noqa: PTH110
    return folder if is_run else None


def split_checkpoint(source: str) -> tuple[str, str]:
    """Split `RUN:CHECKPOINT`, or the path of a step's folder, into the run and the checkpoint."""
    if source.startswith("hf:"):
        return source, ""
    if not is_path(source):
        run, _, checkpoint = source.partition(":")
        return run, checkpoint
    found = re.fullmatch(r"(.+):([\w-]+)", source) or re.fullmatch(
        r"(.*[/\\])checkpoints[/\\](step-[0-9]+)[/\\]?", source
    )
    return (found[1], found[2]) if found else (source, "")


def relocated(specs: Sequence[str], typed: Sequence[str], run: Path) -> list[str]:
    """Return the run's stored DATA, with each path that is gone found again in its project.

    `typed` is the same DATA as the first command gave it. Whoever reads the text compares it with
    the run's fingerprint, so a namesake cannot pass for it.
    """
    project = run.resolve().parent.parent

    def find(spec: str, first: str | None) -> str:
        if not Path(spec).is_absolute() or _exists(spec):
            return spec
        parts = Path(spec).parts
        tails = [Path(*parts[start:]) for start in range(1, len(parts))]
        tails = [tail for tail in tails if not glob.has_magic(tail.parts[0])]
        places = [os.path.normpath(project / tail) for tail in filter(None, [first, *tails])]
        return next(filter(_exists, places), spec)

    firsts = typed if len(typed) == len(specs) else [None] * len(specs)
    return [find(spec, first) for spec, first in zip(specs, firsts, strict=True)]


def _exists(spec: str) -> bool:
    return os.path.lexists(spec) or any(glob.iglob(spec, recursive=True))  # noqa: PTH207


def register_with_cache() -> None:
    """Note in the cache that these runs use it, since other projects may share it and clean it."""
    runs = str(storage.experiments_root().resolve())
    note = storage.cache_root() / "projects" / f"{storage.digest(runs)[:32]}.json"
    if not note.exists():
        with suppress(RunError):
            storage.write_json(note, {"format": 1, "runs": runs})


def cache_users() -> set[Path]:
    """Return the folders of runs that are known to use the cache."""
    cache = storage.cache_root()
    roots = {storage.experiments_root(), cache.resolve().parent.parent / "exp"}
    for note in cache.glob("projects/*.json"):
        with suppress(InputError, KeyError):
            roots.add(Path(storage.read_versioned(note, 1)["runs"]))
    return {root.resolve() for root in roots}


@contextmanager
def cache_for(run: Path | None) -> Iterator[None]:
    """Use a cache that exists, or else the user's, so that using a model leaves no `data/` here."""
    here = storage.cache_root()
    beside = run and run.resolve().parent.parent / here
    if os.environ.get("LMP_CACHE_DIR"):
        chosen = here
    elif beside and beside.is_dir() and os.access(beside, os.W_OK):
        chosen = beside
    elif here.is_dir() or Path("exp").is_dir():
        chosen = here
    else:
        chosen = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lmp")
    with _variable("LMP_CACHE_DIR", chosen):
        yield


@contextmanager
def entered(run: Path) -> Iterator[None]:
    """Work as if in the run's project, where the names of its parent and its tokenizer hold."""
    with _variable("LMP_EXP_DIR", run.parent), cache_for(run):
        yield


@contextmanager
def _variable(name: str, folder: Path) -> Iterator[None]:
    """Set an environment variable for a while, since that reaches the workers too."""
    before = os.environ.get(name)
    os.environ[name] = str(folder)
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before

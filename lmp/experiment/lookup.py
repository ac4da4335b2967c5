"""Find the runs that names, paths, patterns and sweeps stand for."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from lmp import storage
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.folder import Experiment
from lmp.terminal import log

SWEEP_FORMAT = 1


def experiments(patterns: Sequence[str]) -> Iterator[tuple[Experiment, bool]]:
    """Yield each run that `patterns` stand for, or every run, and whether it was named itself."""
    for pattern in patterns or ["*"]:
        sweep, folders = _matches(pattern)
        if folders is None:
            yield Experiment.existing(pattern), True
            continue
        if patterns and not folders:
            place = "" if project.is_path(pattern) else f" in {storage.experiments_root()}"
            raise InputError(f'No run{place} matches "{pattern}".')
        for folder in folders:
            try:
                experiment = Experiment(str(folder))
                if experiment.has_run() and (sweep is None or experiment.is_part_of(sweep)):
                    yield experiment, False
            except (InputError, OSError) as error:
                log.warning(f"Left out {folder}: {error}")


def _matches(pattern: str) -> tuple[str | None, list[Path] | None]:
    """Return the sweep that `pattern` names, if any, and its folders. One run gives no list."""
    place = Path(pattern) if project.is_path(pattern) else storage.experiments_root() / pattern
    folders = _folders(place.parent)
    if place.absolute() in folders and place.name != "*":
        return None, None
    if set(place.name) & set("*?["):
        return None, [folder for folder in folders if fnmatchcase(folder.name, place.name)]
    if (place / "sweep.json").exists():
        sweep = Experiment(pattern)
        names = storage.read_sealed(sweep.sweep, SWEEP_FORMAT)["runs"]
        beside = {folder.name: folder for folder in _folders(sweep.path.parent)}
        return sweep.name, [beside[name] for name in names if name in beside]
    return None, None


def _folders(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.absolute().glob("[!.]*/manifest.json"))

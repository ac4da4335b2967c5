"""Implement `lmp clean`: free what finished runs no longer need, and the cache that no run uses.

`plan` decides everything and deletes nothing, so that the user is told first. `carry_out` deletes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lmp import ownership, storage, terminal
from lmp.data import cache
from lmp.errors import InputError
from lmp.experiment import lookup, project
from lmp.experiment.checkpoints import PARTS
from lmp.experiment.contents import CHECKPOINT, RUN
from lmp.experiment.folder import Experiment
from lmp.experiment.lookup import SWEEP_FORMAT
from lmp.settings import Overrides
from lmp.tasks.spec import open_dataset
from lmp.terminal import log


@dataclass(frozen=True)
class Need:
    """An unfinished run, or a sweep, starts from this checkpoint of another run."""

    by: str
    step: int | None
    """None stands for the last or the best one."""
    optimizer: bool


@dataclass(frozen=True)
class RunCleaning:
    experiment: Experiment
    stamp: int | None
    kept: list[int]
    dropped: list[int]
    """The checkpoints of these steps are deleted."""
    stripped: list[int]
    """Those of these steps lose their optimizer state."""
    needed_by: list[str]
    bytes: int


@dataclass
class Cleaning:
    runs: list[RunCleaning] = field(default_factory=list)
    cache: dict[Path, list[Path]] = field(default_factory=dict)
    """This maps each unused entry to its files."""
    cache_bytes: int = 0
    remains: list[Path] = field(default_factory=list)
    """These folders hold what is left of replaced runs."""
    remains_bytes: int = 0

    @property
    def bytes(self) -> int:
        return sum(run.bytes for run in self.runs) + self.cache_bytes + self.remains_bytes


def plan(patterns: Sequence[str]) -> Cleaning:
    """Plan to clean the runs that `patterns` stand for. Without any: all runs, and the cache."""
    chosen: dict[Path, RunCleaning] = {}
    needs: dict[Path, dict[Path, list[Need]]] = {}
    for experiment, is_named in lookup.experiments(patterns):
        folder = experiment.path.resolve()
        if folder.parent not in needs:
            needs[folder.parent] = _needs(experiment.path.parent)
        try:
            chosen[folder] = _plan_run(experiment, needs[folder.parent][folder])
        except _NotFinished as error:
            if is_named:
                raise
            log.info(str(error))
        except InputError as error:
            if is_named:
                raise
            log.warning(f'"{experiment.name}" is left as it is: {error}')
    cleaning = Cleaning([run for run in chosen.values() if run.bytes])
    if not patterns:
        cleaning.remains = _replaced_runs()
        left = (path for folder in cleaning.remains for path in RUN.own_files(folder))
        cleaning.remains_bytes = _bytes(*left)
        cleaning.cache = _unused_cache()
        cleaning.cache_bytes = sum(_bytes(*files) for files in cleaning.cache.values())
    return cleaning


def carry_out(cleaning: Cleaning) -> None:
    for run in cleaning.runs:
        with run.experiment.locked():  # This removes what a killed process left.
            if run.experiment.stamp() != run.stamp:
                raise InputError(f'"{run.experiment.name}" has just changed. Try again.')
            run.experiment.checkpoints.clean(run.dropped, run.stripped)
    for folder in cleaning.remains:
        with storage.writing(folder):
            RUN.remove(folder)
    if cleaning.cache and (busy := _busy(project.cache_users())):
        raise InputError(f'"{busy[0]}" has just started, so the cache is left as it is.')
    for folder, files in cleaning.cache.items():
        with storage.writing(folder):
            for path in files:
                path.unlink(missing_ok=True)
        with suppress(OSError):  # The user's files keep it.
            folder.rmdir()


class _NotFinished(InputError):
    pass


def _plan_run(experiment: Experiment, needs: list[Need]) -> RunCleaning:
    if storage.is_locked(experiment.path):
        raise _NotFinished(f'"{experiment.name}" is running, so it is left as it is.')
    experiment.manifest()  # A newer format may need its files in other ways.
    checkpoints, steps = experiment.checkpoints, experiment.checkpoints.steps()
    if not steps or not (state := checkpoints.at(steps[-1], ()).state).finished:
        raise _NotFinished(f'"{experiment.name}" is not finished, so it is left as it is.')
    results = {state.step, state.best_step or state.step}
    for step in results:  # If one is damaged, an older checkpoint may be all that is left.
        checkpoints.at(step, set(PARTS) - {"optimizer"})

    kept, whole = set(results), set[int]()
    for need in needs:
        needed = results if need.step is None else {need.step} & set(steps)
        kept |= needed
        whole |= needed if need.optimizer else set()
    dropped = sorted(set(steps) - kept)
    optimizers = {step: checkpoints.at(step, ()).file("optimizer") for step in kept - whole}
    stripped = sorted(step for step, file in optimizers.items() if file.exists())

    folders = [*map(checkpoints.folder, dropped), *checkpoints.set_aside()]
    files = {path for folder in folders for path in CHECKPOINT.own_files(folder)}
    files |= {*map(optimizers.__getitem__, stripped), *RUN.remains(experiment.path)}
    needed_by = sorted({need.by for need in needs if need.optimizer or need.step in kept - results})
    return RunCleaning(
        experiment, experiment.stamp(), sorted(kept), dropped, stripped, needed_by, _bytes(*files)
    )


def _needs(root: Path) -> dict[Path, list[Need]]:
    """Return what the unfinished runs in `root` need of each run's folder.

    A sweep always counts, since its command may be repeated, and may add runs.
    """
    needs = defaultdict(list)
    with project.entered(root / "any"):
        for name in _busy([root]):
            starting = Experiment(name)
            if not (starting.has_run() or starting.sweep.exists()):
                raise InputError(
                    f'"{name}" is being set up, and may need any run\'s checkpoint. '
                    "Clean once it is training, or has ended."
                )
        for experiment in _folders([root]):
            for start in _starts(experiment):
                source = start.get("train.branch_from") or start.get("train.init_from")
                if not source:
                    continue
                parent, choice = project.parent_of(source)
                number = choice.removeprefix("step-")
                optimizer = bool(
                    start.get("train.branch_from") or start.get("train.keep_optimizer")
                )
                need = Need(experiment.name, int(number) if number.isdecimal() else None, optimizer)
                needs[parent].append(need)
    return needs


def _starts(experiment: Experiment) -> list[Overrides]:
    """Return the settings of each run in this folder that may yet load its parent."""
    with suppress(InputError):  # What cannot be read cannot be resumed either.
        if experiment.sweep.exists():
            sweep = storage.read_sealed(experiment.sweep, SWEEP_FORMAT)
            varied = [{key: value} for key, values in sweep["varied"].items() for value in values]
            return [sweep["given"] | change for change in [{}, *varied]]
        if not _is_finished(experiment):
            return [experiment.manifest().settings]
    return []


def _unused_cache() -> dict[Path, list[Path]]:
    roots = project.cache_users()
    if busy := _busy(roots):
        log.info(f'"{busy[0]}" is running, so the cache is left as it is.')
        return {}
    runs = [experiment for experiment in _folders(roots) if experiment.has_run()]
    used, in_doubt_until = set[Path](), -math.inf
    if not all(map(_is_finished, runs)):
        # These small indexes are opened only once training needs them, so they cannot be traced.
        used.update(storage.cache_root().glob("documents/*"))
    for experiment in runs:
        # Where a run's data cannot be traced, any entry that it could have seen may be its own.
        if not _note_cache_use(experiment, used) and _may_need_cache(experiment):
            written = (path.stat().st_mtime for path in RUN.own_files(experiment.path))
            in_doubt_until = max(in_doubt_until, *written)
            log.info(
                f'The data of the run "{experiment.name}" could not be traced in the '
                "cache, so the entries that are older than its last step are kept."
            )
    used = {folder.resolve() for folder in used}
    unused = {}
    for folder, files in cache.entries().items():
        if ownership.is_temporary(folder):
            is_free = not storage.is_locked(folder.with_name(ownership.final_name(folder)))
        else:
            is_free = folder.resolve() not in used and files[-1].stat().st_mtime > in_doubt_until
        if is_free:
            unused[folder] = files
    return unused


def _note_cache_use(experiment: Experiment, used: set[Path]) -> bool:
    """Add the entries that the run reads to `used`, and say whether those are surely all."""
    try:
        stored = experiment.stored_settings()
        # A data set that was given from Python has no other copy than the one in the cache.
        sources = [*stored.get("data.train", []), *stored.get("data.valid", [])]
        used |= {Path(spec).parent for spec in sources}
        with cache.noting_use(used), terminal.quiet():
            settings = experiment.settings()
            used |= {Path(spec).parent for spec in settings.data.train + settings.data.valid}
            dataset = open_dataset(settings)
            is_same_text = dataset.fingerprints() == experiment.manifest().data
            prepared = dataset.tokenize(experiment.load_tokenizer())
            with suppress(InputError):  # Only some runs have asked for these.
                _ = prepared.lengths
    except InputError:
        return False
    return is_same_text


def _may_need_cache(experiment: Experiment) -> bool:
    """A finished run whose data is gone has no use for it. One with a plug-in cannot be asked."""
    with suppress(InputError):
        return not _is_finished(experiment) or bool(experiment.manifest().plugins)
    return True


def _replaced_runs() -> list[Path]:
    folders = storage.experiments_root().glob(f"{storage.PARTIAL}*-old-*")
    return [
        folder
        for folder in filter(ownership.is_temporary, folders)
        if not storage.is_locked(folder.with_name(ownership.final_name(folder)))
    ]


def _folders(roots: Iterable[Path]) -> list[Experiment]:
    found = []
    for path in sorted(path for root in roots for path in root.glob("[!.]*/")):
        with suppress(InputError):
            found.append(Experiment(str(path)))
    return found


def _busy(roots: Iterable[Path]) -> list[str]:
    """Return the names of the folders that another process is writing."""
    folders = (root / lock.name for root in roots for lock in root.glob(".locks/[!.]*"))
    return sorted(folder.name for folder in folders if storage.is_locked(folder))


def _is_finished(experiment: Experiment) -> bool:
    steps = experiment.checkpoints.steps()
    with suppress(InputError):
        return bool(steps) and experiment.checkpoints.at(steps[-1], ()).state.finished
    return False


def _bytes(*files: Path) -> int:
    return sum(path.stat().st_size for path in files)

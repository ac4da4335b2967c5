"""Implement `lmp verify`: check a run's files, and replay steps to compare them bit for bit.

Each check returns a sentence on what it found, or raises an `InputError` that says what is wrong.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmp import storage, terminal
from lmp.config import plugins
from lmp.config.catalog import draft
from lmp.data import cache
from lmp.data.dataset import text_differences
from lmp.distributed.group import run_in_group
from lmp.distributed.job import Job
from lmp.distributed.launch import launch
from lmp.distributed.layout import STRATEGIES, Method
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError, NewerFormat
from lmp.experiment import project
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.hardware import devices, host
from lmp.planning.autoconfig import choose_execution, forget_execution
from lmp.planning.init_from import open_parent
from lmp.running import report
from lmp.settings import Overrides, Settings, differences
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import open_dataset
from lmp.training import checkpoint
from lmp.training.trainer import Trainer

Check = dict[str, Any]

_UNEXPLAINED = """\
The recorded versions, hardware and settings are those of this replay.
So the run was altered, or something differs that it does not record:
  lmp's source code under the same version number, or the compiler of its kernels
  the conditions before a resume whose checkpoint is no longer kept"""
_CLEANED = """\
The run was cleaned by lmp clean, so it has no optimizer state to replay its last steps from.
Its files are intact. Give --all to replay it from its first step."""
# A replay runs at most this many processes, or threads, per core.
_MOST_PER_CORE = 8


def verify(name: str, data: Sequence[str], valid: Sequence[str], whole: bool) -> Iterator[Check]:
    """Yield the outcome of each check. A check that depends on a failed one is skipped."""
    experiment = Experiment.existing(name)
    if storage.is_locked(experiment.path):
        raise InputError(f'"{name}" is being trained. Verify it once it has stopped.')
    with project.entered(experiment.path):
        yield from _checks(experiment, data, valid, whole)


def _checks(
    experiment: Experiment, data: Sequence[str], valid: Sequence[str], whole: bool
) -> Iterator[Check]:
    yield (check := _outcome("settings", partial(_settings, experiment)))
    if not check["passed"]:
        return
    settings = experiment.settings()
    settings.data.train = list(data) or settings.data.train
    settings.data.valid = list(valid) or settings.data.valid
    stored = [
        _outcome("tokenizer", partial(_tokenizer, experiment)),
        _outcome("checkpoints", partial(_checkpoints, experiment)),
        _outcome("data", partial(_data, experiment, settings)),
    ]
    yield from stored
    if all(check["passed"] for check in stored):
        kept = [experiment.checkpoints.at(step, ()) for step in experiment.checkpoints.steps()]
        spans = list(zip([None, *kept], kept, strict=False))
        if any(checkpoint.is_cleaned for checkpoint in kept):
            spans = [(None, kept[-1])]
            if not whole:
                yield {"check": "replay", "passed": False, "detail": _CLEANED}
                return
        for start, end in spans if whole else spans[-1:]:
            yield _outcome("replay", partial(_check_replay, experiment, settings, start, end))


def _outcome(name: str, check: Callable[[], str]) -> Check:
    try:
        return {"check": name, "passed": True, "detail": check()}
    except NewerFormat:
        raise
    except InputError as error:
        return {"check": name, "passed": False, "detail": str(error)}


def _settings(experiment: Experiment) -> str:
    experiment.warn_of_other_code(experiment.settings())
    return "config.toml is as the run began."


def _tokenizer(experiment: Experiment) -> str:
    experiment.load_tokenizer()
    return "It is the one that the run began with."


def _checkpoints(experiment: Experiment) -> str:
    if not (steps := experiment.checkpoints.steps()):
        raise InputError("There is no checkpoint yet. Train the run further.")
    for step in steps:
        experiment.checkpoints.at(step)
    return f"The checksums match at step {', '.join(map(str, steps))}."


def _data(experiment: Experiment, settings: Settings) -> str:
    try:
        with cache.checking_everything():
            dataset = open_dataset(settings)
            found = dataset.fingerprints()
    except InputError as error:
        raise InputError(f"{error}\nIf the text has moved, give it as DATA and --valid.") from error
    if lines := text_differences(experiment.manifest().data, found):
        raise InputError("\n".join(["This is not the text that the run began with:", *lines]))
    # Preparing the data opens each of its cached files, and rebuilds any that is damaged. A bad
    # tokenizer has a check of its own.
    with cache.checking_everything(), suppress(InputError):
        _ = dataset.tokenize(experiment.load_tokenizer()).lengths
    return "The text is as the run began, and the cache matches its checksums."


def _check_replay(
    experiment: Experiment, settings: Settings, start: Checkpoint | None, end: Checkpoint
) -> str:
    result = _replay_as_recorded(experiment.name, settings, start, end)
    span = f"From step {result.first_step:,} to {end.state.step:,}"
    if not (unequal := result.differences):
        return f"{span}, the weights match bit for bit."
    worst = max(unequal, key=lambda name: (name.startswith("model/"), unequal[name]))
    lines = [f"{span}, {len(unequal):,} tensors differ: {worst} by {unequal[worst]:.2g}."]
    recorded = end.state.conditions
    before = start.state.conditions if start else experiment.manifest().environment
    if changed := differences(recorded, result.conditions, recorded):
        lines += [
            "These differ between the run and this replay, and change the rounding:",
            *changed,
        ]
    elif changed := differences(before, recorded, before):
        lines += ["The run was resumed with these changed, perhaps within these steps:", *changed]
    else:
        lines.append(_UNEXPLAINED)
        if result.conditions["train.device"] != "cpu":
            lines.append("  the order in which a GPU adds numbers")
    raise InputError("\n".join(lines))


@dataclass(frozen=True)
class Result:
    first_step: int
    differences: dict[str, float]
    """This maps each tensor that differs to its largest difference."""
    conditions: Overrides
    """The replay ran under these, which match the run's as far as this machine allows."""


def _replay_as_recorded(
    name: str, settings: Settings, start: Checkpoint | None, end: Checkpoint
) -> Result:
    """Replay the steps after `start`, or all of them, as the run took them. Write nothing."""
    recorded = end.state.conditions
    execution = {k: v for k, v in recorded.items() if k in settings.select(on_resume="rounding")}
    settings = draft(settings.select() | execution)
    train = settings.train
    if not devices.is_present(train.device):
        forget_execution(settings)
    processes, method = _arrangement(recorded, train.device)
    if processes != recorded.get("processes"):
        train.micro_batch_size = None  # type: ignore[assignment]
    work = partial(_replay, name, settings, start, end)
    if method is None:
        return work(Strategy())

    return launch(Job(processes), plugins.carried(partial(run_in_group, work, method)), __name__)


def _arrangement(recorded: Overrides, device: str) -> tuple[int, Method | None]:
    """Return the run's process count and strategy, or one process if this host cannot fit them.

    A process group of one stays a group, since a strategy may sum in another order even then.
    """
    strategy, *more = str(recorded.get("strategy", "single")).split()
    processes = _count(recorded, "processes")
    room = torch.cuda.device_count() if device == "cuda" else _MOST_PER_CORE * host.cores()
    if strategy not in STRATEGIES or device == "auto" or not 0 < processes <= room:
        return 1, None
    return processes, Method(strategy, next((int(w) for w in more if w.isdecimal()), None))


def _count(recorded: Overrides, key: str) -> int:
    return recorded[key] if isinstance(recorded.get(key), int) else 0


def _replay(
    name: str, settings: Settings, start: Checkpoint | None, end: Checkpoint, strategy: Strategy
) -> Result:
    dataset, tokenizer = open_dataset(settings), Experiment(name).load_tokenizer()
    data = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))
    parent = None if start else open_parent(settings.select())
    # The run's thread count holds even with fewer cores, since it decides the order of sums.
    threads = _count(end.state.conditions, "threads")
    with devices.threads(threads if threads <= _MOST_PER_CORE * host.cores() else 0):
        choose_execution(settings, DataStats.of(data, tokenizer.vocab_size), strategy.layout)
        trainer = Trainer(settings, tokenizer, data, strategy)
        checkpoint.load(trainer, start, parent)
        first, last = trainer.state.step, end.state.step
        with terminal.progress("Replaying", last, first) as show:
            for step in range(first + 1, last + 1):
                trainer.update()
                show(step, f"step {step:,}/{last:,}")
        conditions = report.conditions(settings, strategy.layout)
    unequal = {
        f"{part}/{name}": difference
        for part, tensors in checkpoint.tensors_by_part(trainer).items()
        if not (part == "optimizer" and end.is_cleaned)
        for name, difference in _differences(strategy, tensors, end, part)
    }
    return Result(first, unequal, conditions)


def _differences(
    strategy: Strategy, tensors: Mapping[str, Tensor], end: Checkpoint, part: str
) -> Iterator[tuple[str, float]]:
    gathered = strategy.gathered(tensors)
    for name in gathered.names():
        found = gathered.fetch(name)
        if strategy.is_main:
            found, stored = found.cpu(), end.tensor(part, name, tuple(found.shape)).float()
            if not torch.equal(found.view(torch.int32), stored.view(torch.int32)):
                yield name, float((found - stored).abs().max())

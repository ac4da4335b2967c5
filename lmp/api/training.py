"""`lmp.train`, and its twin behind `lmp train-ddp`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from lmp import kernels
from lmp.api.arguments import Data, Place, sources
from lmp.config import layers
from lmp.config.layers import Layer
from lmp.distributed.layout import Method, Rank, is_main_process
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.experiment.naming import default_name
from lmp.training.request import Request

if TYPE_CHECKING:
    from lmp.distributed.job import Job


def train(
    data: Data = (),
    *,
    name: str | None = None,
    valid: Data = (),
    recipe: str | None = None,
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    time: str | None = None,
    dry_run: bool = False,
    profile: Place | None = None,
) -> dict[str, Any]:
    """Start the run `name`, or resume it, and return what `lmp train --json` prints.

    `settings` holds dotted keys, as in `{"train.steps": 100}`, and wins over `config`, which wins
    over `recipe`. `time` is a length such as "10m". `profile` is a file for a trace of a few steps.
    A run that misses its `train.target` returns with "target_reached" false.
    Under torchrun, the processes that call it train together.
    """
    request = _request(data, name, valid, recipe, config, settings, time, dry_run, profile)
    _require_text(request, name)
    return _work(request, Method())


def train_in_parallel(job: "Job | None", method: Method, **arguments: Any) -> dict[str, Any] | None:
    """`train` in the processes of `job`, or else of torchrun. Only the first host has a result."""
    request = _request(**arguments)
    if job is None or job.host == 0:
        _require_text(request, arguments["name"])
    if job is None:
        return _work(request, method)

    from lmp.distributed.launch import launch

    if job.hosts == 1:
        method.layout(job.processes, job.processes)  # to refuse it before anything starts
    result = launch(job, partial(_work, request, method), "lmp.training.run")
    return None if job.host else result


def _request(
    data: Data,
    name: str | None,
    valid: Data,
    recipe: str | None,
    config: Place | None,
    settings: Mapping[str, Any] | None,
    time: str | None,
    dry_run: bool,
    profile: Place | None,
) -> Request:
    began = monotonic()
    flags: Layer = {
        "data.train": sources(data) or None,
        "data.valid": sources(valid) or None,
        layers.TIME: None if time is None else layers.parse_time(time),
    }
    given = layers.normalise(
        layers.merge(
            {} if recipe is None else layers.from_recipe(recipe),
            {} if config is None else layers.from_file(Path(config)),
            flags,
            layers.flatten(settings or {}),
        )
    )
    experiment = Experiment(default_name(given, recipe) if name is None else name)
    trace = None if profile is None else Path(profile)
    if trace and trace.is_dir():
        raise InputError(f"{trace} is a folder. Give --profile a file, such as trace.json.")
    return Request(experiment.name, given, began, dry_run, trace)


def _require_text(request: Request, name: str | None) -> None:
    given = request.given
    has_text = given.get("data.train") or "train.branch_from" in given
    if is_main_process() and not (has_text or Experiment(request.name).has_run()):
        missing = f'There is no run "{name}" to resume, and' if name else "There is"
        raise InputError(f"{missing} no text to train on. Give DATA: a file, a folder or a glob.")


def _work(request: Request, method: Method) -> dict[str, Any]:
    """This process's share of the run."""
    rank = Rank.from_environment()
    if request.given.get("train.kernels") is not False:
        kernels.start_build()  # on another core, while torch is imported

    from lmp.distributed.strategy import Strategy
    from lmp.training.run import run

    if rank is None:
        return run(request, Strategy())

    from lmp.distributed.group import joined

    with joined(rank, method) as strategy:
        return run(request, strategy)

"""Start or resume a run, in this process or in several."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from lmp import kernels
from lmp.api.arguments import Data, Place, sources
from lmp.config.catalog import TIME, as_when_stored, draft, is_complete
from lmp.config.overrides import flatten, from_file, from_recipe, merge, normalise
from lmp.distributed.layout import Method, is_main_process
from lmp.errors import InputError
from lmp.experiment.folder import Experiment, default_name
from lmp.terminal import parse_time
from lmp.training import Request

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
    _check_new_run(request, name)
    return _work(request, Method())


def train_in_parallel(job: "Job | None", method: Method, **arguments: Any) -> dict[str, Any] | None:
    """Run `train` in the processes of `job`, or of torchrun. Only node 0 returns a result."""
    request = _request(**arguments)
    if job is None or job.node_rank == 0:
        _check_new_run(request, arguments["name"])
    if job is None:
        return _work(request, method)

    from lmp.distributed.launch import launch

    if job.nnodes == 1:
        method.layout(job.nproc, job.nproc)  # rejects a bad layout before any process starts
    result = launch(job, partial(_work, request, method), "lmp.training.run")
    return None if job.node_rank else result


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
    flags = {"data.train": sources(data) or None, "data.valid": sources(valid) or None}
    budget = {TIME: None if time is None else parse_time(time)}
    shipped = {} if recipe is None else from_recipe(recipe)
    own = {} if config is None else from_file(Path(config))
    given = normalise(merge(shipped, own, flags, budget, flatten(settings or {})))
    experiment = Experiment(default_name(given, recipe) if name is None else name)
    given = as_when_stored(given) if is_complete(own) else given
    trace = None if profile is None else Path(profile)
    if trace and trace.is_dir():
        raise InputError(f"{trace} is a folder. Give --profile a file, such as trace.json.")
    return Request(experiment.name, given, began, dry_run, trace)


def _check_new_run(request: Request, name: str | None) -> None:
    """Reject a bad request for a new run before torch is imported or anything is written."""
    given = request.given
    if not is_main_process() or Experiment(request.name).has_run() or "train.branch_from" in given:
        return
    if not given.get("data.train"):
        missing = f'There is no run "{name}" to resume, and' if name else "There is"
        raise InputError(f"{missing} no text to train on. Give DATA: a file, a folder or a glob.")
    if "train.init_from" not in given:
        draft(given)


def _work(request: Request, method: Method) -> dict[str, Any]:
    """Run the training in this process, as one rank of the job."""
    if request.given.get("train.kernels") is not False:
        kernels.start_build()  # The kernels compile on another core while torch is imported.

    from lmp.distributed.group import run_in_group
    from lmp.training.run import run

    return run_in_group(partial(run, request), method)

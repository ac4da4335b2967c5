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
from lmp.distributed.layout import Method, Rank, is_main_process
from lmp.errors import InputError
from lmp.experiment.folder import Experiment, default_name
from lmp.terminal import parse_time
from lmp.training import Request
from lmp.training.assumptions import Assumptions
from lmp.training.recovery import retrying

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
    assume: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Start the run `name`, or resume it, and return what `lmp train --json` prints.

    `settings` holds dotted keys, as in `{"train.steps": 100}`, and wins over `config`, which wins
    over `recipe`. `time` is a length such as "10m". `profile` is a file for a trace of a few steps.
    A run that misses its `train.target` returns with "target_reached" false.
    A dry run can `assume` other GPUs or a larger corpus, as in `{"gpu": "h100", "corpus": "100G"}`.
    Under torchrun, the processes that call it train together.
    """
    request = _request(data, name, valid, recipe, config, settings, time, dry_run, profile, assume)
    _check_new_run(request, name)
    return _work_here(request, Method())


def train_in_parallel(job: "Job | None", method: Method, **arguments: Any) -> dict[str, Any] | None:
    """Run `train` in the processes of `job`, or of torchrun. Only node 0 returns a result."""
    if job and "gpu" in (arguments.get("assume") or {}):
        arguments["assume"] = {"gpus": job.nproc * job.nnodes} | arguments["assume"]
        job = None
    request = _request(**arguments)
    if job is None or job.node_rank == 0:
        _check_new_run(request, arguments["name"])
    if job is None:
        return _work_here(request, method)

    from lmp.distributed.launch import launch

    if job.nnodes == 1:
        method.layout(job.nproc, job.nproc)  # rejects a bad layout before any process starts
    return retrying(
        lambda own: launch(job, partial(_work, own, method), "lmp.training.run"), request
    )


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
    assume: Mapping[str, Any] | None = None,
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
    if assume and not dry_run:
        raise InputError("--assume plans for what is not here, so it cannot train. Add --dry-run.")
    if assume and experiment.has_run():
        raise InputError(
            f'--assume plans a new run, and "{experiment.name}" exists. Give a --name.'
        )
    assumed = Assumptions.parse(assume) if assume else None
    return Request(experiment.name, given, began, dry_run, trace, assumed)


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


def _work_here(request: Request, method: Method) -> dict[str, Any]:
    if Rank.from_environment():  # Under torchrun, one process cannot start the others again.
        return _work(request, method)
    return retrying(lambda own: _work(own, method), request)


def _work(request: Request, method: Method) -> dict[str, Any]:
    """Run the training in this process, as one rank of the job."""
    if request.given.get("train.kernels") is not False:
        kernels.start_build()  # The kernels compile on another core while torch is imported.

    from lmp.distributed.group import run_in_group
    from lmp.distributed.strategy import Strategy
    from lmp.training.run import run

    if request.assumed and request.assumed.gpu:
        pretending = Strategy()
        pretending.layout = request.assumed.layout(method)
        return run(request, pretending)
    return run_in_group(partial(run, request), method)

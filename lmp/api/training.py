"""Start or resume a run, in this process or in several, or a sweep of many runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from lmp import extras, kernels
from lmp.api.arguments import Data, Place, public, sources
from lmp.config import effects, grid, plugins
from lmp.config.catalog import TIME, draft
from lmp.config.overrides import flatten, from_file, from_recipe, merge, normalise
from lmp.distributed.layout import Method, Rank, is_main_process
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.folder import Experiment, default_name
from lmp.planning import Request
from lmp.planning.assumptions import Assumptions
from lmp.running.recovery import retrying
from lmp.terminal import parse_time
from lmp.training import TRACKERS, refuse_foreign_trace

if TYPE_CHECKING:
    from lmp.distributed.job import Job


@public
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
    replace: bool = False,
    tracker: str | None = None,
    on_log: Callable[[int, dict[str, float]], object] | None = None,
    on_score: Callable[[int, dict[str, float]], object] | None = None,
    on_save: Callable[[int, Path], object] | None = None,
) -> dict[str, Any]:
    """Start the run `name`, or resume it, and return what `lmp train --json` prints.

    `settings` holds dotted keys, as in `{"train.steps": 100}`, and wins over `config`, which wins
    over `recipe`. `time` is a length such as "10m". `profile` is a file for a trace of a few steps.
    A run that misses its `train.target` returns with "target_reached" false.
    A dry run can `assume` other GPUs or a larger corpus, as in `{"gpu": "h100", "corpus": "100G"}`.
    With `replace`, an earlier run of that name is deleted. `tracker` is "wandb" or "mlflow".
    Under torchrun, the processes that call it train together.

    `on_log(step, metrics)`, `on_score(step, scores)` and `on_save(step, folder)` follow the run.
    If one returns True, the run saves and stops, and can be resumed.
    """
    what = data, name, valid, recipe, config, settings, time
    request = _request(*what, dry_run, profile, assume, replace, tracker)
    _check_new_run(request, name)
    with _in_its_project(request):
        return _work_here(request, Method(), on_log=on_log, on_score=on_score, on_save=on_save)


def train_in_parallel(job: "Job | None", method: Method, **arguments: Any) -> dict[str, Any] | None:
    """Run `train` in the processes of `job`, or of torchrun. Only node 0 returns a result."""
    if job and "gpu" in (arguments.get("assume") or {}):
        arguments["assume"] = {"gpus": job.nproc * job.nnodes} | arguments["assume"]
        job = None
    request = _request(**arguments)
    if job is None or job.node_rank == 0:
        _check_new_run(request, arguments["name"])
    if job is None:
        with _in_its_project(request):
            return _work_here(request, method)

    from lmp.distributed.launch import launch

    if job.nnodes == 1:
        method.layout(job.nproc, job.nproc)  # rejects a bad layout before any process starts

    def launched(attempt: Request) -> Any:
        return launch(job, plugins.carried(partial(_work, attempt, method)), "lmp.running.run")

    with _in_its_project(request):
        return retrying(launched, request)


def sweep(
    vary: Sequence[str], seeds: int | None, jobs: int | None, replace: bool, **arguments: Any
) -> list[dict[str, Any]]:
    """Start or resume a sweep, and return what `lmp sweep --json` prints."""
    varied = grid.parse(vary)
    request = _request(profile=None, varied=varied, **arguments)
    if Rank.from_environment():
        raise InputError("A sweep starts its own processes. Run it without torchrun or srun.")

    from lmp.tools import sweep

    with _in_its_project(request):
        return sweep.run(request, varied, seeds, jobs, again=replace)


def _in_its_project(request: Request) -> AbstractContextManager[None]:
    experiment = Experiment(request.name)
    return project.entered(experiment.path) if experiment.is_elsewhere else nullcontext()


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
    replace: bool = False,
    tracker: str | None = None,
    varied: Collection[str] = (),
) -> Request:
    began = monotonic()
    flags = {"data.train": sources(data) or None, "data.valid": sources(valid) or None}
    budget = {TIME: None if time is None else parse_time(time)}
    shipped = {} if recipe is None else from_recipe(recipe)
    own = {} if config is None else from_file(Path(config))
    chosen = own, flags, budget, flatten(settings or {})
    given = normalise(merge(shipped, *chosen))
    experiment = Experiment(default_name(given, recipe) if name is None else name)
    if recipe and not replace and experiment.was_begun_with(recipe):
        given = normalise(merge(*chosen))  # The run has the recipe's values, as they were then.
    trace = None if profile is None else Path(profile)
    if trace and trace.is_dir():
        raise InputError(f"{trace} is a folder. Give --profile a file, such as trace.json.")
    if trace:
        refuse_foreign_trace(trace)
    if assume and not dry_run:
        raise InputError("--assume plans for what is not here, so it cannot train. Add --dry-run.")
    if assume and experiment.has_run():
        raise InputError(
            f'--assume plans a new run, and "{experiment.name}" exists. Give a --name.'
        )
    assumed = Assumptions.parse(assume) if assume else None
    if tracker not in (None, *TRACKERS):
        raise InputError(f'--tracker is {" or ".join(TRACKERS)}, not "{tracker}".')
    if tracker:
        extras.require(tracker, "This tracker")
    replaced = experiment.stamp() if replace else None
    demanded = effects.demanded(own, flatten(settings or {}), varied)
    return Request(
        experiment.reference,
        given,
        began,
        dry_run,
        trace,
        assumed,
        tracker,
        replaced,
        recipe=recipe,
        demanded=demanded,
    )


def _check_new_run(request: Request, name: str | None) -> None:
    """Reject a bad request for a new run before torch is imported or anything is written."""
    given = request.given
    resumes = Experiment(request.name).has_run() and not request.replaces
    if not is_main_process() or resumes or "train.branch_from" in given:
        return
    if not given.get("data.train"):
        missing = (
            f'There is no run "{name}" to resume, and'
            if name and not request.replaces
            else "There is"
        )
        raise InputError(f"{missing} no text to train on. Give DATA: a file, a folder or a glob.")
    if "train.init_from" not in given:
        draft(given)


def _work_here(request: Request, method: Method, **callbacks: Any) -> dict[str, Any]:
    if Rank.from_environment():  # Under torchrun, one process cannot start the others again.
        return _work(request, method, **callbacks)
    return retrying(lambda attempt: _work(attempt, method, **callbacks), request)


def _work(request: Request, method: Method, **callbacks: Any) -> dict[str, Any]:
    """Run the training in this process, as one rank of the job."""
    if request.given.get("train.kernels") is not False:
        # The kernels compile on another core while torch is imported.
        kernels.start_build(request.given.get("train.precision"))

    from lmp.distributed.group import run_in_group
    from lmp.distributed.strategy import Strategy
    from lmp.hardware import devices
    from lmp.running.run import run

    devices.follow_quota()
    if request.assumed and request.assumed.gpu:
        pretending = Strategy()
        pretending.layout = request.assumed.layout(method)
        return run(request, pretending)
    return run_in_group(partial(run, request, **callbacks), method)

"""Run a grid of settings and seeds as ordinary runs, which differ in nothing that was not asked.

`exp/<name>/sweep.json` holds the request and the automatic choices, so that a repeated command goes
on with the same ones.
"""

from contextlib import nullcontext
from dataclasses import replace

from pydantic import BaseModel

from lmp import storage, terminal
from lmp.config import effects, grid
from lmp.config.catalog import TIME, as_when_stored
from lmp.config.grid import Grid
from lmp.config.overrides import merge, rules_of
from lmp.distributed.layout import Layout
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError
from lmp.experiment.comparison import Summary, group_summary
from lmp.experiment.contents import refuse_in_the_way, refuse_prepared
from lmp.experiment.folder import Experiment, Manifest
from lmp.experiment.history import History
from lmp.experiment.lookup import SWEEP_FORMAT
from lmp.hardware import devices
from lmp.planning import Request, cost
from lmp.planning.plan import Plan, plan_new_run
from lmp.running import report
from lmp.running.run import manifest_of
from lmp.running.sweep_inputs import inputs_of, refuse_changes
from lmp.settings import DataSettings, Overrides, differences, without_none
from lmp.terminal import log
from lmp.tools import side_by_side


class Sweep(BaseModel, defer_build=True):
    format: int = SWEEP_FORMAT
    given: Overrides
    varied: Grid
    seeds: int
    threads: int  # of each run, since their number decides the order of sums
    held: Overrides = {}  # the automatic choices
    reading: Overrides = {}  # the defaults that the data was read and split by
    runs: list[str] = []

    @classmethod
    def read(cls, folder: Experiment) -> "Sweep":
        sweep = cls.model_validate(storage.read_sealed(folder.sweep, SWEEP_FORMAT))
        sweep.reading = _earlier_reading() | sweep.reading
        return sweep

    @property
    def combinations(self) -> list[Overrides]:
        return grid.combinations(self.varied, self.seeds)

    def seeds_by_name(self, name: str, combination: Overrides) -> dict[str, int]:
        first = self.given.get("train.seed", 0)
        seeds = range(first, first + self.seeds)
        return {Experiment(grid.run_name(name, combination, seed)).name: seed for seed in seeds}


def run(
    request: Request, varied: Grid, seeds: int | None, jobs: int | None, again: bool
) -> list[Summary]:
    """Start or resume a sweep, and return a row for each combination of its settings.

    With `again`, the runs of an earlier sweep of that name are deleted first.
    """
    folder = Experiment(request.name)
    refuse_prepared(folder.path)
    if folder.has_run():
        raise InputError(f'"{folder.name}" is the name of a run. Choose another --name.')
    with nullcontext() if request.dry_run else folder.locked(), terminal.each_notice_once():
        if folder.sweep.exists() and not again:
            sweep = _continued(folder, request.given, varied, seeds)
        else:
            sweep = _new(folder, request.given, varied, seeds, jobs)
        groups = [(own, sweep.seeds_by_name(folder.name, own)) for own in sweep.combinations]
        earlier = _runs_begun(folder)
        for name in sorted(name for _, names in groups for name in names):
            if again or name not in earlier:
                _refuse_taken(Experiment(name), is_replaced=name in earlier)
        for name in earlier if again else ():
            _refuse_removal(Experiment(name), sweep)
        with devices.threads(sweep.threads):  # --time must measure what one run gets.
            planned, run_bytes = _plan(sweep, request, folder)
        begun = [] if again else [Experiment(name) for name in earlier]
        manifests = [*(run.manifest() for run in begun if run.has_run()), *planned]
        refuse_changes(inputs_of(manifest, sweep.varied) for manifest in manifests)
        if request.dry_run:
            return [{"settings": combination, "runs": [*names]} for combination, names in groups]

        requests = [
            Request(
                name,
                manifest.request | {"train.seed": seed},
                request.began,
                tracker=request.tracker,
                sweep=folder.name,
                sweep_inputs=inputs_of(manifest),
            )
            for manifest, (_, names) in zip(planned, groups, strict=True)
            for name, seed in names.items()
        ]
        sweep.runs = list(dict.fromkeys([*sweep.runs, *(own.name for own in requests)]))
        for name in earlier if again else ():
            with (old := Experiment(name)).locked():
                if old.has_run() and old.is_part_of(folder.name):
                    old.remove()
        storage.write_sealed(folder.sweep, sweep.model_dump())
        wanted = [own for own in requests if not Experiment(own.name).has_diverged()]
        side_by_side.train(wanted, sweep.threads, jobs, run_bytes)
    return [
        {"settings": combination} | group_summary([History.read(Experiment(n)) for n in names])
        for combination, names in groups
    ]


def _runs_begun(folder: Experiment) -> list[str]:
    """Return the sweep's runs. Another command may have made a run under one of their names."""
    listed = map(Experiment, Sweep.read(folder).runs if folder.sweep.exists() else [])
    return [run.name for run in listed if run.has_run() and run.is_part_of(folder.name)]


def _refuse_taken(experiment: Experiment, is_replaced: bool) -> None:
    if experiment.has_run() and not is_replaced:
        raise InputError(
            f'The run "{experiment.name}" exists, and is not part of this sweep. '
            "Choose another --name."
        )
    refuse_in_the_way(experiment.path, holds_run=is_replaced)


def _refuse_removal(old: Experiment, sweep: Sweep) -> None:
    old.refuse_removal()
    for combination in sweep.combinations:
        given = sweep.given | combination
        if old.is_source_in(given) or given.get("tokenizer.source") == old.name:
            raise InputError(
                f'The sweep starts from "{old.name}", which --replace would delete. '
                "Choose another --name."
            )


def _new(
    folder: Experiment, given: Overrides, varied: Grid, seeds: int | None, jobs: int | None
) -> Sweep:
    if not (varied or seeds):
        raise InputError("Say what to compare, as in --vary optim.lr=0.01,0.02 or --seeds 3.")
    if not {"data.train", "train.branch_from"} & {*given, *varied}:
        raise InputError("There is no text to train on. Give DATA: a file, a folder or a glob.")
    if folder.has_tokenizer():
        given = {"tokenizer.source": folder.name} | given
    count = len(grid.combinations(varied, seeds or 1)) * (seeds or 1)
    threads = side_by_side.threads_for_each(count, jobs, given.get("train.device", "auto"))
    reading = {key: getattr(DataSettings(), key.partition(".")[2]) for key in _earlier_reading()}
    return Sweep(given=given, varied=varied, seeds=seeds or 1, threads=threads, reading=reading)


def _earlier_reading() -> Overrides:
    """Return how the data was read by a release that lacked some of today's data settings."""
    return {key: value for key, value in as_when_stored({}).items() if key.startswith("data.")}


def _continued(folder: Experiment, given: Overrides, varied: Grid, seeds: int | None) -> Sweep:
    """Return the stored sweep, with any new values and seeds, and what may change on resume."""
    sweep = Sweep.read(folder)
    before = sweep.held | sweep.reading | sweep.given | {"--vary": [*sweep.varied]}
    now = given | {"--vary": [*(varied or sweep.varied)]}
    fixed = {"--vary", *(key for key in given if rules_of(key).on_resume == "fixed")}
    if lines := differences(before, now, fixed):
        raise InputError(
            "\n".join([f'The sweep "{folder.name}" was started with other settings:', *lines])
            + "\nChoose another --name, or start it again with --replace."
        )
    sweep.given |= {key: value for key, value in given.items() if key not in fixed}
    sweep.varied, sweep.seeds = varied or sweep.varied, seeds or sweep.seeds
    return sweep


def _plan(sweep: Sweep, request: Request, folder: Experiment) -> tuple[list[Manifest], float]:
    """Return the manifest of each combination, and the most memory that one of them needs.

    Planning each one prepares its data, and refuses a bad one before any run starts.
    """

    def plan(*sources: Overrides) -> Plan:
        one_run = replace(request, given=merge(*sources), demanded={}, is_for_sweep=True)
        return plan_new_run(one_run, {}, folder, Strategy())

    if is_new := not sweep.held:
        sweep.held = _choices(plan(sweep.given, grid.shaping(sweep.combinations[0])))
    given = sweep.reading | {key: value for key, value in sweep.given.items() if key != TIME}
    held = {k: v for k, v in sweep.held.items() if not grid.follows(k, sweep.varied)}
    planned, found, run_bytes = [], list[Overrides](), 0.0
    runs = []
    for combination in sweep.combinations:
        with terminal.quiet():
            # What follows from the shape is chosen without the other varied settings, so that a
            # learning rate cannot change the weight decay.
            chosen = _choices(plan(held, given, grid.shaping(combination)))
            overrides = merge(chosen, given, combination)
            own = plan(overrides)
        planned.append(manifest_of(own, replace(request, given=overrides)))
        if not found:
            log.info(f"The first of {len(sweep.combinations) * sweep.seeds:,} runs:")
            report.announce(own, given, Layout())
        found.append(_choices(own))
        runs.append(effects.Run(own.settings, own.stats.vocab_size))
        needed = cost.estimate(own.settings, own.stats, Layout(), 0, 0)["peak_memory_bytes"]
        run_bytes = max(run_bytes, needed)
    if is_new:
        effects.refuse_idle(request.demanded, runs)
        for key, values in sweep.varied.items():
            for value in values:
                effects.refuse_idle({key: value}, runs)
    _announce_followers(found, sweep.varied)
    return planned, run_bytes


def _choices(plan: Plan) -> Overrides:
    """Return the automatic settings, without those that each run fits to its own machine."""
    chosen = without_none(plan.settings.select(automatic=True))
    return {key: value for key, value in chosen.items() if rules_of(key).on_resume != "rounding"}


def _announce_followers(choices: list[Overrides], varied: Grid) -> None:
    lines = []
    for key in dict.fromkeys(key for own in choices for key in own if key not in varied):
        if len(values := dict.fromkeys(str(own.get(key, "not set")) for own in choices)) > 1:
            lines.append(f"  {key}: {', '.join(values)}")
    if lines:
        log.info("\n".join(["These follow from what is varied. Give one to hold it:", *lines]))

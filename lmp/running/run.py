"""Run one `train` command: plan, load the state, write the experiment folder, and train."""

import sys
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lmp import storage
from lmp.config import plugins
from lmp.config.overrides import as_toml, rules_of
from lmp.data.readers.source import READER_VERSION
from lmp.data.tokenizers import save_tokenizer
from lmp.distributed.strategy import Strategy
from lmp.errors import Diverged, InputError
from lmp.experiment import lineage, project
from lmp.experiment.checkpoints import Checkpoint, TrainState
from lmp.experiment.contents import RUN, refuse_in_the_way
from lmp.experiment.folder import Experiment, Manifest
from lmp.hardware import devices
from lmp.hardware.contention import CoreSharing
from lmp.planning import Request, cost
from lmp.planning.plan import (
    Plan,
    continued_settings,
    plan_new_run,
    plan_resumed_run,
    refuse_changed_text,
)
from lmp.planning.speed import Speed
from lmp.running import report
from lmp.running.recovery import proposing_retries
from lmp.running.sweep_inputs import inputs_of, refuse_changes
from lmp.settings import Overrides, Settings, differences
from lmp.tasks.spec import model_spec, open_dataset, outline
from lmp.terminal import log
from lmp.training import checkpoint, loop
from lmp.training.callbacks import Callbacks
from lmp.training.deadline import Allowance, Deadline
from lmp.training.listeners import Listener
from lmp.training.mlperf import MlperfLog
from lmp.training.monitor import FEWEST_TRACED_STEPS, tracing
from lmp.training.trackers import Feed
from lmp.training.trainer import Trainer

_DRY_RUN_SECONDS = 0.3


def run(own: Request, strategy: Strategy, **callbacks: Any) -> dict[str, Any]:
    # Every process uses rank 0's request. Another host may only give its own paths to the text.
    places = _places(own.given) if strategy.rank else {}
    request = replace(strategy.broadcast(own), began=own.began)
    experiment = Experiment(request.name)
    writes = strategy.is_main and not request.dry_run
    if writes:
        project.register_with_cache()
    with experiment.locked() if writes else nullcontext(), proposing_retries(strategy):
        settings, newest = strategy.run_on_main(lambda: _so_far(request, experiment))
        if settings and newest and newest.state.finished:
            return strategy.run_on_main(lambda: _finished(request, experiment, settings, newest))
        if settings:
            if not strategy.layout.gpu:  # Another device is chosen only if none was asked for.
                devices.choose_device(request.given.get("train.device", "auto"))
            plan = plan_resumed_run(settings, newest, places, experiment, strategy)
        elif request.replaces and strategy.run_on_main(experiment.has_run):
            plan = _plan_replacement(request, places, experiment, strategy)
        else:
            plan = plan_new_run(request, places, experiment, strategy)

        if not settings and (leak := outline(plan.settings, plan.stats.vocab_size).warning):
            raise InputError(leak)
        if request.sweep_inputs:
            refuse_changes([request.sweep_inputs, inputs_of(manifest_of(plan, request))])
        if request.dry_run:
            return _dry_run(plan, request, experiment, strategy)
        following = Callbacks(experiment.checkpoints, **callbacks)
        state = _train(plan, request, experiment, strategy, following)
        vocab_size = plan.tokenizer.vocab_size
        result = report.summary(experiment, plan.settings, vocab_size, state, plan.step_tokens)
        is_timed = state.seconds_left is not None
        scoring = cost.final_scoring_tokens(plan.settings, plan.stats, strategy.layout, is_timed)
        may_compute = state.finished and (request.sweep_inputs is not None or scoring > 0)
        best = partial(report.best_scores, experiment, plan.settings, may_compute)
        return result | strategy.run_on_main(best)


def _dry_run(
    plan: Plan, request: Request, experiment: Experiment, strategy: Strategy
) -> dict[str, Any]:
    settings, stats, layout = plan.settings, plan.stats, strategy.layout
    report.announce(plan, request.given, layout)
    if plan.budget:
        step_seconds = plan.budget.step_seconds
    else:
        build = partial(Trainer, tokenizer=plan.tokenizer, data=plan.data, strategy=strategy)
        speed = Speed(settings, strategy, brief=True)
        step_seconds = speed.step_seconds(settings, stats, build, _DRY_RUN_SECONDS, exact=False)
        speed.release()
    state = plan.checkpoint.state if plan.checkpoint else TrainState()
    result = report.summary(experiment, settings, stats.vocab_size, state, plan.step_tokens)
    result |= cost.estimate(settings, stats, layout, step_seconds, state.step)
    result["seconds"] = state.seconds or result["seconds_left"]  # A stopped run gives those spent.
    return report.for_any_machine(result, request.assumed) if request.assumed else result


def _places(given: Overrides) -> Overrides:
    return {key: value for key, value in given.items() if rules_of(key).on_resume == "moved"}


def _so_far(request: Request, experiment: Experiment) -> tuple[Settings | None, Checkpoint | None]:
    if not experiment.has_run() or _replaces(request, experiment):
        refuse_in_the_way(experiment.path, experiment.has_run())
        return None, None
    return continued_settings(request.given, experiment), experiment.checkpoints.newest()


def _replaces(request: Request, experiment: Experiment) -> bool:
    return request.replaces is not None and request.replaces == experiment.stamp()


def _plan_replacement(
    request: Request, places: Overrides, experiment: Experiment, strategy: Strategy
) -> Plan:
    """Plan as if the old run were gone. A tokenizer that its folder held before it is kept."""
    if experiment.is_source_in(request.given):
        raise InputError("A run cannot replace the one that it starts from. Choose another --name.")
    strategy.run_on_main(experiment.refuse_removal)
    if experiment.has_named_tokenizer():
        return plan_new_run(request, places, experiment, strategy)
    return plan_new_run(request, places, Experiment.unused(), strategy)


def _finished(
    request: Request, experiment: Experiment, settings: Settings, newest: Checkpoint
) -> dict[str, Any]:
    _trace_file(request, steps_left=0, resumes=True)
    if _places(request.given):
        with experiment.explaining_corrected_reading():
            refuse_changed_text(open_dataset(settings), settings, experiment)
        if dict(settings.data) != dict(experiment.settings().data) and not request.dry_run:
            experiment.describe(settings, experiment.manifest())
    experiment.warn_of_other_code(settings)
    if not request.dry_run:
        with closing(Feed(experiment, settings, newest.state)) as feed:
            feed.start(request.tracker)  # The tracker may have missed some of the run.
    log.info(f'The run "{experiment.name}" is already finished.')
    vocab_size, state = experiment.load_tokenizer().vocab_size, newest.state
    result = report.summary(experiment, settings, vocab_size, state, state.tokens / state.step)
    result |= report.best_scores(experiment, settings, may_compute=request.sweep_inputs is not None)
    return result | cost.NOTHING if request.dry_run else result


def _train(
    plan: Plan, request: Request, experiment: Experiment, strategy: Strategy, callbacks: Callbacks
) -> TrainState:
    trainer = Trainer(plan.settings, plan.tokenizer, plan.data, strategy)
    with CoreSharing():
        checkpoint.load(trainer, plan.checkpoint, plan.parent)
    allowance = strategy.run_on_main(lambda: _allowance(plan, request, experiment))
    deadline = Deadline(trainer, experiment, allowance) if allowance else None
    steps_left = plan.settings.train.steps - trainer.state.step
    trace = strategy.run_on_main(lambda: _trace_file(request, steps_left, bool(plan.checkpoint)))
    trace = trace if strategy.is_main else None
    strategy.run_on_main(lambda: _write_folder(plan, request, experiment, allowance))
    feed = Feed(experiment, plan.settings, trainer.state)
    with experiment.logging(strategy.rank), tracing(trace) as tracer, closing(feed):
        report.announce(plan, request.given, strategy.layout)
        conditions = report.conditions(plan.settings, strategy.layout)
        if plan.checkpoint:
            log.info(f"Resuming at step {trainer.state.step:,}.")
            if lines := differences(trainer.state.conditions, conditions):
                notice = "These have changed. The batches stay the same, but not every last bit:"
                log.warning("\n".join([notice, *lines]))
        trainer.state.conditions = conditions
        listeners: list[Listener] = []
        if strategy.is_main:
            experiment.checkpoints.set_aside_after(trainer.state.step)
            feed.start(request.tracker)
            listeners += [tracer, feed, callbacks]
            if plan.settings.train.mlperf_log:
                epoch_steps = plan.data.train_tokens / plan.step_tokens
                listeners.append(MlperfLog(trainer, epoch_steps, experiment.path, request.began))
        try:
            loop.train(trainer, experiment, listeners, deadline)
        except Diverged as error:
            if strategy.is_main and RUN.may_write(experiment.divergence):
                storage.write_text(experiment.divergence, f"{error}\n")
            raise
    if callbacks.error:
        raise callbacks.error
    return trainer.state


def _allowance(plan: Plan, request: Request, experiment: Experiment) -> Allowance | None:
    """Return the time that a run with --time has for its steps. A resumed one has what was left."""
    if plan.budget:
        return plan.budget.allowance(plan.settings, plan.stats)
    is_resumed = experiment.has_run() and not _replaces(request, experiment)
    if not (is_resumed and (stored := experiment.manifest().allowance)):
        return None
    left = plan.checkpoint.state.seconds_left if plan.checkpoint else None
    return Allowance(**stored) if left is None else replace(Allowance(**stored), seconds=left)


def _trace_file(request: Request, steps_left: int, resumes: bool) -> Path | None:
    """Return where to write a trace. A repeated command may have written its trace already."""
    if request.trace is None or steps_left >= FEWEST_TRACED_STEPS:
        return request.trace
    if resumes and request.trace.exists():
        return None
    raise InputError(
        f"--profile needs {FEWEST_TRACED_STEPS} steps, and this run has {steps_left} left. "
        "Leave it out, or trace a longer run."
    )


def _write_folder(
    plan: Plan, request: Request, experiment: Experiment, allowance: Allowance | None
) -> None:
    settings = plan.settings
    as_toml(settings.tables())  # refuse a path that TOML cannot hold before anything is written
    if _replaces(request, experiment):
        experiment.remove(keep_tokenizer=settings.tokenizer.source == experiment.name)
    if experiment.has_run():
        if experiment.has_diverged():
            experiment.divergence.unlink()
        experiment.warn_of_other_code(settings)
        experiment.describe(settings, experiment.manifest())
        return
    refuse_in_the_way(experiment.path, holds_run=False)  # Planning can take hours.
    manifest, has_tokenizer = manifest_of(plan, request), experiment.has_tokenizer()
    manifest.allowance = asdict(allowance) if allowance else None
    with RUN.incomplete(experiment.path, spared=["tokenizer"] if has_tokenizer else []):
        if not has_tokenizer:
            save_tokenizer(plan.tokenizer, experiment.tokenizer)
        experiment.describe(settings, manifest)


def manifest_of(plan: Plan, request: Request) -> Manifest:
    settings, parent = plan.settings, plan.parent and plan.parent.checkpoint
    return Manifest(
        command=sys.argv,
        request=request.given,
        settings=settings.defining(),
        data=plan.dataset.fingerprints(),
        reader_version=READER_VERSION,
        tokenizer=plan.tokenizer.fingerprint,
        environment=devices.environment(torch.device(settings.train.device)),
        code_edit=model_spec(settings).network.code_edit(),
        plugins=plugins.records(settings),
        parameters=outline(settings, plan.tokenizer.vocab_size).parameter_count(),
        sweep=request.sweep,
        recipe=request.recipe,
        parent=parent.checksums["model"] if parent else None,
        seen_by=lineage.trained_on_validation_text(settings, plan.dataset),
    )

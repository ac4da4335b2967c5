"""One `train` command from end to end: plan, write the folder, load the state, loop."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from lmp.config import changes, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.data.tokenizers import save_tokenizer
from lmp.distributed.strategy import Strategy
from lmp.errors import RunError
from lmp.experiment.checkpoints import Checkpoint, TrainState
from lmp.experiment.folder import Experiment, Manifest
from lmp.hardware import devices
from lmp.interop.stored import run_tokenizer
from lmp.terminal import log
from lmp.training import loop, origins, report, resumption, state
from lmp.training.beginning import plan_beginning
from lmp.training.mlperf import Events
from lmp.training.plan import Plan
from lmp.training.profiling import tracing
from lmp.training.request import Request
from lmp.training.trainer import Trainer


def run(own: Request, strategy: Strategy) -> dict[str, Any]:
    # The leader's request rules. Another host can only say where it keeps the same text.
    places = {key: own.given[key] for key in changes.LOCATIONS & own.given.keys() if strategy.rank}
    request = replace(strategy.broadcast(own), began=own.began)
    experiment, given = Experiment(request.name), request.given
    writes = strategy.is_main and not request.dry_run
    with experiment.locked() if writes else nullcontext(), _memory_errors():
        settings, checkpoint = strategy.run_on_main(lambda: _so_far(given, experiment))
        if settings and checkpoint and checkpoint.progress.finished:
            return strategy.run_on_main(lambda: _finished(given, experiment, settings, checkpoint))
        if settings:
            plan = resumption.plan_resumption(settings, places, experiment, checkpoint, strategy)
        else:
            plan = plan_beginning(given, places, experiment, strategy, request.began)

        if request.dry_run:
            report.announce(plan, given, strategy.layout)
            progress = plan.checkpoint.progress if plan.checkpoint else TrainState()
        else:
            progress = _train(plan, request, experiment, strategy)
        vocab_size, step_tokens = plan.tokenizer.vocab_size, report.step_tokens(plan)
        return report.summary(experiment, plan.settings, vocab_size, progress, step_tokens)


def _so_far(given: Layer, experiment: Experiment) -> tuple[Settings | None, Checkpoint | None]:
    if not experiment.has_run():
        return None, None
    return resumption.continued_settings(given, experiment), experiment.checkpoints.newest()


def _finished(
    given: Layer, experiment: Experiment, settings: Settings, checkpoint: Checkpoint
) -> dict[str, Any]:
    if given.keys() & changes.LOCATIONS:
        resumption.same_dataset(settings, experiment)
    log.info(f'The run "{experiment.name}" is already finished.')
    vocab_size, progress = run_tokenizer(experiment).vocab_size, checkpoint.progress
    return report.summary(
        experiment, settings, vocab_size, progress, progress.tokens / progress.step
    )


def _train(plan: Plan, request: Request, experiment: Experiment, strategy: Strategy) -> TrainState:
    trainer = Trainer(plan.settings, plan.tokenizer, plan.data, strategy)
    load_state(trainer, plan)
    strategy.run_on_main(lambda: _write_folder(plan, request, experiment))
    trace = request.trace if strategy.is_main else None
    with experiment.logging(strategy.rank), tracing(trace) as after_step:
        report.announce(plan, request.given, strategy.layout)
        conditions = report.conditions(plan.settings, strategy.layout)
        if plan.checkpoint:
            log.info(f"Resuming at step {trainer.progress.step:,}.")
            if lines := changes.differences(trainer.progress.conditions, conditions):
                notice = "These have changed. The batches stay the same, but not every last bit:"
                log.warning("\n".join([notice, *lines]))
        trainer.progress.conditions = conditions
        if strategy.is_main:
            experiment.checkpoints.set_aside_after(trainer.progress.step)
        events = Events(plan, experiment, request.began, trainer.progress, strategy.is_main)
        loop.train(trainer, experiment, events, after_step)
    return trainer.progress


def load_state(trainer: Trainer, plan: Plan) -> None:
    def parent() -> Checkpoint:
        """Opened anew, so that the optimizer's state is checked too."""
        return trainer.strategy.run_on_main(
            lambda: Checkpoint.open(chosen(chosen(plan.origin).checkpoint).path)
        )

    if plan.checkpoint:
        state.restore(trainer, plan.checkpoint)
    elif plan.settings.train.branch_from:
        # The parent's scores, average and records are its own.
        kept = {"step", "tokens", "earlier_updates", "loss_scale", "steps_at_scale"}
        source = parent()
        progress = TrainState(**source.progress.model_dump(include=kept))
        state.restore(trainer, replace(source, progress=progress))
    else:
        state.initialise(trainer, origins.first_weights(plan.origin, trainer.task))
        if plan.settings.train.keep_optimizer:
            inherited = origins.inherited_weights(plan.origin, trainer.task)
            state.take_over_optimizer(trainer, parent(), inherited)


def _write_folder(plan: Plan, request: Request, experiment: Experiment) -> None:
    settings = plan.settings
    if experiment.has_run():
        experiment.describe(settings, experiment.manifest())
        return
    layers.as_toml(settings)  # refuse a path that it cannot hold before anything is written
    if not experiment.tokenizer.exists():
        save_tokenizer(plan.tokenizer, experiment.tokenizer)
    manifest = Manifest(
        command=sys.argv,
        request=request.given,
        settings=changes.fixed(layers.as_layer(settings)),
        data=plan.dataset.fingerprints(),
        tokenizer=plan.tokenizer.fingerprint,
        environment=devices.environment(torch.device(settings.train.device)),
    )
    experiment.describe(settings, manifest)


@contextmanager
def _memory_errors() -> Iterator[None]:
    """The estimate can be wrong, and other programs take memory too."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = "out of memory" in str(error) or "allocate memory" in str(error)
        if not (exhausted or isinstance(error, MemoryError)):
            raise
        raise RunError(
            "The memory ran out. Run the same command with a lower train.micro_batch_size, "
            "or with --set train.recompute=true."
        ) from error

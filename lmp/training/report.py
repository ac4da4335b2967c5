"""Telling the user what was chosen, and what came of it."""

from typing import Any

import torch

from lmp.config import changes, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.experiment.checkpoints import Progress
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.models import kernels
from lmp.parallel.layout import Layout
from lmp.terminal import human, log
from lmp.training import schedules, sizing
from lmp.training.plan import Plan

_TOO_MANY_EPOCHS = 100


def announce(plan: Plan, given: Layer, layout: Layout) -> None:
    settings, vocab_size = plan.settings, plan.tokenizer.vocab_size
    model, train, schedule = settings.model, settings.train, settings.schedule
    tokens, corpus = _budget(settings), plan.streams.train_tokens
    held_out = "" if settings.data.valid else " (held out)"
    method = "compiled" if train.compile else "with kernels" if train.kernels else "eager"
    processes = f"{layout.processes} process{'es' * (layout.processes > 1)}"
    spread = "" if layout == Layout() else f"; {layout} on {processes}"
    log.info(
        f"Tokens: {human(corpus)} to train on, {human(plan.streams.valid_tokens)} to validate"
        f"{held_out}; {settings.tokenizer.kind}, {vocab_size:,} pieces\n"
        f"Model: {human(sizing.parameter_count(model, vocab_size))} parameters; layers "
        f"{model.layers}, width {model.width}, heads {model.heads}, context {model.context}, "
        f"dropout {model.dropout}\n"
        f"Budget: {train.steps:,} steps of {train.batch_size} rows, {human(tokens)} tokens, "
        f"{tokens / corpus:,.2f} epochs; {settings.optim.kind} at {settings.optim.lr}, "
        f"{schedule.kind} schedule\n"
        f"Device: {train.device}, {train.precision}, {method}{spread}"
    )
    missed_kernels = train.device == "cpu" and given.get("train.kernels") is not False
    if given.get("train.compile") is True and not train.compile:
        log.warning("No compiler was found, so this run is eager.")
    elif missed_kernels and method == "eager" and (reason := kernels.failure()):
        log.warning(f"No working C++ compiler, so this run is eager and slower: {reason}")
    if tokens > _TOO_MANY_EPOCHS * corpus:
        log.warning("This text has little to teach after a few dozen epochs. More text would help.")
    if schedule.min_lr and schedule.kind in schedules.WITHOUT_MIN_LR:
        log.warning(f"schedule.min_lr has no effect on the {schedule.kind} schedule.")


def conditions(settings: Settings, layout: Layout) -> Layer:
    """All that can change the rounding, and so the last bits of the result."""
    layer = layers.as_layer(settings)
    environment = devices.environment(torch.device(settings.train.device))
    execution = {key: layer[key] for key in sorted(changes.EXECUTION)}
    return {**environment, "processes": layout.processes, **execution, "strategy": str(layout)}


def summary(
    experiment: Experiment, settings: Settings, vocab_size: int, progress: Progress
) -> dict[str, Any]:
    return {
        "name": experiment.name,
        "path": str(experiment.path),
        "parameters": sizing.parameter_count(settings.model, vocab_size),
        "vocab_size": vocab_size,
        "steps": settings.train.steps,
        "token_budget": _budget(settings),
        **progress.model_dump(include={"step", "tokens", "seconds", "finished", "scores"}),
        **progress.model_dump(include={"best_step", "best_loss"}),
        "settings": settings.model_dump(exclude_none=True),
    }


def _budget(settings: Settings) -> int:
    train = settings.train
    return chosen(train.steps) * chosen(train.batch_size) * chosen(settings.model.context)

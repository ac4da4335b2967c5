"""Telling the user what was chosen, and what came of it."""

from typing import Any

import torch

from lmp import kernels, models
from lmp.config import changes, kinds, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.distributed.layout import Layout
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.terminal import human, log
from lmp.training import schedules
from lmp.training.plan import Plan, facts_of
from lmp.training.resolution import load_of

_TOO_MANY_EPOCHS = 100
_SHOWN = ("layers", "width", "heads", "context", "dropout")


def announce(plan: Plan, given: Layer, layout: Layout) -> None:
    settings, vocab_size = plan.settings, plan.tokenizer.vocab_size
    model, train, schedule = settings.model, settings.train, settings.schedule
    tokens, corpus = chosen(train.steps) * step_tokens(plan), plan.data.train_tokens
    for remark in plan.data.remarks:
        log.warning(remark)
    parameters = models.outline(settings, vocab_size).weight_count()
    sizes = model.model_dump(include={*_SHOWN}, exclude_none=True)
    shape = ", ".join(f"{key} {sizes[key]}" for key in _SHOWN if key in sizes)
    batch = f"{train.batch_size} rows" if train.batch_size else f"{train.batch_tokens:,} tokens"
    held_out = "" if settings.data.valid else " (held out)"
    method = "compiled" if train.compile else "with kernels" if train.kernels else "eager"
    processes = f"{layout.processes} process{'es' * (layout.processes > 1)}"
    spread = "" if layout == Layout() else f"; {layout} on {processes}"
    log.info(
        f"Tokens: {human(corpus)} to train on, {human(plan.data.valid_tokens)} to validate"
        f"{held_out}; {settings.tokenizer.kind}, {vocab_size:,} pieces\n"
        f"Model: {human(parameters)} parameters; {settings.task.kind} {model.kind}; {shape}\n"
        f"Budget: {train.steps:,} steps of {batch}, {human(tokens)} tokens, "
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
    if settings.task.kind in kinds.FINE_TUNING and not (train.init_from or train.branch_from):
        log.warning(
            "This starts from random weights. --init-from a pretrained encoder does better."
        )
    if schedule.min_lr and schedule.kind in schedules.WITHOUT_MIN_LR:
        log.warning(f"schedule.min_lr has no effect on the {schedule.kind} schedule.")


def conditions(settings: Settings, layout: Layout) -> Layer:
    """All that can change the rounding, and so the last bits of the result."""
    layer = layers.as_layer(settings)
    environment = devices.environment(torch.device(settings.train.device))
    execution = {key: layer[key] for key in sorted(changes.EXECUTION)}
    return {**environment, "processes": layout.processes, **execution, "strategy": str(layout)}


def summary(
    experiment: Experiment, settings: Settings, vocab_size: int, progress: TrainState, batch: float
) -> dict[str, Any]:
    return {
        "name": experiment.name,
        "path": str(experiment.path),
        "parameters": models.outline(settings, vocab_size).weight_count(),
        "vocab_size": vocab_size,
        "steps": settings.train.steps,
        "token_budget": round(chosen(settings.train.steps) * batch),
        **progress.model_dump(include={"step", "tokens", "seconds", "finished", "scores"}),
        **progress.model_dump(include={"best_step", "best_loss", "best_score"}),
        "target_reached": target_reached(settings, progress),
        "settings": settings.model_dump(exclude_none=True),
    }


def step_tokens(plan: Plan) -> float:
    return load_of(plan.settings, facts_of(plan.data, plan.tokenizer, Layout())).tokens


def target_reached(settings: Settings, progress: TrainState) -> bool | None:
    """None if there is no target."""
    name, target, best = chosen(settings.train.best_by), settings.train.target, progress.best_score
    return None if target is None else best is not None and kinds.shortfall(name, best, target) <= 0

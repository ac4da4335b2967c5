"""Report the settings that were chosen for a run, and its results."""

from dataclasses import asdict
from typing import Any

import torch

from lmp import kernels
from lmp.distributed.layout import Layout
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import Experiment
from lmp.experiment.scores import Scores
from lmp.hardware import devices, gpus
from lmp.planning.assumptions import Assumptions
from lmp.planning.plan import Plan
from lmp.settings import Overrides, Settings, without_none
from lmp.tasks.spec import outline, task_spec
from lmp.terminal import human, log
from lmp.training.loop import target_reached

_TOO_MANY_EPOCHS = 100
_LOCAL = {"data.train", "data.valid", "train.micro_batch_size", "train.workers"}
_LOCAL |= {"train.device", "train.precision", "train.compile", "train.kernels"}
_SHOWN = ("layers", "width", "heads", "context", "dropout")


def announce(plan: Plan, given: Overrides, layout: Layout) -> None:
    settings, vocab_size = plan.settings, plan.stats.vocab_size
    model, train, schedule = settings.model, settings.train, settings.schedule
    tokens, corpus = train.steps * plan.step_tokens, plan.stats.train_tokens
    for remark in plan.data.remarks:
        log.warning(remark)
    if (network := outline(settings, vocab_size)).warning:
        log.warning(network.warning)
    parameters = network.parameter_count()
    sizes = model.model_dump(include={*_SHOWN}, exclude_none=True)
    shape = ", ".join(f"{key} {sizes[key]}" for key in _SHOWN if key in sizes)
    unit = "sequences" if train.batch_size else "tokens"
    batch = f"{train.batch_size or train.batch_tokens:,} {unit}"
    sampled = f"; sampled softmax of {train.candidates:,}" if train.candidates else ""
    held_out = "" if plan.dataset.valid else " (held out)"
    method = "compiled" if train.compile else "with kernels" if train.kernels else "eager"
    processes = f"{layout.processes} process{'es' * (layout.processes > 1)}"
    spread = "" if layout.strategy == "single" else f"; {layout} on {processes}"
    guess = "at a first guess, " if plan.budget else ""
    log.info(
        f"Tokens: {human(corpus)} to train on, {human(plan.data.valid_tokens)} to validate"
        f"{held_out}; {settings.tokenizer.kind} with a vocabulary of {vocab_size:,}\n"
        f"Model: {human(parameters)} parameters; {settings.task.kind} {model.kind}; {shape}\n"
        f"Budget: {guess}{train.steps:,} steps of {batch}, {human(tokens)} tokens, "
        f"{tokens / corpus:,.2f} epochs; {settings.optim.kind} at {settings.optim.lr}, "
        f"{schedule.kind} schedule{sampled}\n"
        f"Device: {train.device}, {train.precision}, {method}{spread}"
    )
    if train.device == "cpu" and given.get("train.device") != "cpu" and (why := gpus.unused_gpu()):
        log.warning(why)
    missed_kernels = train.device == "cpu" and given.get("train.kernels") is not False
    if given.get("train.compile") is True and not train.compile:
        log.warning("No compiler was found, so this run is eager.")
    elif missed_kernels and method == "eager" and (reason := kernels.failure(train.precision)):
        log.warning(f"No working C++ compiler, so this run is eager and slower: {reason}")
    if tokens > 0.99 * _TOO_MANY_EPOCHS * corpus:
        log.warning("This text has little to teach after a few dozen epochs. More text would help.")
    if task_spec(settings.task.kind).fine_tunes and not (train.init_from or train.branch_from):
        log.warning(
            "This starts from random weights. --init-from a pretrained encoder does better."
        )


def conditions(settings: Settings, layout: Layout) -> Overrides:
    """Return everything that can change the rounding, and so the last bits of the result."""
    environment = devices.environment(torch.device(settings.train.device))
    execution = settings.select(on_resume="rounding")
    return {**environment, "processes": layout.processes, **execution, "strategy": str(layout)}


def summary(
    experiment: Experiment, settings: Settings, vocab_size: int, state: TrainState, batch: float
) -> dict[str, Any]:
    return {
        "name": experiment.name,
        "path": str(experiment.path),
        "parameters": outline(settings, vocab_size).parameter_count(),
        "vocab_size": vocab_size,
        "steps": settings.train.steps,
        "token_budget": round(settings.train.steps * batch),
        **state.model_dump(include={"step", "tokens", "seconds", "finished", "scores"}),
        **state.model_dump(include={"best_step", "best_loss", "best_score"}),
        "target_reached": target_reached(settings, state),
        "settings": settings.tables(),
    }


def best_scores(experiment: Experiment, settings: Settings, may_compute: bool) -> dict[str, Any]:
    """Return what a summary says of the checkpoint that the commands use."""
    best = Scores(experiment, may_compute).best(experiment.checkpoints.last(()))
    if best is None:
        return {}
    experiment.warn_of_seen_text()
    return {
        "best_step": best.step,
        "best_loss": best.values["loss"],
        "best_score": best.values[settings.train.best_by],
        "best_scores": best.values,
        "sampled": best.sampled,
    }


def for_any_machine(summary: dict[str, Any], assumed: Assumptions) -> dict[str, Any]:
    """Mark a summary as an estimate, and leave out the settings that belong to a machine."""
    tables = {
        table: {name: value for name, value in own.items() if f"{table}.{name}" not in _LOCAL}
        for table, own in summary["settings"].items()
    }
    return summary | {
        "settings": tables,
        "estimate": True,
        "assumed": without_none(asdict(assumed)),
    }

"""Run the checks that every task, model and optimizer should pass, on a few steps of a tiny run.

Each check returns whether it passed, and a sentence on what it found. No run is left behind.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from lmp import terminal
from lmp.config import plugins
from lmp.config.overrides import merge
from lmp.distributed.group import run_in_group
from lmp.distributed.job import Job
from lmp.distributed.launch import launch
from lmp.distributed.layout import Method
from lmp.distributed.strategy import Strategy
from lmp.errors import RunError
from lmp.experiment.checkpoints import Checkpoint, Checkpoints
from lmp.experiment.folder import Experiment
from lmp.planning import Request
from lmp.planning.plan import plan_new_run
from lmp.settings import Overrides
from lmp.training import checkpoint
from lmp.training.trainer import Trainer

TINY = {"model.layers": 2, "model.width": 64, "model.context": 32, "train.batch_size": 5}
_OWN_TEXT = {"data.train": ["builtin:python"], "data.max_bytes": 50_000, "tokenizer.kind": "char"}
# Adam and Muon would hide a gradient of the wrong scale, and dropout depends on the split.
COMPARABLE = {"optim.kind": "sgd", "optim.lr": 0.05, "model.dropout": 0.0, "train.steps": 3}
COMPARABLE |= {"train.precision": "fp32", "schedule.warmup_steps": 0}
_TOLERANCE = 1e-4
_MOST_STEPS, _LEARNED = 400, 0.2

Outcome = tuple[bool, str]


def overfit(given: Overrides) -> Outcome:
    """Training on one batch again and again must bring its loss down to a fifth."""
    steady = {"train.steps": _MOST_STEPS, "schedule.kind": "constant", "schedule.warmup_steps": 0}
    trainer = new_trainer(merge(given, steady, {"model.dropout": 0.0, "optim.weight_decay": 0.0}))
    if warning := trainer.model.warning:  # A model that sees its targets would pass with ease.
        return False, warning
    batch = trainer.task.examples(0)
    trainer.task.examples = lambda step: batch  # type: ignore[method-assign]
    first = loss = float(trainer.update().loss)
    while loss > _LEARNED * first and trainer.state.step < _MOST_STEPS:
        loss = float(trainer.update().loss)
    detail = (
        f"On one batch, {trainer.state.step} steps took the loss from {first:.3g} to {loss:.3g}."
    )
    return loss <= _LEARNED * first, detail


def resume(given: Overrides) -> Outcome:
    """A run that is saved half way and loaded again must end with the same bits."""
    given = merge({"model.dropout": 0.1}, given, {"train.steps": 6, "schedule.warmup_steps": 1})
    whole = new_trainer(given)
    _measure(whole, 3)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.Saver(whole, saved := Checkpoints(Path(folder))).save(wait=True)
        resumed = new_trainer(given, saved.newest())
    for trainer in (whole, resumed):
        _measure(trainer, 3)
    if unequal := [n for n, w in whole.weights.items() if not torch.equal(w, resumed.weights[n])]:
        return False, (
            f"After a resume, {len(unequal)} weights differ, such as {unequal[0]}. Keep all state "
            "in parameters or persistent buffers, and draw random numbers only from torch."
        )
    return True, "After a resume, the weights match bit for bit."


def accumulation(given: Overrides) -> Outcome:
    """A batch must give the same loss and gradient when it is split into micro-batches."""
    given = merge(given, COMPARABLE)
    return _compare(given, trajectory(given | {"train.micro_batch_size": 2}), "in micro-batches")


def ddp(given: Overrides) -> Outcome:
    """A batch must give the same loss and gradient when two processes share it."""
    given = merge(
        given, COMPARABLE, {} if torch.cuda.device_count() > 1 else {"train.device": "cpu"}
    )
    work = partial(run_in_group, partial(trajectory, given), Method("ddp"))
    return _compare(given, launch(Job(2), plugins.carried(work), __name__), "on two processes")


CHECKS: dict[str, Callable[[Overrides], Outcome]] = {
    check.__name__: check for check in (overfit, resume, accumulation, ddp)
}


def run(given: Overrides, names: Iterable[str] = CHECKS) -> Iterator[dict[str, Any]]:
    """Yield the "name", "ok" and "detail" of each check. Python's source is the default data."""
    sizes = {} if "train.init_from" in given else TINY
    given = merge(sizes, {} if given.get("data.train") else _OWN_TEXT, given)
    for name in names:
        try:
            with terminal.quiet():
                ok, detail = CHECKS[name](given)
        except RunError as error:
            ok, detail = False, str(error)
        yield {"name": name, "ok": ok, "detail": detail}


def new_trainer(
    given: Overrides, start: Checkpoint | None = None, strategy: Strategy | None = None
) -> Trainer:
    strategy, unused = strategy or Strategy(), Experiment.unused()
    plan = plan_new_run(Request(unused.name, given, monotonic()), {}, unused, strategy)
    trainer = Trainer(plan.settings, plan.tokenizer, plan.data, strategy)
    checkpoint.load(trainer, start, plan.parent)
    return trainer


def _measure(trainer: Trainer, steps: int) -> list[float]:
    """Take some steps, and return the loss and the gradient norm of each."""
    updates = [trainer.update() for _ in range(steps)]
    return [float(value) for update in updates for value in (update.loss, update.grad_norm)]


def trajectory(given: Overrides, strategy: Strategy | None = None) -> list[float]:
    return _measure(new_trainer(given, strategy=strategy), given["train.steps"])


def largest_error(found: list[float], wanted: list[float]) -> float:
    errors = [abs(a - b) / max(abs(b), 1e-30) for a, b in zip(found, wanted, strict=True)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def _compare(given: Overrides, found: list[float], how: str) -> Outcome:
    whole = trajectory({k: v for k, v in given.items() if k != "train.micro_batch_size"})
    worst = largest_error(found, whole)
    detail = f"Computed {how}, the losses and gradient norms differ by {worst:.1e} of their size."
    if worst > _TOLERANCE:
        return False, f"{detail} The sequences of a batch must not affect each other."
    return True, detail

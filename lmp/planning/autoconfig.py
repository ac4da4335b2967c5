"""Choose a value for every setting that the user left unset."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch

from lmp import kernels
from lmp.config.catalog import complete
from lmp.distributed.layout import Layout
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.planning.memory import micro_batch_size
from lmp.settings import RELIABLE_TOKENS, Draft, Settings
from lmp.tasks.sizing import BatchShape, DataStats, Sizing
from lmp.tasks.spec import model_spec, outline, sizing_for, task_spec

_SECONDS_TO_REPAY_COMPILING = 300
_SCORING_SHARE = 0.025
# A short run scores less text each time, so that its validation curve still has this many points.
_CURVE_POINTS, _MIN_CURVE_TOKENS = 4, 512
# Up to about this many passes, repeated text is as good as new text (Muennighoff et al., 2023).
_HARMLESS_EPOCHS = 4


def resolve(draft: Draft, stats: DataStats, layout: Layout = Layout()) -> Settings:  # noqa: B008
    """Return complete settings, without changing `draft`."""
    settings = copy.deepcopy(draft)
    sizing, train, schedule = sizing_for(settings, stats), settings.train, settings.schedule
    settings.lora.fill(rank=0)
    shape = sizing.fill()
    _fill_schedule(settings, stats.train_tokens / shape.tokens)
    settings.check()
    refuse_contradictions(settings)
    # These are shorthands. A run stores only the setting that each one determined.
    train.epochs = train.tokens = schedule.warmup_ratio = schedule.warmup_epochs = None
    train.batch_tokens = None if train.batch_size else train.batch_tokens
    choose_execution(settings, stats, layout)
    _fill_intervals(settings, sizing, shape, layout)
    return complete(settings)


def _fill_schedule(draft: Draft, steps_per_epoch: float) -> None:
    schedule, steps = draft.schedule, draft.train.steps
    if schedule.warmup_epochs is not None:
        schedule.fill(warmup_steps=round(schedule.warmup_epochs * steps_per_epoch))
    elif schedule.warmup_ratio is not None:
        schedule.fill(warmup_steps=_floor(schedule.warmup_ratio * steps))
    schedule.fill(warmup_steps=model_spec(draft).warmup_steps(draft.optim.kind, steps))
    if schedule.kind == "wsd":
        schedule.fill(decay_ratio=0.65)
    if schedule.kind == "multistep":
        start = _floor(0.666 * steps) if schedule.decay_start is None else schedule.decay_start
        interval = max(1, (steps - start) // schedule.decay_count)
        schedule.fill(decay_start=start, decay_interval=interval)


def _floor(product: float) -> int:
    return math.floor(product + 1e-9)  # 0.29 * 100 is just under 29


def refuse_contradictions(draft: Draft) -> None:
    """Check the settings known so far, so that an error need not wait for the data to load."""
    train, schedule, context = draft.train, draft.schedule, draft.model.context
    if (train.batch_tokens or 0) % (context or 1) and task_spec(draft.task.kind).running_text:
        raise InputError(
            f"train.batch_tokens ({train.batch_tokens}) must be a multiple of model.context "
            f"({context})."
        )
    if (schedule.warmup_steps or 0) >= (train.planned_at(0) or math.inf):
        raise InputError(
            f"The warmup ({schedule.warmup_steps} steps) must be shorter than the run "
            f"({train.steps} steps). Lower schedule.warmup_steps, or raise the budget."
        )
    for name, lr in (("min_lr", schedule.min_lr), ("start_lr", schedule.start_lr or 0)):
        if lr > (draft.optim.lr or math.inf):
            raise InputError(f"schedule.{name} ({lr}) must be at most optim.lr ({draft.optim.lr}).")


def choose_execution(settings: Draft, stats: DataStats, layout: Layout) -> None:
    """Choose the device, precision, kernels, compilation and micro-batch size for this machine.

    None of these changes which sequences are in a batch.
    """
    train, shape = settings.train, sizing_for(settings, stats).batch_shape()
    train.device = "cuda" if layout.gpu else devices.choose_device(train.device)
    device = torch.device(train.device)
    precision = (
        layout.gpu.precision if layout.gpu and train.precision == "auto" else train.precision
    )
    train.precision = devices.choose_precision(precision, device)  # type: ignore[assignment]
    use_kernels = device.type == "cpu" and train.kernels and train.compile is not True
    train.kernels = bool(use_kernels and kernels.available(train.precision))
    if train.compile == "auto":
        seconds = train.steps * _typical_step_seconds(settings, stats, shape, layout)
        # Sequences of many lengths would be compiled again and again.
        suited = model_spec(settings).compiles_well and task_spec(settings.task.kind).running_text
        worthwhile = suited and seconds > _SECONDS_TO_REPAY_COMPILING and device.type != "mps"
        train.compile = worthwhile and not train.kernels
    train.compile = train.compile and bool(layout.gpu or devices.can_compile(device))
    train.micro_batch_size = micro_batch_size(settings, stats.vocab_size, layout, shape)


def forget_execution(settings: Settings) -> None:
    """Reset the settings that were chosen for a device that this machine lacks."""
    train: Any = settings.train
    train.device = train.precision = train.compile = train.kernels = "auto"
    train.micro_batch_size = None


def scored_tokens(settings: Settings, stats: DataStats) -> int:
    return min(settings.train.eval_tokens or stats.valid_tokens, stats.valid_tokens)


def scoring_cost(settings: Settings, stats: DataStats) -> float:
    """Return how many training tokens take as long as scoring one token does."""
    full = replace(settings, train=settings.train.model_copy(update={"candidates": 0}))
    scored, trained = (outline(own, stats.vocab_size).flops_per_token() for own in (full, settings))
    # With frozen weights, the backward pass takes no longer than the forward pass.
    frozen = 1.5 if settings.lora.rank else 1
    return sizing_for(settings, stats).scoring_cost * frozen * scored / trained


def _fill_intervals(draft: Draft, sizing: Sizing, shape: BatchShape, layout: Layout) -> None:
    """Choose intervals so that validation takes at most about 3% of a run, and saving 1%."""
    train, stats, steps = draft.train, sizing.stats, draft.train.steps
    tokens = round(steps * shape.tokens)
    allowance = _SCORING_SHARE * tokens / scoring_cost(draft, stats)
    may_stop = bool(train.patience or train.target is not None)
    may_overfit = tokens > _HARMLESS_EPOCHS * stats.train_tokens
    sample = max(2**17, tokens // 200)
    if task_spec(draft.task.kind).running_text:
        share = int(allowance / _CURVE_POINTS)
        # A score that may end the run, or prefer an earlier checkpoint, must itself be reliable.
        only_for_curve = share >= _MIN_CURVE_TOKENS and not (may_stop or may_overfit)
        sample = min(sample, share if only_for_curve else max(share, RELIABLE_TOKENS))
    train.fill(eval_tokens=sample if sample < stats.valid_tokens else 0)
    train.fill(log_every=min(50, _tidy(steps / 50)))
    affordable = int(allowance / scored_tokens(draft, stats))
    fewest = 20 if may_stop else _CURVE_POINTS if may_overfit else 1
    evaluations = min(20, max(fewest, affordable))
    if train.mlperf_log:
        train.fill(eval_every=min(steps, math.ceil(stats.train_tokens / shape.tokens - 1e-9)))
    interval = steps / evaluations  # Rounding it up to a tidy number would lose some of a few.
    train.fill(eval_every=math.ceil(interval) if evaluations < 10 else _tidy(interval))
    step_seconds = _typical_step_seconds(draft, stats, shape, layout)
    wanted = min(train.eval_every, 600 / step_seconds)
    affordable_interval = 100 * save_seconds(draft, stats) / step_seconds
    train.fill(save_every=min(steps, _tidy(max(wanted, affordable_interval))))


def save_seconds(settings: Draft, stats: DataStats) -> float:
    return 0.02 + outline(settings, stats.vocab_size).parameter_count(only_trained=True) / 4e7


def _typical_step_seconds(
    settings: Draft, stats: DataStats, shape: BatchShape, layout: Layout
) -> float:
    flops = devices.TYPICAL_FLOPS[torch.device(settings.train.device).type] * layout.processes
    return shape.tokens * outline(settings, stats.vocab_size).flops_per_token() / flops


def _tidy(steps: float) -> int:
    """Round up to one significant digit."""
    unit = 10 ** max(0, math.floor(math.log10(steps)))
    return math.ceil(steps / unit) * unit

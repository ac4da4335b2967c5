"""Giving a value to every setting that the user left open."""

import math
from dataclasses import dataclass, field

import torch

from lmp.config import layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.models import kernels
from lmp.parallel.layout import Layout
from lmp.training import memory, sizing

_REPLACED = (
    *(layers.TIME, "train.epochs", "train.tokens", "train.batch_tokens"),
    *("schedule.warmup_ratio", "schedule.warmup_epochs"),
)
_FEWEST_DEFAULT_STEPS = 50
_SECONDS_TO_REPAY_COMPILING = 300


@dataclass(frozen=True)
class Facts:
    """What the choices depend on, beside the settings."""

    corpus_tokens: int
    valid_tokens: int
    vocab_size: int
    layout: Layout = field(default_factory=Layout)


def resolve(given: Layer, facts: Facts) -> Settings:
    given = {key: value for key, value in given.items() if value != "auto" or "train." not in key}
    layer = _sized(given, facts)
    layer = _schedule(layer, facts) | layer
    refuse_contradictions(layer)
    settings = layers.validate({k: v for k, v in layer.items() if k not in _REPLACED})
    choose_execution(settings, facts)
    _choose_intervals(settings, facts)
    return settings


def _sized(given: Layer, facts: Facts) -> Layer:
    """The shape, the batch, the steps and the rates."""
    steps, tokens = given.get("train.steps"), given.get("train.tokens")
    if "train.epochs" in given:
        tokens = given["train.epochs"] * facts.corpus_tokens
    if steps:
        rows = given.get("train.batch_size")
        batch = rows * given.get("model.context", 128) if rows else given.get("train.batch_tokens")
        batch = batch or sizing.batch_tokens_for_steps(steps)
        budget = steps * batch
    else:
        budget = tokens or sizing.default_tokens(facts.corpus_tokens)
        batch = given.get("train.batch_tokens") or sizing.batch_tokens(budget, facts.corpus_tokens)

    layer = given | sizing.model(given, budget, facts.corpus_tokens)
    context = layer["model.context"]
    batch = context * layer.setdefault("train.batch_size", max(1, batch // context))
    fewest = 1 if tokens else _FEWEST_DEFAULT_STEPS
    layer.setdefault("train.steps", max(fewest, math.ceil(budget / batch)))
    return _optimisation(layer, layer["train.steps"] * batch / facts.corpus_tokens) | layer


def _optimisation(layer: Layer, epochs: float) -> Layer:
    kind, steps = layer.get("optim.kind", "muon"), layer["train.steps"]
    choice = sizing.rates(kind, layer["model.width"], steps)
    # The rule is for decay that is kept apart from the gradient, and would erase earlier training.
    decays = kind in ("muon", "adamw") and "train.init_from" not in layer
    lr = max(choice["optim.lr"], layer.get("optim.lr", 0))
    decay = sizing.weight_decay(lr, steps, epochs) if decays else 0.0
    return choice | {"optim.weight_decay": decay, "model.dropout": sizing.dropout(epochs)}


def _schedule(layer: Layer, facts: Facts) -> Layer:
    steps, kind = layer["train.steps"], layer.get("schedule.kind", "wsd")
    if "schedule.warmup_epochs" in layer:
        batch = layer["train.batch_size"] * layer["model.context"]
        warmup = round(layer["schedule.warmup_epochs"] * facts.corpus_tokens / batch)
    elif "schedule.warmup_ratio" in layer:
        warmup = _floor(layer["schedule.warmup_ratio"] * steps)
    elif layer.get("optim.kind", "muon") == "muon":
        warmup = min(steps // 100, 200)  # its steps have a bounded size from the start
    else:
        warmup = min(steps // 20, 2000)
    choice: Layer = {"schedule.warmup_steps": warmup, "schedule.min_lr": 0.0}
    if kind == "wsd":
        choice["schedule.decay_ratio"] = 0.65
    if kind == "multistep":
        start = layer.get("schedule.decay_start", _floor(0.666 * steps))
        interval = max(1, (steps - start) // layer.get("schedule.decay_count", 4))
        choice |= {"schedule.decay_start": start, "schedule.decay_interval": interval}
    return choice


def _floor(product: float) -> int:
    return math.floor(product + 1e-9)  # 0.29 * 100 is just under 29


def refuse_contradictions(layer: Layer) -> None:
    """Among the settings that `layer` has so far, so that they need not wait for the text."""
    batch, context = layer.get("train.batch_tokens", 0), layer.get("model.context", 1)
    if batch % context:
        raise InputError(
            f"train.batch_tokens ({batch}) must be a multiple of model.context ({context})."
        )
    warmup, steps = layer.get("schedule.warmup_steps", 0), layer.get("train.steps", math.inf)
    if warmup >= steps:
        raise InputError(
            f"The warmup ({warmup} steps) must be shorter than the run ({steps} steps). "
            "Lower schedule.warmup_steps, or raise the budget."
        )
    for key in ("schedule.min_lr", "schedule.start_lr"):
        if (rate := layer.get(key, 0)) > (lr := layer.get("optim.lr", math.inf)):
            raise InputError(f"{key} ({rate}) must be at most optim.lr ({lr}).")


def choose_execution(settings: Settings, facts: Facts) -> None:
    """Fit the way of computing to this machine. The batches do not depend on any of it."""
    train = settings.train
    train.device = devices.choose_device(train.device)
    device = torch.device(train.device)
    train.precision = devices.choose_precision(train.precision, device)  # type: ignore[assignment]
    use_kernels = device.type == "cpu" and train.kernels and train.compile is not True
    train.kernels = bool(use_kernels and kernels.available())
    if train.compile == "auto":
        seconds = chosen(train.steps) * _typical_step_seconds(settings, facts)
        worthwhile = seconds > _SECONDS_TO_REPAY_COMPILING and device.type != "mps"
        train.compile = worthwhile and not train.kernels
    train.compile = train.compile and devices.can_compile(device)
    train.micro_batch_size = memory.micro_batch_size(settings, facts.vocab_size, facts.layout)


def _choose_intervals(settings: Settings, facts: Facts) -> None:
    """Scoring takes about 3% of a run and saving 1%, or less."""
    train = settings.train
    steps, batch = chosen(train.steps), chosen(train.batch_size) * chosen(settings.model.context)
    train.log_every = train.log_every or min(50, _tidy(steps / 50))
    if train.eval_tokens is None:
        train.eval_tokens = max(2**17, steps * batch // 200)
    # Scoring a token costs a third of training on it.
    scored = min(train.eval_tokens or facts.valid_tokens, facts.valid_tokens)
    evaluations = min(20, max(20 if train.patience else 1, steps * batch // (11 * scored)))
    if not train.eval_every:
        train.eval_every = steps if evaluations == 1 else _tidy(steps / evaluations)
    if not train.save_every:
        step_seconds = _typical_step_seconds(settings, facts)
        save_seconds = 0.02 + sizing.parameter_count(settings.model, facts.vocab_size) / 4e7
        wanted = min(train.eval_every, 600 / step_seconds)
        train.save_every = min(steps, _tidy(max(wanted, 100 * save_seconds / step_seconds)))


def _typical_step_seconds(settings: Settings, facts: Facts) -> float:
    tokens = chosen(settings.train.batch_size) * chosen(settings.model.context)
    flops = devices.TYPICAL_FLOPS[torch.device(settings.train.device).type] * facts.layout.processes
    return tokens * sizing.flops_per_token(settings.model, facts.vocab_size) / flops


def _tidy(steps: float) -> int:
    """Rounded up to one significant digit."""
    unit = 10 ** max(0, math.floor(math.log10(steps)))
    return math.ceil(steps / unit) * unit

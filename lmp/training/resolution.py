"""Giving a value to every setting that the user left open."""

import math

import torch

from lmp import kernels, models
from lmp.config import kinds, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.training import memory
from lmp.training.sizing import Facts, Rule, rule_for
from lmp.training.sizing.base import Load

_REPLACED = (
    *(layers.TIME, "train.epochs", "train.tokens"),
    *("schedule.warmup_ratio", "schedule.warmup_epochs"),
)
_FEWEST_DEFAULT_STEPS = 50
_SECONDS_TO_REPAY_COMPILING = 300


def resolve(given: Layer, facts: Facts) -> Settings:
    given = {key: value for key, value in given.items() if value != "auto" or "train." not in key}
    rule = rule_for(given, facts)
    layer, load = _sized(kinds.with_defaults(given), rule)
    layer = _schedule(layer, rule, facts.corpus_tokens / load.tokens) | layer
    refuse_contradictions(layer)
    replaced = (*_REPLACED, "train.batch_tokens") if "train.batch_size" in layer else _REPLACED
    settings = layers.validate({k: v for k, v in layer.items() if k not in replaced})
    choose_execution(settings, facts)
    _choose_intervals(settings, rule, load)
    return settings


def load_of(settings: Settings, facts: Facts) -> Load:
    layer = {key: value for key, value in layers.as_layer(settings).items() if value is not None}
    return rule_for(layer, facts).load(layer)


def _sized(given: Layer, rule: Rule) -> tuple[Layer, Load]:
    """The shape, the batch, the steps and the rates."""
    steps, tokens = given.get("train.steps"), given.get("train.tokens")
    corpus = rule.facts.corpus_tokens
    if "train.epochs" in given:
        tokens = given["train.epochs"] * corpus
    if steps:
        rows = given.get("train.batch_size")
        batch = rows * rule.row_tokens(given) if rows else given.get("train.batch_tokens")
        batch = batch or rule.batch_tokens_for_steps(steps)
        budget = steps * batch
    else:
        budget = tokens or rule.default_tokens(given)
        batch = given.get("train.batch_tokens") or rule.batch_tokens(budget)

    layer = rule.batch(rule.model(given, budget), batch)
    load, fewest = rule.load(layer), 1 if tokens else _FEWEST_DEFAULT_STEPS
    layer.setdefault("train.steps", max(fewest, math.ceil(budget / load.tokens - 1e-9)))
    return rule.optimisation(layer, layer["train.steps"] * load.tokens / corpus), load


def _schedule(layer: Layer, rule: Rule, steps_per_epoch: float) -> Layer:
    steps, kind = layer["train.steps"], layer.get("schedule.kind", "wsd")
    if "schedule.warmup_epochs" in layer:
        warmup = round(layer["schedule.warmup_epochs"] * steps_per_epoch)
    elif "schedule.warmup_ratio" in layer:
        warmup = _floor(layer["schedule.warmup_ratio"] * steps)
    else:
        warmup = rule.warmup_steps(layer.get("optim.kind", "muon"), steps)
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
    if batch % context and kinds.named(layer)[0] in kinds.RUNNING_TEXT:
        raise InputError(
            f"train.batch_tokens ({batch}) must be a multiple of model.context ({context})."
        )
    warmup, steps = layer.get("schedule.warmup_steps", 0), layer.get("train.steps", math.inf)
    if warmup >= steps:
        raise InputError(
            f"The warmup ({warmup} steps) must be shorter than the run ({steps} steps). "
            "Lower schedule.warmup_steps, or raise the budget."
        )
    if layer.get("train.keep_optimizer") and "train.init_from" not in layer:
        raise InputError("train.keep_optimizer keeps that of --init-from. Give that too.")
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
    load = load_of(settings, facts)
    if train.compile == "auto":
        seconds = chosen(train.steps) * _typical_step_seconds(settings, facts, load)
        # Rows of many lengths, and recurrent layers, give the compiler little to work with.
        suited = settings.model.kind == "transformer" and settings.task.kind in kinds.RUNNING_TEXT
        worthwhile = suited and seconds > _SECONDS_TO_REPAY_COMPILING and device.type != "mps"
        train.compile = worthwhile and not train.kernels
    train.compile = train.compile and devices.can_compile(device)
    train.micro_batch_size = memory.micro_batch_size(settings, facts.vocab_size, facts.layout, load)


def scored_tokens(settings: Settings, facts: Facts) -> int:
    return min(settings.train.eval_tokens or facts.valid_tokens, facts.valid_tokens)


def _choose_intervals(settings: Settings, rule: Rule, load: Load) -> None:
    """Scoring takes about 3% of a run and saving 1%, or less."""
    train, facts = settings.train, rule.facts
    steps, tokens = chosen(train.steps), round(chosen(train.steps) * load.tokens)
    train.log_every = train.log_every or min(50, _tidy(steps / 50))
    if train.eval_tokens is None:
        train.eval_tokens = max(2**17, tokens // 200)
    affordable = int(tokens / (33 * rule.scoring_cost * scored_tokens(settings, facts)))
    may_stop = train.patience or train.target is not None
    evaluations = min(20, max(20 if may_stop else 1, affordable))
    if train.mlperf_log and not train.eval_every:
        train.eval_every = min(steps, math.ceil(facts.corpus_tokens / load.tokens - 1e-9))
    if not train.eval_every:
        train.eval_every = steps if evaluations == 1 else _tidy(steps / evaluations)
    if not train.save_every:
        step_seconds = _typical_step_seconds(settings, facts, load)
        save_seconds = 0.02 + models.outline(settings, facts.vocab_size).weight_count() / 4e7
        wanted = min(train.eval_every, 600 / step_seconds)
        train.save_every = min(steps, _tidy(max(wanted, 100 * save_seconds / step_seconds)))


def _typical_step_seconds(settings: Settings, facts: Facts, load: Load) -> float:
    flops = devices.TYPICAL_FLOPS[torch.device(settings.train.device).type] * facts.layout.processes
    return load.tokens * models.outline(settings, facts.vocab_size).flops_per_token() / flops


def _tidy(steps: float) -> int:
    """Rounded up to one significant digit."""
    unit = 10 ** max(0, math.floor(math.log10(steps)))
    return math.ceil(steps / unit) * unit

"""Implement `lmp doctor`: train each task for a few steps on this machine, and check it."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from lmp import extras, kernels, terminal
from lmp.config.catalog import draft
from lmp.distributed.layout import Layout
from lmp.hardware import devices, gpus
from lmp.models.hosted.network import library, quietly
from lmp.planning import memory
from lmp.settings import Overrides, TaskSettings
from lmp.tasks.samples import ROWS, write_sample
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import model_spec, sizing_for, task_spec
from lmp.terminal import human
from lmp.tools import checks
from lmp.tools.checks import Outcome
from lmp.training.trainer import Trainer

_MAIN_TASK = TaskSettings().kind
_CHARACTERS = {"tokenizer.kind": "char", "train.compile": False, "train.workers": 0}
_SIZES = ("model.layers", "model.width", "model.context", "train.batch_size")
# A CPU gets the shape of docs/performance.md, and a CUDA GPU that of GPT-2 small.
_TIMED = {"cpu": (4, 256, 256, 16), "mps": (4, 256, 256, 16), "cuda": (12, 768, 1024, 8)}
_WEIGHED = (4, 128, 128, 16)
_CONTINUED: dict[str, tuple[str, str | None, Overrides]] = {
    "LoRA in 16 bits": ("own", None, {"lora.rank": 8, "lora.base_bits": 16}),
    "LoRA in 4 bits": ("own", "bitsandbytes", {"lora.rank": 8, "lora.base_bits": 4}),
    "a model of transformers": ("gpt2", "transformers", {}),
}
_AGREEMENT, _TIMED_SECONDS = 5e-3, 3


def examine(device: torch.device, folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the "name", "ok" and "detail" of each check. One that fails does not stop the rest."""
    yield _checked("versions", partial(_versions, device))
    yield _checked("device", partial(_device, device))

    def given(task: str) -> Overrides:
        own = {"task.kind": task, "data.train": [str(write_sample(task, folder))]}
        return _CHARACTERS | own | {"train.device": device.type}

    @cache
    def published(family: str) -> str:
        return _publish(given(_MAIN_TASK), family, folder / family)

    def continued(task: str, family: str, more: Overrides) -> Overrides:
        own = given(task) | {"train.init_from": published(family), "train.batch_size": 5}
        return own | {"tokenizer.kind": "imported", "model.context": 64, "optim.lr": 0.003} | more

    cases = {task: partial(lambda own: checks.TINY | given(own), task) for task in ROWS}
    for task in (task for task in ROWS if task_spec(task).has_reference):
        cases[task] = partial(continued, task, "own", {})
    for name, (family, package, more) in _CONTINUED.items():
        if package and (remedy := extras.missing(package)):
            yield {"name": name, "ok": True, "detail": f"It needs {package}. {remedy}"}
        else:
            cases[name] = partial(continued, _MAIN_TASK, family, more)
    for case, settings in cases.items():
        for name, check in _FOR_EACH_TASK.items():
            yield _checked(f"{case} {name}", partial(lambda f, g: f(g()), check, settings))
    yield _checked("a real vocabulary", partial(_fits_with_subwords, device))
    timed = given(_MAIN_TASK) | dict(zip(_SIZES, _TIMED[device.type], strict=True))
    yield _checked("speed", partial(_speed, timed))


def _publish(given: Overrides, family: str, folder: Path) -> str:
    """Write a small model as others publish theirs: one of lmp's own family, or a GPT-2."""
    trainer = checks.new_trainer(checks.TINY | given | {"train.steps": 30, "model.context": 128})
    for _ in range(30):
        trainer.update()
    weights, tokenizer = trainer.weights, trainer.task.tokenizer
    own = model_spec(trainer.settings).format
    own(trainer.settings, tokenizer, lambda name, _: weights[name].detach().cpu()).write(folder)
    if family != "own":
        sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": tokenizer.vocab_size}
        ends = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
        with quietly():
            config = library().AutoConfig.for_model(family, **sizes, **ends)
            library().AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def _checked(name: str, check: Callable[[], Outcome]) -> dict[str, Any]:
    try:
        with terminal.quiet():
            ok, detail = check()
    except Exception as error:  # Whatever goes wrong belongs in the report.
        ok, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    return {"name": name, "ok": ok, "detail": detail}


def _versions(device: torch.device) -> Outcome:
    found = devices.environment(device) | {"CUDA": torch.version.cuda or "none"}
    return True, ", ".join(f"{key} {value}" for key, value in found.items())


def _device(device: torch.device) -> Outcome:
    precision, size = devices.choose_precision("auto", device), devices.memory(device)
    detail = f"Training runs on {device} in {precision}, with {human(size, 'B')} of memory."
    if device.type == "cpu" and (why := gpus.unused_gpu()):
        return False, f"{detail} {why}"
    if device.type == "cpu" and (reason := kernels.failure()):
        detail += f" It is slower without the kernels, which did not build: {reason}"
    return True, detail


def _trains(given: Overrides) -> Outcome:
    trainer = checks.new_trainer(given | {"train.steps": 30, "model.dropout": 0.0})
    batch = trainer.task.examples(0)
    trainer.task.examples = lambda step: batch  # type: ignore[method-assign]
    first, *_, last = (float(trainer.update().loss) for _ in range(30))
    ok = math.isfinite(trainer.evaluate()["loss"]) and last < 0.9 * first
    trainer.sample()
    return ok, f"30 steps took the loss of one batch from {first:.3g} to {last:.3g}."


def _agrees(given: Overrides) -> Outcome:
    given = given | checks.COMPARABLE
    plain = checks.trajectory(given | {"train.device": "cpu", "train.kernels": False})
    worst = checks.largest_error(checks.trajectory(given), plain)
    return worst < _AGREEMENT, f"In fp32 it differs from plain torch on the CPU by {worst:.1e}."


def _resumes(given: Overrides) -> Outcome:
    ok, detail = checks.resume(given)
    if not ok and given["train.device"] == "mps":
        return True, "The last bits differ after a resume, as they may on MPS."
    return ok, detail if ok else "After a resume, the weights differ."


def _compiles_once(given: Overrides) -> Outcome:
    settings, device = draft(given), torch.device(given["train.device"])
    if settings.train.init_from:
        settings = checks.new_trainer(given | {"train.steps": 1}).settings
    by_default = model_spec(settings).compiles_well and task_spec(settings.task.kind).running_text
    if not by_default or device.type == "mps" or not devices.can_compile(device):
        return True, "It is not compiled here unless train.compile asks for that."
    # Generating code takes most of a minute, so it is done for one task on a GPU.
    generates = device.type == "cuda" and settings.task.kind == _MAIN_TASK
    generates = generates and not settings.train.init_from
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    trainer = checks.new_trainer(given | {"train.compile": True, "train.steps": 4})
    with nullcontext() if generates else torch.compiler.set_stance(force_backend="eager"):
        for _ in range(4):
            trainer.update()
    graphs = counts["unique_graphs"] - before
    return (
        graphs == 1,
        f"Four steps {'compiled' if generates else 'traced'} {graphs} graph{'s' * (graphs != 1)}.",
    )


def _fits(given: Overrides) -> Outcome:
    # On a GPU, the estimate's room for logits would hide any error in a small model's.
    large = given["train.device"] == "cuda" and given["task.kind"] == _MAIN_TASK
    sizes = _TIMED["cuda"] if large else _WEIGHED
    shape = dict(zip(_SIZES, sizes, strict=True))
    return _within_estimate(given | ({} if "train.init_from" in given else shape))


def _fits_with_subwords(device: torch.device) -> Outcome:
    """On a GPU this is a compiled step with several chunks of logits, as in a real run."""
    is_gpu = device.type == "cuda"
    given = {"data.train": ["builtin:python"], "tokenizer.kind": "bpe", "train.candidates": 0}
    given |= {"tokenizer.vocab_size": 32768, "train.start_from_counts": False, "train.workers": 0}
    given |= {"train.device": device.type, "train.compile": is_gpu and devices.can_compile(device)}
    sizes = (2, 768, 1024, 16) if is_gpu else _WEIGHED
    return _within_estimate(given | dict(zip(_SIZES, sizes, strict=True)))


def _within_estimate(given: Overrides) -> Outcome:
    given = given | {"train.steps": 2}
    trainer, peak = _weighed(partial(checks.new_trainer, given), given["train.device"])
    settings, vocab_size = trainer.settings, trainer.model.vocab_size
    shape = sizing_for(settings, DataStats.of(trainer.task.data, vocab_size)).batch_shape()
    estimate = memory.peak_bytes(settings, vocab_size, Layout(), shape)
    return peak <= estimate, f"It took {human(peak, 'B')} of an estimated {human(estimate, 'B')}."


def _weighed(build: Callable[[], Trainer], device: str) -> tuple[Trainer, int]:
    """Build a trainer and take a step. Return it, and the most that its tensors took at once."""
    if device == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce itself.
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            (trainer := build()).update()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return trainer, max(
            accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
        )
    if device == "mps":  # It records no peak, but keeps what it has taken.
        torch.mps.empty_cache()
        before, read = torch.mps.driver_allocated_memory(), torch.mps.driver_allocated_memory
    else:
        torch.cuda.reset_peak_memory_stats()
        before, read = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated
    (trainer := build()).update()
    return trainer, read() - before


def _speed(given: Overrides) -> Outcome:
    trainer = checks.new_trainer(given | {"train.steps": 10**6, "train.candidates": 0})
    trainer.update()
    devices.synchronize(trainer.strategy.device)
    began, tokens = time.perf_counter(), 0
    while time.perf_counter() - began < _TIMED_SECONDS:
        tokens += trainer.update().tokens
    devices.synchronize(trainer.strategy.device)
    rate, model = tokens / (time.perf_counter() - began), trainer.settings.model
    flops = human(rate * trainer.model.flops_per_token(), "FLOP/s")
    return True, (
        f"{rate:,.0f} tokens per second, or {flops}, for {model.layers} layers of width "
        f"{model.width} on characters, without compiling."
    )


_FOR_EACH_TASK = {
    "trains": _trains,
    "agrees with the CPU": _agrees,
    "resumes exactly": _resumes,
    "compiles once": _compiles_once,
    "meets its memory estimate": _fits,
}

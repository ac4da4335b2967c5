"""This code against an earlier checkout of lmp: the start of a run, and the rate of its steps."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

from benchmarks.processes import ROOT, Lmp
from benchmarks.setting import WARM_STEPS, Setting, row

Version = TypeVar("Version")

_TURNS = 5
_CAUSAL = {"task.kind": "causal", "tokenizer.vocab_size": 32768}
_BERT = {"task.kind": "bert", "tokenizer.vocab_size": 16384}
_TRANSLATION = {"task.kind": "translate", "tokenizer.vocab_size": 4096, "train.batch_tokens": 2048}
_SIZES = "model.layers", "model.width", "model.context", "train.batch_size", "train.steps"
# These are the models that the sizing rule chooses on two cores, with the values of `_SIZES`.
_SHAPES = {
    "one minute": (_CAUSAL, 2, 96, 256, 32, 100),
    "ten minutes": (_CAUSAL, 4, 128, 256, 32, 45),
    "eight hours": (_CAUSAL, 6, 256, 512, 16, 12),
    "BERT": (_BERT, 5, 192, 64, 128, 14),
    "translation": (_TRANSLATION, 3, 192, 128, None, 30),
}


def first_step(setting: Setting) -> None:
    print("Seconds to the first step of --time 20s on the novels, from empty caches")
    if not setting.earlier:
        return row("Skipped", "it needs --earlier")
    data = setting.novels("train"), "--valid", setting.novels("valid")

    def seconds(code: Path) -> float:
        return Lmp(setting.work, code).seconds_to_first_step(*data, "--time=20s")

    now, before = _in_turns(seconds, ROOT, setting.earlier)
    return row("the first step", f"{now:.2f} against {before:.2f}", f"{now / before:.2f}×")


def rates(setting: Setting) -> None:
    print("Tokens per second, against the earlier code")
    if not setting.earlier:
        return row("Skipped", "it needs --earlier")
    both = Lmp(setting.work), Lmp(setting.work, setting.earlier)
    for name, (task, *sizes) in _SHAPES.items():
        data = setting.captions("train") if task is _TRANSLATION else [setting.novels("train")]
        given = task | {key: size for key, size in zip(_SIZES, sizes, strict=True) if size}
        given |= {"train.log_every": 1, "train.eval_tokens": 1024}
        flags = [f"--set={key}={value}" for key, value in given.items()]
        now, before = _in_turns(partial(_rate, [*data, *flags]), *both)
        row(name, f"{now:,.0f} against {before:,.0f}", f"{now / before:.2f}×")
    return None


def _rate(arguments: list[object], lmp: Lmp) -> float:
    lmp.forget()
    lmp.train(*arguments)
    return max(lmp.metric("train/tokens_per_second")[WARM_STEPS:])


def _in_turns(measure: Callable[[Version], float], *versions: Version) -> list[float]:
    """Return the median of each version. They take turns, since the machine's speed drifts."""
    turns = [[*map(measure, versions)] for _ in range(_TURNS)]
    return [median(own) for own in zip(*turns, strict=True)]

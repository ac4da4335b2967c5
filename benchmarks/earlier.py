"""This code against an earlier checkout of lmp: the start of a run, and the rate of its steps."""

from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.processes import Lmp
from benchmarks.setting import Setting, row

_TURNS = 3
_WARM_STEPS = 2
_SIZES = "model.layers", "model.width", "model.context", "train.batch_size", "train.steps"
# The sizing rule chooses these for the novels and captions, on two cores. Each is timed for about
# four seconds. It has the task, and then the values of `_SIZES`.
_SHAPES = {
    "one minute": ("causal", 2, 96, 256, 32, 100),
    "ten minutes": ("causal", 4, 128, 256, 32, 45),
    "eight hours": ("causal", 6, 256, 512, 16, 10),
    "BERT": ("bert", 5, 192, 64, 128, 14),
    "translation": ("translate", 3, 192, 128, None, 30),
}


def first_step(setting: Setting) -> None:
    print("Seconds to the first step of --time 20s on the novels, from empty caches")
    if not setting.earlier:
        return row("Skipped", "it needs --earlier")
    data = setting.novels("train"), "--valid", setting.novels("valid")

    def seconds(lmp: Lmp) -> float:
        return Lmp(setting.work, lmp.code).seconds_to_first_step(*data, "--time=20s")

    now, before = _in_turns(seconds, Lmp(setting.work), Lmp(setting.work, setting.earlier))
    return row("the first step", f"{now:.2f} against {before:.2f}", f"{now / before:.2f}×")


def rates(setting: Setting) -> None:
    print("Tokens per second, against the earlier code")
    if not setting.earlier:
        return row("Skipped", "it needs --earlier")
    both = Lmp(setting.work), Lmp(setting.work, setting.earlier)
    for name, (task, *sizes) in _SHAPES.items():
        data = setting.captions("train") if task == "translate" else [setting.novels("train")]
        given = {key: size for key, size in zip(_SIZES, sizes, strict=True) if size}
        given |= {"tokenizer.vocab_size": 32768 if task == "causal" else 8192}
        given |= {"train.log_every": 1, "train.eval_tokens": 1024}
        flags = [f"--task={task}", *(f"--set={key}={value}" for key, value in given.items())]
        now, before = _in_turns(partial(_rate, [*data, *flags]), *both)
        row(name, f"{now:,.0f} against {before:,.0f}", f"{now / before:.2f}×")
    return None


def _rate(arguments: list[object], lmp: Lmp) -> float:
    lmp.forget()
    lmp.train(*arguments)
    return median(lmp.metric("train/tokens_per_second")[_WARM_STEPS:])


def _in_turns(measure: Callable[[Lmp], float], *versions: Lmp) -> list[float]:
    """Return the median of each version. They take turns, since the machine's speed drifts."""
    turns = [[measure(lmp) for lmp in versions] for _ in range(_TURNS)]
    return [median(own) for own in zip(*turns, strict=True)]

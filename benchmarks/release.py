"""Today's code against the release. The two take turns, so that a slow spell hits both."""

import subprocess
import tarfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import ROOT, Lmp
from benchmarks.setting import Setting, row, verdict

RELEASE = "9857f72"
_ROUNDS = 9
_RECIPE = ROOT / f"lmp/recipes/earlier/char-quick.{RELEASE}.toml"


def released_code(setting: Setting) -> Path:
    """Return a folder with the release's package, which is taken from the git history."""
    folder, archive = setting.work / RELEASE, setting.work / f"{RELEASE}.tar"
    if not folder.exists():
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "lmp"], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    return folder


def overhead(setting: Setting) -> None:
    print(f"The char-quick of {RELEASE} and --help, today and then: medians of {_ROUNDS}")
    codes, figures = [ROOT, released_code(setting)], defaultdict(lambda: defaultdict(list))
    data = setting.plays("train"), "--valid", setting.plays("valid")
    for turn in range(1 + _ROUNDS):
        for code in codes[:: (-1) ** turn]:
            lmp = Lmp(setting.work, code)
            found = {
                "Whole run (s)": lmp.train(*data, "--config", _RECIPE).seconds,
                "Tokens per second": median(lmp.metric("train/tokens_per_second")),
                "--help (ms)": 1000 * min(lmp("--help").seconds for _ in range(5)),
            }
            # In the first turn, Python compiles the modules.
            for name, value in found.items() if turn else ():
                figures[name][code].append(value)
    for name, values in figures.items():
        ours, theirs = (median(values[code]) for code in codes)
        row(name, f"{ours:,.2f}", f"the release {theirs:,.2f}", f"ratio {ours / theirs:.3f}")


def short(setting: Setting) -> None:
    print(f"Bits per byte on eltec-eng: {RELEASE} in 180 s, and today's code in a part of that")
    for seed in (1, 2, 3):
        _catch_up(setting, _novels(setting, seed), f"seed {seed}", 180, (36, 60))


def long(setting: Setting) -> None:
    print(f"Bits per byte on eltec-eng: {RELEASE} in 20 minutes, and today's code in half of that")
    _catch_up(setting, _novels(setting, 1), "seed 1", 1200, (600,))


def corpora(setting: Setting) -> None:
    print(f"Bits per byte on other text: {RELEASE}, and today's code in the same time")
    texts = {
        "Shakespeare": (setting.plays("train"), "--valid", setting.plays("valid")),
        "Chinese": (setting.corpora / "multilingual" / "zh.txt",),
        "Python": ("builtin:python",),
    }
    for seconds in (45, 180):
        for name, arguments in texts.items():
            _catch_up(setting, arguments, name, seconds, (seconds,))


def _novels(setting: Setting, seed: int) -> tuple[Any, ...]:
    return setting.novels("train"), "--valid", setting.novels("valid"), "--seed", seed


def _catch_up(
    setting: Setting, arguments: tuple[Any, ...], name: str, seconds: int, budgets: tuple[int, ...]
) -> None:
    """Give the release `seconds`, and today's code each budget until it scores as well."""
    target = _timed(Lmp(setting.work, released_code(setting)), arguments, name, seconds, None)
    for budget in budgets:
        if _timed(Lmp(setting.work), arguments, name, budget, target) <= target:
            break


def _timed(
    lmp: Lmp, arguments: tuple[Any, ...], name: str, seconds: int, target: float | None
) -> float:
    run = lmp.train(*arguments, "--time", f"{seconds}s")
    bits, model = lmp.score()["bits_per_byte"], run.result["settings"]["model"]
    row(
        f"{name}, {'today' if target else RELEASE}, {seconds} s",
        f"{run.seconds:.1f} s ({run.seconds / seconds - 1:+.0%})",
        f"{model['layers']} × {model['width']} with {run.result['vocab_size']:,} tokens",
        f"{bits:.4f} {verdict(bits, target) if target else ''}".strip(),
        peak_bytes=run.peak_bytes,
    )
    return bits

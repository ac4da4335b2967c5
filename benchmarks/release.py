"""Today's code against the release. The two take turns, so that a slow spell hits both."""

import subprocess
import tarfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.processes import ROOT, Lmp
from benchmarks.setting import Setting, row

RELEASE = "9857f72"
_ROUNDS = 9


def released_code(setting: Setting) -> Path:
    """Return a folder with the release's package, which is taken from the git history."""
    folder, archive = setting.work / RELEASE, setting.work / f"{RELEASE}.tar"
    if not folder.exists():
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "lmp"], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    return folder


def overhead(setting: Setting) -> None:
    print(f"char-quick and --help against {RELEASE}: medians of {_ROUNDS}")
    codes, figures = [ROOT, released_code(setting)], defaultdict(lambda: defaultdict(list))
    data = setting.plays("train"), "--valid", setting.plays("valid")
    for turn in range(1 + _ROUNDS):
        for code in codes[:: (-1) ** turn]:
            lmp = Lmp(setting.work, code)
            found = {
                "Whole run (s)": lmp.train(*data, "--recipe", "char-quick").seconds,
                "Tokens per second": median(lmp.metric("train/tokens_per_second")),
                "--help (ms)": 1000 * min(lmp("--help").seconds for _ in range(5)),
            }
            # In the first turn, Python compiles the modules.
            for name, value in found.items() if turn else ():
                figures[name][code].append(value)
    for name, values in figures.items():
        ours, theirs = (median(values[code]) for code in codes)
        row(name, f"{ours:,.2f}", f"the release {theirs:,.2f}", f"ratio {ours / theirs:.3f}")

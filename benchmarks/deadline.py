"""How well `--time` is kept: on a busy machine, and on a corpus far too large for the time."""

import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks.processes import Lmp
from benchmarks.setting import Setting, documents, row

# Each run has a task, its seconds, and the half of them in which another process is busy, if any.
_RUNS = [
    ("causal", 30, None),
    ("bert", 30, "second"),
    ("chat", 30, "first"),
    ("translate", 45, None),
    ("chat", 60, None),
    ("translate", 60, "second"),
    ("causal", 90, "first"),
    ("bert", 120, None),
    ("translate", 180, None),
    ("causal", 600, "second"),
]
_SPIN = "import time; time.sleep({}); end = time.time() + {}\nwhile time.time() < end: pass"
_LARGE_BYTES = 2 * 10**9


@contextmanager
def busy_process(start: float, seconds: float) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _SPIN.format(start, seconds)]) as process:
        try:
            yield
        finally:
            process.kill()


def deadlines(setting: Setting) -> None:
    print("The whole process, from empty caches")
    tasks = {
        "causal": [setting.novels("train")],
        "bert": [setting.novels("valid")],
        "translate": setting.captions("train"),
        "chat": [setting.corpora / "topical-chat" / "train.jsonl.gz"],
    }
    for task, seconds, half in _RUNS:
        with busy_process(seconds / 2 * (half == "second"), seconds / 2 * bool(half)):
            run = Lmp(setting.work).train(*tasks[task], f"--task={task}", f"--time={seconds}s")
        load = f"busy {half} half" if half else "idle"
        figures = f"{run.seconds:.1f} s", f"{run.seconds / seconds - 1:+.1%}"
        row(f"{task}, {seconds} s, {load}", *figures)


def sharing(setting: Setting) -> None:
    print("Tokens per second beside one busy process")
    lmp = Lmp(setting.work)
    for kernels in ("true", "false"):
        rates, weights = [], set()
        for seconds in (0, 3600):
            lmp.forget()
            with busy_process(0, seconds):
                given = "--tokens=1M", "--set=train.log_every=20", f"--set=train.kernels={kernels}"
                lmp.train(setting.novels("valid"), *given)
            rates.append(median(lmp.metric("train/tokens_per_second")))
            weights.add(max(lmp.folder.glob("run/checkpoints/*/model.safetensors")).read_bytes())
        same = "the same bits" if len(weights) == 1 else "OTHER BITS"
        row(f"train.kernels={kernels}", f"{rates[1] / rates[0]:.0%} of the idle rate", same)


def large(setting: Setting) -> None:
    """The large text has the novels' chapters again and again, each time in another order."""
    print("--time 60s on raw text")
    chapters = documents(setting.novels("train"))
    for size in (sum(map(len, chapters)), _LARGE_BYTES):
        with (path := setting.work / "large.txt").open("w") as file:
            while file.tell() < size:
                file.writelines(random.Random(file.tell()).sample(chapters, len(chapters)))
        lmp = Lmp(setting.work)
        run = lmp.train(path, "--valid", setting.novels("valid"), "--time=60s")
        figures = f"{run.seconds:.1f} s", f"{lmp.score()['bits_per_byte']:.3f} bits per byte"
        row(f"{path.stat().st_size / 1e6:,.0f} MB", *figures, peak_bytes=run.peak_bytes)
        path.unlink()

"""How `train-ddp` scales on a CPU: speed, memory and traffic.

    python -m benchmarks.scaling CORPUS [--only speed|memory|traffic]

The speed needs two idle cores, and the traffic a quiet loopback interface.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

Settings = dict[str, object]

COMMON: Settings = {"model.dropout": 0, "train.eval_tokens": 256, "train.device": "cpu"}
COMMON |= {"tokenizer.vocab_size": 2048, "data.max_bytes": 2_000_000, "train.log_every": 1}
COMMON |= {"train.eval_every": 1000, "train.save_every": 1000}
SMALL: Settings = {"model.layers": 4, "model.width": 256, "model.context": 256}
LARGE: Settings = {"model.layers": 13, "model.width": 768, "model.context": 64}
# A step is 240 GFLOP, so these take about two minutes on cores of 75 GFLOP/s.
SPEED_ROUNDS, SPEED_STEPS, WARMUP_STEPS = 2, 6, 1


def layout(processes: int, strategy: str) -> list[str]:
    return ["train-ddp", "--nproc", str(processes), "--strategy", strategy]


class Run:
    """One finished command with one thread a process, and what it used."""

    def __init__(
        self, corpus: Path, command: list[str], settings: Settings, *, watch_memory: bool = False
    ) -> None:
        arguments = [sys.executable, "-m", "lmp", *command, str(corpus), "--name", "run", "--json"]
        arguments += [f"--set={key}={value}" for key, value in (COMMON | settings).items()]
        with tempfile.TemporaryDirectory() as exp, tempfile.TemporaryFile("w+") as errors:
            environment = os.environ | {"LMP_EXP_DIR": exp, "OMP_NUM_THREADS": "1"}
            before = _loopback_bytes()
            with psutil.Popen(
                arguments, env=environment, stdout=subprocess.PIPE, stderr=errors
            ) as process:
                # Watching takes time from a job that fills every core, and none from the other.
                self.peak_bytes = _largest_peak(process) if watch_memory else 0
                output = process.stdout.read()
            self.sent_bytes = _loopback_bytes() - before
            if process.returncode:
                errors.seek(0)
                sys.exit(errors.read())
            self.result = json.loads(output)
            self.parameters, trained = self.result["parameters"], self.result["step"]
            lines = Path(exp, "run/metrics.jsonl").read_text().splitlines() if trained else []
        self.speeds = [json.loads(line)["train/tokens_per_second"] for line in lines]


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def _largest_peak(process: psutil.Popen) -> int:
    """The most resident memory of any one process of the job, as the kernel has recorded it."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for member in (process, *process.children(recursive=True)):
                for line in Path(f"/proc/{member.pid}/status").read_text().splitlines():
                    if line.startswith("VmHWM"):
                        peak = max(peak, 1024 * int(line.split()[1]))
        time.sleep(0.2)
    return peak


def speed(corpus: Path) -> None:
    settings = SMALL | {"train.batch_size": 32, "train.steps": SPEED_STEPS}
    halves = [settings | {"train.batch_size": 16}] * 2
    one, two, apart = [], [], []
    # In turns, so that a slow spell of the machine falls on all.
    for _ in range(SPEED_ROUNDS):
        one += (run := Run(corpus, ["train"], settings)).speeds[WARMUP_STEPS:]
        two += Run(corpus, layout(2, "ddp"), settings).speeds[WARMUP_STEPS:]
        # What the cores give when nothing is exchanged.
        with ThreadPoolExecutor() as pool:
            pair = [other.speeds for other in pool.map(partial(Run, corpus, ["train"]), halves)]
        apart += [2 * min(step) for step in zip(*pair, strict=True)][WARMUP_STEPS:]
    print(f"Speed: {run.parameters:,} parameters, 8,192 tokens a step, one thread a process")
    rows = {"one process": one, "ddp, two processes": two, "two unrelated runs": apart}
    for name, speeds in rows.items():
        figures = (
            f"{pick.__name__} {pick(speeds):,.0f} tokens/s ({pick(speeds) / pick(one):.2f}×)"
            for pick in (statistics.median, max)
        )
        print(f"  {name:<24}{', '.join(figures)}")


def memory(corpus: Path) -> None:
    # Muon's iteration would take most of the time here, and AdamW has the larger state.
    settings = LARGE | {"optim.kind": "adamw", "train.batch_size": 8, "train.steps": 2}
    settings |= {"train.micro_batch_size": 1, "train.kernels": False}
    commands = {"one process": ["train"], "pipeline, 2 processes": layout(2, "pipeline")}
    commands |= {f"fsdp, {count} processes": layout(count, "fsdp") for count in (2, 4)}
    for number, (name, command) in enumerate(commands.items()):
        run = Run(corpus, command, settings, watch_memory=True)
        if number == 0:
            print(f"Peak memory of the largest process: {run.parameters:,} parameters, AdamW")
        estimate = Run(corpus, [*command, "--dry-run"], settings).result["peak_memory_bytes"]
        print(f"  {name:<24}{run.peak_bytes / 1e6:>7,.0f} MB, estimated {estimate / 1e6:,.0f} MB")


def traffic(corpus: Path) -> None:
    """From the difference of two runs, so that starting, scoring and saving cancel out."""
    settings, extra_steps = SMALL | {"train.batch_size": 2}, 4
    print("Sent in a step by two processes together: 512 tokens, width 256, Muon")
    for strategy in ("ddp", "fsdp", "pipeline"):
        short, long = (
            Run(corpus, layout(2, strategy), settings | {"train.steps": steps})
            for steps in (1, 1 + extra_steps)
        )
        sent = (long.sent_bytes - short.sent_bytes) / extra_steps
        if strategy == "pipeline":
            relative = f"{sent / 512 / 256:.1f} bytes for each token and unit of width"
        else:
            relative = f"{sent / long.parameters:.1f} bytes a parameter"
        print(f"  {strategy:<24}{sent / 1e6:>10.2f} MB, {relative}")


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, traffic)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a file or folder of text, 1 MB or more")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.corpus)


if __name__ == "__main__":
    main()

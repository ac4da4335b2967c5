"""Kill a run again and again, and check that it ends on the weights of an unbroken one.

    python -m scripts.soak TEXT [--kills 100] [--seed 0] [--large] [--stashing] [--timed]

The first kills fall anywhere in the start-up, with a cold cache. The others come at a random moment
of training, and every other one waits for a save to be under way.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

STEPS_PER_KILL = 20
SETTINGS = {
    "model.layers": 2,
    "model.width": 64,
    "model.context": 32,
    "model.dropout": 0.1,
    "train.batch_size": 8,
    "train.average_ratio": 0.5,
    "train.eval_tokens": 1024,
    "train.log_every": 1,
    "train.save_every": 3,
    "train.eval_every": 20,
}
# Checkpoints of this model are written in the background, and a worker builds its batches.
LARGE = {"model.width": 384, "model.context": 8, "optim.kind": "adamw", "train.workers": 1}
STASHING = {"train.weight_stashing": "true", "train.micro_batch_size": 4}
PIPELINE = ["train-ddp", "--nproc=2", "--strategy=pipeline"]


class Run:
    def __init__(self, train: list[str], root: Path) -> None:
        """`train` is the command, with its arguments."""
        self.folder = root / "run"
        self._env = os.environ | {"LMP_EXP_DIR": str(root), "LMP_CACHE_DIR": str(root / "cache")}
        self._command = [sys.executable, "-m", "lmp", *train, "--name", "run"]

    def until(self, moment: Callable[[], bool]) -> bool:
        """Train until `moment`, and say whether it came before the end."""
        with tempfile.TemporaryFile("w+") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            process = subprocess.Popen(self._command, env=self._env, **options)
            try:
                while process.poll() is None and not moment():
                    time.sleep(0.0005)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            if process.wait() not in (0, -signal.SIGKILL):
                output.seek(0)
                raise click.ClickException(f"The run failed:\n{output.read()}")
        return process.returncode != 0

    def saved_step(self) -> int:
        return max((int(path.name[5:]) for path in self._entries("step-*")), default=0)

    def unfinished_saves(self) -> set[Path]:
        return set(self._entries("*")) - set(self._entries("step-*"))

    def outcome(self) -> tuple[dict[str, bytes], list[dict]]:
        """The last checkpoint's tensors, and every logged value that is not a speed."""
        last = max(self._entries("step-*"))
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        values = [{k: v for k, v in row.items() if "second" not in k} for row in rows]
        return {path.name: path.read_bytes() for path in last.glob("*.safetensors")}, values

    def _entries(self, pattern: str) -> list[Path]:
        return sorted((self.folder / "checkpoints").glob(pattern))


def after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() >= end


def in_training(run: Run, delay: float, in_save: bool) -> Callable[[], bool]:
    """`delay` after the next checkpoint, or in the first save after that."""
    start, waited = run.saved_step(), None

    def moment() -> bool:
        nonlocal waited
        if not waited and run.saved_step() > start:
            waited = after(delay)
        return bool(waited and waited() and (run.unfinished_saves() or not in_save))

    return moment


@click.command(help=__doc__)
@click.argument("text")
@click.option("--kills", type=click.IntRange(1), default=100)
@click.option("--seed", type=int, default=0)
@click.option("--large", is_flag=True, help="Use a model that is saved in the background.")
@click.option("--stashing", is_flag=True, help="Use a pipeline of two stages, never flushed.")
@click.option("--timed", is_flag=True, help="Give --time, and compare with a run from its config.")
def main(text: str, kills: int, seed: int, large: bool, stashing: bool, timed: bool) -> None:
    settings = SETTINGS | (LARGE if large else {}) | (STASHING if stashing else {})
    draw, steps = random.Random(seed), STEPS_PER_KILL * (kills + 2)
    command = PIPELINE if stashing else ["train"]
    train = [*command, text, *(f"--set={key}={value}" for key, value in settings.items())]
    budget = f"--time={kills + 10}s" if timed else f"--steps={steps}"
    with tempfile.TemporaryDirectory() as work:
        new_run = partial(Run, [*train, f"--steps={steps}"])
        whole, broken = new_run(Path(work, "whole")), Run([*train, budget], Path(work, "broken"))
        began = time.monotonic()
        whole.until(whole.saved_step)
        start_up = time.monotonic() - began
        whole = new_run(Path(work, "unbroken"))
        whole.until(lambda: False)
        step_seconds = max(0.001, (time.monotonic() - began - 2 * start_up) / steps)
        # A timed run needs about a second to find that its plan is off.
        longest_delay = 1.5 if timed else 8 * step_seconds

        done = torn = 0
        for kill in range(kills):
            if kill < max(1, kills // 8):
                moment = after(draw.uniform(0.3, 0.95) * start_up)
            else:
                moment = in_training(broken, draw.uniform(0, longest_delay), kill % 2 == 1)
            done += broken.until(moment)
            torn += bool(broken.unfinished_saves())
        print(f"Killed {done} times, {torn} of them in a save, by step {broken.saved_step()}.")
        broken.until(lambda: False)
        if timed:
            config = broken.folder / "config.toml"
            plans = tomllib.loads(config.read_text())["train"]["earlier_plans"]
            print(f"It planned again {len(plans)} times.")
            whole = Run([*command, f"--config={config}"], Path(work, "repeated"))
            whole.until(lambda: False)
        if broken.outcome() != whole.outcome():
            raise click.ClickException("The run ended differently from the unbroken one.")
        last = broken.saved_step()
        print(f"At step {last}, weights, optimizer, average and metrics equal the unbroken run's.")


if __name__ == "__main__":
    main()

"""What many tests need: a little text, a tiny model, and ways to run and stop the commands."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from safetensors.torch import load_file

from lmp.cli import lmp
from lmp.training.trainer import Trainer

TINY = {
    "tokenizer.kind": "char",
    "model.layers": 2,
    "model.width": 32,
    "model.context": 16,
    "model.dropout": 0.0,
    "train.batch_size": 4,
    "train.steps": 6,
    "train.device": "cpu",
    "train.precision": "fp32",
    "train.log_every": 1,
    "train.eval_tokens": 256,
}
# A run whose decay takes all its steps keeps no checkpoint for the start of that.
ONE_CHECKPOINT = {"schedule.decay_ratio": 1.0}


def prose(sentences, seed=0):
    """Text with enough pattern for a tiny model to learn."""
    draw = random.Random(seed).choice
    who = ["The cat", "A dog", "My aunt", "That naïve robot", "Old Tom", "Every sailor"]
    does = ["sees", "paints", "follows", "forgets", "counts", "admires"]
    what = ["the moon", "a red door", "seven ships", "the café", "her letters", "nothing"]
    ends = [". ", ". ", "! ", ".\n"]
    return "".join(f"{draw(who)} {draw(does)} {draw(what)}{draw(ends)}" for _ in range(sentences))


def flags(settings=None):
    """`--set` for TINY with `settings` over it. None leaves a key out."""
    merged = TINY | (settings or {})
    return [f"--set={key}={json.dumps(v)}" for key, v in merged.items() if v is not None]


def run(*arguments, status=0, stdin=None):
    """Run a command in this process, and check its exit status."""
    result = CliRunner().invoke(lmp, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def train(text, name, settings=None, *more, status=0):
    return run("train", text, "--name", name, *flags(settings), *more, status=status)


def spawn(*arguments, **options):
    """Start a command in a process of its own."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-m", "lmp", *map(str, arguments)], **options)


@contextmanager
def after_step(step, action):
    """Call `action(trainer)` as soon as update `step` is done."""
    update = Trainer.update

    def update_and_act(trainer):
        result = update(trainer)
        if result.step == step:
            action(trainer)
        return result

    with mock.patch.object(Trainer, "update", update_and_act):
        yield


def interrupted_at(step, number=signal.SIGINT):
    return after_step(step, lambda _: os.kill(os.getpid(), number))


def folder(name):
    return Path(os.environ["LMP_EXP_DIR"], name)


def checkpoints(name):
    return sorted((folder(name) / "checkpoints").glob("step-[0-9]*"))


def kept_steps(name):
    return [int(path.name.removeprefix("step-")) for path in checkpoints(name)]


def weight_bytes(name):
    return (checkpoints(name)[-1] / "model.safetensors").read_bytes()


def weights(name, index=-1, part="model"):
    found = load_file(checkpoints(name)[index] / f"{part}.safetensors")
    frozen = folder(name) / "checkpoints" / "frozen.safetensors"
    return found | load_file(frozen) if part == "model" and frozen.exists() else found


def metrics(name, tag):
    lines = map(json.loads, (folder(name) / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[tag]) for line in lines if tag in line]


def values(name, tag):
    return [value for _, value in metrics(name, tag)]


def snapshot(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}

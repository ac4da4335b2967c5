import json
import resource
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from lmp.hardware import devices
from lmp.training.trainer import Trainer
from tests.support import (
    ONE_CHECKPOINT,
    after_step,
    checkpoints,
    flags,
    folder,
    interrupted_at,
    kept_steps,
    run,
    run_json,
    snapshot,
    spawn,
    train,
    values,
    weight_bytes,
    weights,
)

pytestmark = pytest.mark.usefixtures("exp")

SAVING = {"train.save_every": 2}


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def change_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def lose_a_tensor(path):
    save_file(dict(list(weights("run").items())[1:]), path)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", cut_short),
        ("model.safetensors", change_a_byte),
        ("model.safetensors", lose_a_tensor),
        ("optimizer.safetensors", change_a_byte),
        ("optimizer.safetensors", lambda path: path.unlink()),
        ("state.json", cut_short),
        ("state.json", change_a_byte),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(text, file, damage):
    train(text, "whole", SAVING)
    with interrupted_at(4):
        train(text, "run", SAVING, status=130)
    damage(checkpoints("run")[-1] / file)
    result = train(text, "run", SAVING)
    assert "damaged" in result.stderr
    assert "Resuming at step 2" in result.stderr
    assert weight_bytes("run") == weight_bytes("whole")
    assert values("run", "train/loss") == values("whole", "train/loss")


def test_with_no_sound_checkpoint_nothing_runs_or_is_deleted(text):
    train(text, "run", ONE_CHECKPOINT)
    change_a_byte(checkpoints("run")[-1] / "model.safetensors")
    before = snapshot(folder("run"))
    for command in (["train", "--name"], ["eval"], ["generate"]):
        assert "No intact checkpoint" in run(*command, "run", status=2).stderr
    assert snapshot(folder("run")) == before


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [100, 60_000])
def test_a_full_disk_costs_no_checkpoint(text, size):
    train(text, "whole", SAVING)
    with interrupted_at(2):
        train(text, "run", SAVING, status=130)
    before = snapshot(folder("run") / "checkpoints")
    with files_limited_to(size):
        result = train(text, "run", SAVING, status=1)
    assert f"Could not write {folder('run')}" in result.stderr
    assert snapshot(folder("run") / "checkpoints") == before
    train(text, "run", SAVING)
    assert weight_bytes("run") == weight_bytes("whole")


def test_a_second_trainer_is_refused_and_a_dead_one_blocks_nobody(text):
    endless = {"train.steps": 10**6}
    with spawn("train", text, "--name", "run", *flags(endless)) as first:
        try:
            next(line for line in first.stderr if line.startswith("Device"))
            assert "in use" in train(text, "run", endless, status=2).stderr
        finally:
            first.send_signal(signal.SIGKILL)
    with interrupted_at(1):
        train(text, "run", endless, status=130)


@pytest.mark.parametrize("log_every", [1, 100])
def test_divergence_names_the_step_and_is_never_saved(text, log_every):
    def poison(trainer):
        trainer.weights["final_norm"].data[0] = torch.inf

    with after_step(3, poison):
        result = train(text, "run", {"train.log_every": log_every} | SAVING, status=1)
    assert "diverged at step 4" in result.stderr
    assert kept_steps("run") == [2]
    with after_step(4, poison):
        assert "final_norm" in train(text, "run", SAVING, status=1).stderr
    assert kept_steps("run") == [2]


def test_fp16_overflow_lowers_the_scale_and_loses_no_step(text, monkeypatch):
    forward_backward = Trainer._forward_backward

    def overflowing(self, examples, scales):
        sums = forward_backward(self, examples, scales)
        if scales["loss"] * 64 > 1024:
            self.weights["final_norm"].grad[0] = torch.inf
        return sums

    train(text, "fp32")
    monkeypatch.setattr(Trainer, "_forward_backward", overflowing)
    train(text, "fp16", {"train.precision": "fp16"})
    state = json.loads((checkpoints("fp16")[-1] / "state.json").read_text())
    assert state["progress"]["loss_scale"] == 1024
    for tag in ("train/loss", "train/grad_norm"):
        assert values("fp16", tag) == pytest.approx(values("fp32", tag), rel=0.02)


def test_little_memory_means_smaller_micro_batches_then_a_refusal(text, monkeypatch):
    def micro_batch(memory):
        monkeypatch.setattr(devices, "memory", lambda device: memory)
        result = run_json("train", text, "--dry-run", *flags({"train.batch_size": 512}))
        return result["settings"]["train"]["micro_batch_size"]

    assert micro_batch(10**10) == 512 > micro_batch(45 * 10**6) >= 1
    monkeypatch.undo()
    for huge in (
        {"model.width": 2**20},
        {"model.layers": 999, "model.width": 8192},
        {"model.context": 10**9},
    ):
        assert "B of memory" in run("train", text, "--dry-run", *flags(huge), status=2).stderr


@pytest.mark.parametrize("content", ["", " \n\n", "a"])
def test_too_little_text_is_refused(tmp_path, content):
    (tmp_path / "little.txt").write_text(content)
    assert "few" in run("train", tmp_path / "little.txt", "--name", "run", status=2).stderr
    assert not folder("run").exists()


def test_less_than_one_context_trains(tmp_path):
    (tmp_path / "little.txt").write_text("To be, or not to be: that is the question.")
    assert run_json("train", tmp_path / "little.txt", "--name", "own")["step"] > 0
    train(tmp_path / "little.txt", "long", {"model.context": 256})
    assert kept_steps("long")[-1] == 6


@pytest.mark.parametrize(
    "file", ["multilingual/zh.txt", "multilingual/ru.txt", "emoji/emoji-test.txt"]
)
def test_any_script_trains_with_a_budget_alone(corpora, file):
    result = run_json("train", corpora / file, "--steps", 20)
    assert result["scores"]["perplexity"] < result["vocab_size"] * 0.7

"""A frozen tensor keeps its type, has no gradient or optimizer state, and is stored once."""

import pytest
import torch
from safetensors.torch import load_file

import lmp
from tests.distributed.support import EACH_STRATEGY, assert_close, train_in
from tests.support import (
    after_step,
    checkpoints,
    folder,
    interrupted_at,
    run,
    run_json,
    train,
    values,
    weight_bytes,
    weights,
)

PLUG_IN = """
import torch
from lmp import plugin

@plugin.register("half_frozen")
class HalfFrozen(plugin.FeedForward):
    def __init__(self, settings):
        super().__init__(settings)
        self.gate_up.to(torch.bfloat16).requires_grad_(False)

    def forward(self, x):
        gate, up = (x @ self.gate_up.weight.to(x.dtype).T).chunk(2, -1)
        return self.out(gate.sigmoid() * up)
"""
SETTINGS = {"model.kind": "half_frozen", "model.layers": 2, "optim.embedding_lr_scale": 0}
SETTINGS |= {"train.save_every": 2, "train.average_ratio": 0.5, "train.eval_tokens": 0}
FROZEN = {"embedding", "blocks.0.gate_up", "blocks.1.gate_up"}


@pytest.fixture
def plug_in(tmp_path):
    (path := tmp_path / "half_frozen.py").write_text(PLUG_IN)
    return "--plugin", path


def frozen_file(name):
    return folder(name) / "checkpoints" / "frozen.safetensors"


def assert_stored_once(name):
    frozen = load_file(frozen_file(name))
    assert frozen.keys() == FROZEN
    assert frozen["blocks.0.gate_up"].dtype == torch.bfloat16
    for file in (file for step in checkpoints(name) for file in step.glob("*.safetensors")):
        assert not [key for key in load_file(file) if key.startswith(tuple(FROZEN))]


def test_it_is_not_trained_and_the_run_resumes_exactly(text, plug_in):
    def look(trainer):
        live = trainer.model.weights()
        assert {name for name, value in live.items() if value.grad is None} == FROZEN
        seen.update({name: live[name].clone() for name in FROZEN})

    seen = {}
    with after_step(6, look):
        train(text, "whole", SETTINGS, *plug_in)
    assert_stored_once("whole")
    torch.testing.assert_close(load_file(frozen_file("whole")), seen, atol=0, rtol=0)

    with interrupted_at(3):
        train(text, "stopped", SETTINGS, *plug_in, status=130)
    written = frozen_file("stopped").stat().st_mtime_ns
    run("train", "--name", "stopped")
    assert frozen_file("stopped").stat().st_mtime_ns == written
    assert weight_bytes("stopped") == weight_bytes("whole")
    run("verify", "stopped")
    run("clean", "stopped")
    assert run_json("eval", "stopped")["loss"] == pytest.approx(values("whole", "valid/loss")[-1])
    assert lmp.load("whole:average").module.blocks[0].feed_forward.gate_up.weight.itemsize == 2


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_every_strategy_treats_it_alike(text, plug_in, layout):
    train(text, "one", SETTINGS, *plug_in)
    train_in(layout, text, "many", SETTINGS, *plug_in)
    assert_close("many", "one", 1e-4)
    assert frozen_file("many").read_bytes() == frozen_file("one").read_bytes()
    assert_stored_once("many")


def test_a_branch_may_thaw_it_and_damage_is_named(text):
    train(text, "cold", {"optim.embedding_lr_scale": 0})
    thawed = "--set", "optim.embedding_lr_scale=1"
    run("train", "--branch-from", "cold", "--steps", 9, "--name", "warm", *thawed)
    assert not frozen_file("warm").exists()
    assert not torch.equal(weights("warm")["embedding"], weights("cold")["embedding"])
    content = frozen_file("cold").read_bytes()
    frozen_file("cold").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "frozen.safetensors is missing or damaged" in run("eval", "cold", status=2).stderr
    train(text, "cold", None, "--replace")
    assert not frozen_file("cold").exists()

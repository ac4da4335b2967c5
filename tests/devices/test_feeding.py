"""Batches are built ahead, and checkpoints written behind, without changing a run."""

import json
import multiprocessing
import os
import signal
import threading

import psutil
import pytest
import torch

from lmp.experiment.checkpoints import Checkpoints
from lmp.training import checkpoint
from tests.distributed.support import LAYOUTS, assert_close
from tests.support import (
    after_step,
    checkpoints,
    flags,
    interrupted_at,
    kept_steps,
    run,
    train,
    weight_bytes,
)
from tests.tasks.support import train_case

SAVING = {"train.save_every": 2, "train.average_ratio": 0.5, "train.keep": 9}


@pytest.mark.parametrize("case", ["sampled", "electra", "translate"])
def test_workers_change_no_bit_and_leave_no_process(data, case):
    settings, before = {"train.eval_every": 2, "train.micro_batch_size": 3}, children()
    train_case(data, case, "alone", settings)
    seen = []
    with after_step(2, lambda _: seen.extend(children() - before)), interrupted_at(3):
        train_case(data, case, "ahead", settings | {"train.workers": 2}, status=130)
    train_case(data, case, "ahead", settings | {"train.workers": 1})
    assert weight_bytes("ahead") == weight_bytes("alone")
    assert len(seen) == 2
    assert not any(worker.is_running() for worker in seen)


def children():
    return {
        child
        for child in psutil.Process().children()
        if "python" in child.name() or "pytest" in child.name()
    }


def test_each_rank_of_a_pipeline_has_workers_of_its_own(data):
    train_case(data, "bert", "one")
    command = ("train-ddp", *LAYOUTS["pipeline-2"])
    train_case(data, "bert", "many", {"train.workers": 1}, command=command)
    assert_close("many", "one", 1e-4)


def test_the_runs_of_a_sweep_can_have_workers_as_they_do_on_a_gpu(text):
    run("sweep", text, "--name=grid", "--seeds=1", *flags({"train.workers": 1}))
    (row,) = json.loads(run("sweep", "--name=grid", "--json").stdout)
    assert kept_steps(row["runs"][0])[-1] == 6


def test_a_daemon_builds_its_own_batches(text, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    train(text, "run", {"train.workers": 1})
    assert kept_steps("run")[-1] == 6


def test_a_dead_worker_is_named(text):
    before = children()
    with after_step(2, lambda _: os.kill((children() - before).pop().pid, signal.SIGKILL)):
        errors = train(text, "run", {"train.workers": 1, "train.steps": 50}, status=1).stderr
    assert "train.workers=0" in errors


@pytest.fixture
def in_background(monkeypatch):
    monkeypatch.setattr(checkpoint, "BACKGROUND_BYTES", 0)


def test_a_checkpoint_holds_its_own_step_though_training_has_gone_on(text, monkeypatch):
    train(text, "blocking", SAVING)
    save, went_on, waited = Checkpoints.save, threading.Event(), []

    def slow_save(self, state, *rest):
        if state.step == 2:
            waited.append(went_on.wait(60))
        save(self, state, *rest)

    monkeypatch.setattr(checkpoint, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(Checkpoints, "save", slow_save)
    with after_step(4, lambda _: went_on.set()):
        train(text, "behind", SAVING | {"schedule.decay_ratio": 0.65})
    assert waited == [True]
    assert kept_steps("behind") == kept_steps("blocking")
    for ours, theirs in zip(checkpoints("behind"), checkpoints("blocking"), strict=True):
        for file in theirs.glob("*.safetensors"):
            assert (ours / file.name).read_bytes() == file.read_bytes()


@pytest.mark.usefixtures("in_background")
def test_a_failed_write_ends_the_run_and_keeps_the_earlier_checkpoint(text, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    with (
        after_step(3, lambda _: None),
        after_step(
            5, lambda _: monkeypatch.setattr("lmp.experiment.checkpoints.write_tensors", fail)
        ),
    ):
        errors = train(text, "run", SAVING | {"train.steps": 40}, status=1).stderr
    assert "No space left" in errors
    assert kept_steps("run")[-1] in (2, 4)


@pytest.mark.usefixtures("in_background")
def test_weights_that_are_not_finite_are_never_stored(text):
    def poison(trainer):
        next(iter(trainer.optimizer.state.values())).fill_(torch.nan)

    with after_step(4, poison):
        assert "diverged" in train(text, "run", SAVING, status=1).stderr
    assert kept_steps("run") == [2]

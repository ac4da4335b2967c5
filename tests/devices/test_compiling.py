"""What Dynamo compiles, and when. A backend that only counts needs no compiler."""

import gc
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from lmp.api import training
from lmp.hardware import devices
from lmp.training.trainer import Trainer
from tests.distributed.support import assert_close, train_in
from tests.support import folder, interrupted_at, train, weight_bytes
from tests.tasks.support import CASES, train_case

COMPILED = {"train.compile": True, "model.layers": 1, "train.steps": 5, "train.eval_every": 2}
TRANSFORMERS = [case for case, own in CASES.items() if "model.kind" not in own]


@contextmanager
def counting(backend=None):
    """Yield a list that gets, for each graph compiled, how many steps had been begun by then."""
    graphs, steps, update = [], [], Trainer.update

    def count(graph, _):
        graphs.append(len(steps))
        return graph.forward

    def counted_update(trainer):
        steps.append(trainer.state.step)
        return update(trainer)

    torch.compiler.reset()
    with (
        mock.patch.object(torch, "compile", partial(torch.compile, backend=backend or count)),
        mock.patch.object(devices, "can_compile", lambda device: True),
        mock.patch.object(Trainer, "update", counted_update),
    ):
        yield graphs
    torch.compiler.reset()


@pytest.mark.parametrize("case", TRANSFORMERS)
def test_every_task_is_one_graph_compiled_in_the_first_step(data, case):
    with counting() as graphs:
        train_case(data, case, "run", COMPILED)
    assert graphs == [1]


def test_compiled_bert_resumes_on_the_same_graph(data):
    settings = COMPILED | {"task.short_ratio": 0.9, "model.dropout": 0.1}
    with counting():
        train_case(data, "bert", "whole", settings)
    with counting(), interrupted_at(3):
        train_case(data, "bert", "broken", settings, status=130)
    with counting() as graphs:
        train_case(data, "bert", "broken", settings)
    assert graphs == [1]
    assert weight_bytes("broken") == weight_bytes("whole")


def test_a_time_budget_compiles_only_the_model_that_it_keeps(text):
    open_sizes = dict.fromkeys(["model.layers", "model.width", "model.dropout", "train.steps"])
    with counting() as graphs, interrupted_at(3):
        train(text, "run", open_sizes | {"train.compile": True}, "--time", "20s", status=130)
    assert len(graphs) == 1
    gc.collect()
    assert not [found for found in gc.get_objects() if type(found) is Trainer]


def work_with_a_counter(*arguments):
    with counting() as graphs:
        result = training._work(*arguments)
    assert set(graphs) == {1}
    return result


def test_compiled_electra_trains_on_several_processes(data, monkeypatch):
    settings = COMPILED | {"optim.kind": "sgd", "optim.lr": 0.05}
    train_case(data, "electra", "one", settings | {"train.compile": False, "train.kernels": False})
    monkeypatch.setattr(training, "_work", work_with_a_counter)
    train_case(data, "electra", "two", settings, command=("train-ddp", "--nproc", 2))
    assert_close("two", "one", 1e-4)


def test_a_broken_compiler_leaves_the_run_eager(text):
    def broken(graph, inputs):
        raise OSError("cannot find -lcuda")

    train(text, "eager", {"train.compile": False})
    with counting(broken):
        errors = train(text, "run", {"train.compile": True}).stderr
    assert "could not be compiled" in errors
    assert "cannot find -lcuda" in errors
    assert "compile = false" in (folder("run") / "config.toml").read_text()
    assert_close("run", "eager", 1e-4)


def work_in_two_graphs(*arguments):
    with counting() as graphs:
        result = training._work(*arguments)
    assert graphs == [1, 1], graphs
    return result


def test_ddp_compiles_a_large_block_whole(text, monkeypatch):
    monkeypatch.setattr(training, "_work", work_in_two_graphs)
    train_in("ddp-1", text, "run", COMPILED | {"model.width": 256, "model.layers": 2})

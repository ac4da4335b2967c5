"""The checks that every task and every model must pass."""

from unittest import mock

import pytest

from lmp import kernels
from lmp.tasks.spec import task_spec
from tests.distributed.support import assert_close
from tests.support import folder, interrupted_at, metrics, run, run_json, values, weight_bytes
from tests.tasks.support import CASES, train_case

pytestmark = pytest.mark.usefixtures("exp")
each_case = pytest.mark.parametrize("case", CASES)


@each_case
def test_one_batch_is_learned(data, case):
    kind = CASES[case].get("task.kind", "causal")
    task = task_spec(kind).task
    examples, settings = task.examples, {"train.steps": 80, "optim.weight_decay": 0.0}
    settings |= {"train.batch_size": 2, "schedule.kind": "wsd", "schedule.decay_ratio": 0.2}
    settings |= {"model.layers": 1} if "-" in case else {}
    lr = 0.004 if task_spec(kind).fine_tunes else 0.04  # AdamW's, or Muon's
    with mock.patch.object(task, "examples", lambda self, _: examples(self, 0)):
        train_case(data, case, "run", settings | {"optim.lr": lr, "train.eval_tokens": 16})
    losses = values("run", "train/cross_entropy" if kind == "translate" else "train/loss")
    assert losses[-1] < losses[0] / 10


@each_case
def test_a_resumed_run_equals_an_unbroken_one_and_its_replay(data, case):
    settings = {"model.dropout": 0.1, "train.average_ratio": 0.7, "train.eval_every": 2}
    settings |= {"train.eval_tokens": 32}
    train_case(data, case, "whole", settings)
    with interrupted_at(3):
        train_case(data, case, "broken", settings, status=130)
    run("train", "--name", "broken")
    assert weight_bytes("broken") == weight_bytes("whole")
    for tag in ("train/loss", "valid/loss", "valid/average/loss"):
        assert metrics("broken", tag) == metrics("whole", tag) != []
    run("verify", "broken")
    run("train", "--config", folder("whole") / "config.toml", "--name", "again")
    assert weight_bytes("again") == weight_bytes("whole")


@each_case
def test_the_gradient_depends_on_neither_accumulation_nor_kernels(data, case):
    settings = {"train.batch_size": 8, "optim.kind": "sgd", "optim.lr": 0.05, "train.steps": 4}
    settings |= {"train.eval_tokens": 0}
    train_case(data, case, "whole", settings | {"train.kernels": False})
    train_case(
        data, case, "split", settings | {"train.micro_batch_size": 3, "train.recompute": True}
    )
    assert_close("split", "whole", 1e-5)
    loss = values("whole", "valid/loss")[-1]
    assert run_json("eval", "whole")["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    "case", ["lstm", "chat", "bert", "electra", "classify", "translate", "gnmt"]
)
def test_a_time_budget_chooses_everything(data, case):
    free = dict.fromkeys(["train.steps", "train.batch_size", "model.layers", "model.width"])
    result = train_case(data, case, "run", free, "--time", "2s", "--dry-run")
    assert "steps = " in result.stdout
    assert "layers = " in result.stdout


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("bert", {"model.rope_base": 100}, "model.rope_base has no effect on --task bert"),
        ("lstm", {"model.heads": 2}, "model.heads has no effect"),
        ("translate", {"data.max_bytes": 99}, "data.max_bytes has no effect"),
        ("bert", {"model.kind": "gnmt"}, "gnmt is for --task translate"),
        ("tag", {"train.best_by": "bleu"}, "Choose from: f1"),
        ("gnmt", {"train.best_by": "wer", "train.target": 35}, "from 0 to 1, not 35"),
        ("electra", {"model.family": "bert"}, "Leave out model.family"),
        ("gnmt", {"model.layers": 1}, "at least 2"),
        ("bert", {"model.embedding_width": 16}, "as wide as its layers"),
        ("bert", {"model.positions": 16}, "more than the 16 positions"),
        ("lstm-2002", {"model.cells": 5}, "must divide model.width"),
        ("translate", {"task.batching": "tokens"}, "in place of train.batch_size"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_anything_is_written(
    data, case, settings, message
):
    assert message in train_case(data, case, "run", settings, status=2).stderr
    assert not folder("run").exists()


@pytest.mark.parametrize("case", ["lstm", "sampled", "electra", "span", "translate", "gnmt"])
def test_bf16_stays_near_fp32(data, case):
    for precision in ("fp32", "bf16"):
        train_case(data, case, precision, {"train.precision": precision, "train.eval_tokens": 32})
    assert values("bf16", "train/loss") == pytest.approx(values("fp32", "train/loss"), rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", ["lstm", "sampled", "chat", "bert", "electra", "classify"])
def test_a_run_compiles_only_the_kernels_of_its_precision(compiled, data, case, precision):
    def built(action):
        kernels.failure.cache_clear()
        kernels.library.cache_clear()
        with mock.patch.object(kernels, "_build", wraps=kernels._build) as build:
            action()
        return {call.args[0] for call in build.call_args_list}

    settings = {"train.precision": precision, "train.eval_tokens": 32, "train.device": "cpu"}
    assert built(lambda: train_case(data, case, "run", settings)) == {precision}
    assert built(lambda: run("eval", "run", "--device", "cpu")) == {"fp32"}

import math

import pytest
import torch

from tests.support import (
    interrupted_at,
    kept_steps,
    metrics,
    prose,
    run,
    run_json,
    train,
    values,
    weights,
)

pytestmark = pytest.mark.usefixtures("exp")


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    "split",
    [{"train.micro_batch_size": 1}, {"train.micro_batch_size": 3}, {"train.recompute": True}],
)
def test_splitting_a_batch_keeps_loss_and_gradient(text, split, kernels):
    settings = {"train.batch_size": 8, "train.kernels": kernels}
    train(text, "whole", settings)
    train(text, "split", settings | split)
    for tag in ("train/loss", "train/grad_norm", "valid/loss"):
        assert values("split", tag) == pytest.approx(values("whole", tag), rel=1e-5)


@pytest.mark.parametrize("kind", ["muon", "adamw", "adam", "sgd"])
def test_decay_moves_matrices_and_spares_gains(text, kind):
    for name, decay in (("none", 0.0), ("some", 0.5)):
        train(text, name, {"train.steps": 1, "optim.kind": kind, "optim.weight_decay": decay})
    none, some = weights("none"), weights("some")
    for name in none:
        starts_at_zero = name.endswith("_out")
        assert none[name].equal(some[name]) == (none[name].ndim == 1 or starts_at_zero), name


def test_clipping_bounds_the_step(text):
    sgd = {"optim.kind": "sgd", "optim.lr": 1.0, "optim.momentum": 0.0, "optim.clip": 0.01}
    train(text, "run", sgd | {"schedule.kind": "constant", "train.save_every": 1})
    before, after = weights("run", -2), weights("run", -1)
    step = torch.cat([(after[name] - before[name]).flatten() for name in after])
    assert step.norm() == pytest.approx(0.01, rel=1e-3)
    assert values("run", "train/grad_norm")[-1] > 0.1


def test_the_average_is_the_mean_of_the_last_weights(text):
    train(text, "run", {"train.average_ratio": 0.5, "train.save_every": 1})
    assert kept_steps("run") == [2, 4, 5, 6]
    for name, average in weights("run", part="average").items():
        mean = torch.stack([weights("run", index)[name] for index in (1, 2, 3)]).mean(0)
        torch.testing.assert_close(average, mean)
    assert run_json("eval", "run", "--checkpoint", "average") != run_json("eval", "run")


@pytest.mark.parametrize("kind", ["muon", "adamw", "adam", "sgd"])
def test_every_optimizer_overfits_a_line(tmp_path, kind):
    (tmp_path / "line.txt").write_text("abcdefghijklmno")
    lr = {"optim.lr": 0.02} if "adam" in kind else {}
    settings = {"optim.kind": kind, "train.steps": 60, "optim.weight_decay": 0.0, **lr}
    settings |= {"data.keep_apart": False}
    train(tmp_path / "line.txt", "run", settings, "--valid", tmp_path / "line.txt")
    assert values("run", "train/loss")[0] == pytest.approx(math.log(261), abs=0.05)
    assert values("run", "train/loss")[-1] < 0.1


def test_the_best_checkpoint_is_kept_and_patience_ends_the_run(tmp_path, text):
    (tmp_path / "other.txt").write_text("the moon " * 10)
    settings = {"train.steps": 200, "train.eval_every": 5, "train.save_every": 5, "train.keep": 1}
    train(tmp_path / "other.txt", "run", settings | {"train.patience": 3}, "--valid", text)
    best = min(metrics("run", "valid/loss"), key=lambda row: row[1])[0]
    assert kept_steps("run") == [best, best + 15]
    assert run_json("eval", "run", "--checkpoint", "best")["step"] == best
    assert "finished" in run("train", "--name", "run").stderr


def test_each_validation_set_and_each_mixed_source_has_a_score(tmp_path, text):
    (tmp_path / "digits.txt").write_text(" ".join(map(str, range(999))))
    (tmp_path / "more.txt").write_text(prose(20, seed=1))
    sets = ["--valid", tmp_path / "digits.txt", "--valid", tmp_path / "more.txt"]
    train(text, "given", {"train.steps": 20, "train.eval_tokens": 0}, *sets)
    digits, more, both = (values("given", f"valid/{n}loss")[-1] for n in ("digits/", "more/", ""))
    assert more < both < digits
    assert both == pytest.approx(run_json("eval", "given")["loss"], rel=1e-6)
    train(text, "mixed", {"data.weights": [3, 1]}, tmp_path / "digits.txt")
    assert values("mixed", "valid/prose/loss") != values("mixed", "valid/digits/loss") != []


@pytest.mark.parametrize(
    ("budget", "steps"), [(("--steps", 3), 3), (("--tokens", "1k"), 16), (("--epochs", 2), 10)]
)
def test_budgets(tmp_path, text, budget, steps):
    (tmp_path / "short.txt").write_text("x" * 319)
    train(tmp_path / "short.txt", "run", {"train.steps": None}, "--valid", text, *budget)
    assert kept_steps("run")[-1] == steps


def test_compiled_training_is_used_without_the_compiler(text, monkeypatch):
    # Without vector instructions, the generated C++ compiles in a fraction of the time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    settings = {"model.tied": True, "model.layers": 1, "train.eval_tokens": 0}
    train(text, "eager", settings)
    assert "compiled" in train(text, "compiled", settings | {"train.compile": True}).stderr
    assert weights("compiled").keys() == weights("eager").keys()
    assert "head" not in weights("compiled")
    loss = values("compiled", "valid/loss")[-1]
    assert run_json("eval", "compiled")["loss"] == pytest.approx(loss, rel=1e-6)
    assert values("eager", "valid/loss")[-1] == pytest.approx(loss, rel=1e-3)


def test_without_a_compiler_a_new_run_is_refused_and_a_stored_one_is_eager(text, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "C++ compiler" in train(text, "run", {"train.compile": True}, status=2).stderr
    with interrupted_at(2):
        train(text, "run", status=130)
    assert "No compiler" in train(text, "run", {"train.compile": True}).stderr
    assert kept_steps("run")[-1] == 6


def test_a_trace_is_written_on_request(text, tmp_path):
    train(text, "run", None, "--profile", tmp_path / "trace.json")
    assert "ProfilerStep" in (tmp_path / "trace.json").read_text()

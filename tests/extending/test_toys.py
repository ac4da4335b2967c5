"""A new task is one folder and one line, and a new model is one file and one line."""

import ast
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lmp
from lmp.tasks.spec import tasks_and_models
from tests.distributed.support import assert_close, train_in
from tests.extending import toy_model, toys
from tests.support import (
    ONE_CHECKPOINT,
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

MIXER, ECHO = {"model.kind": "mixer"}, {"task.kind": "echo", "task.delay": 2}
DRIFTING = MIXER | {"model.drift": 0.5}


@pytest.fixture(autouse=True)
def registered(exp):
    with toys.registered():
        yield


def buffers(name):
    return load_file(checkpoints(name)[-1] / "buffers.safetensors")


def test_the_toy_task_learns_and_every_command_knows_it(text):
    result = train(text, "run", ECHO | {"train.steps": 150, "train.batch_size": 16})
    assert "recall 0.9" in result.stdout or "recall 1.0" in result.stdout
    scores = run_json("eval", "run")
    assert scores["recall"] == pytest.approx(values("run", "valid/recall")[-1])
    assert run("generate", "run", "The cat sees").stdout == "The cat se\n"
    assert run_json("runs")[0]["best_by"] == "recall"
    (described,) = run_json("settings", "task.delay")
    assert (described["used_by"], described["default"]) == ("echo", "1")
    assert described["meaning"].startswith("The model names")
    assert "--top-k has no effect" in run("generate", "run", "a", "--top-k=2", status=2).stderr
    assert "task.delay has no effect" in train(text, "b", {"task.delay": 2}, status=2).stderr
    branch = "train", "--branch-from=run", "--name=b", "--steps=200", "--set=task.delay=3"
    assert "task.delay: 2 -> 3" in run(*branch, status=2).stderr
    assert "cannot run as a pipeline" in run_pipeline(text, ECHO)


def test_the_toy_task_starts_from_a_causal_model_of_any_kind(text):
    train(text, "causal", {"model.kind": "gru"})
    frozen = ECHO | {"optim.lr": 1e-12, "train.steps": 1}
    train(text, "run", frozen, "--init-from", "causal")
    torch.testing.assert_close(weights("run"), weights("causal"))


def test_the_toy_model_learns_and_generates(text):
    train(text, "run", DRIFTING | {"train.steps": 100, "train.batch_size": 16})
    losses = values("run", "train/loss")
    assert losses[-1] < losses[0] / 3
    assert run_json("eval", "run")["loss"] == pytest.approx(
        values("run", "valid/loss")[-1], rel=0.1
    )
    model, prompts = lmp.load("run"), ["The cat", "A"]
    together = lmp.generate(model, prompts, temperature=0, max_tokens=8)
    for result in together:
        ids = torch.tensor([[2, *model.encode(result["prompt"]), *result["ids"]]])
        assert (
            model._network.logits(model._network(ids))[0, -9:-1].argmax(-1).tolist()
            == result["ids"]
        )
    assert model._network.roles()["head.weight"] == "head"
    assert "cannot be exported" in run("export", "run", "--format=hf", "--out=x", status=2).stderr


def test_the_loss_term_is_logged_and_trained_on(text):
    for name, weight in (("light", 0.0), ("heavy", 2.0)):
        train(text, name, MIXER | {"model.penalty": weight, "train.steps": 30})
    first = values("heavy", "train/penalty")[0]
    assert first == pytest.approx(1, abs=0.01)  # The norm's output has a mean square of 1.
    added = values("heavy", "train/loss")[0] - values("light", "train/loss")[0]
    assert added == pytest.approx(2 * first, rel=1e-4)
    assert values("heavy", "train/penalty")[-1] < 0.9 * values("light", "train/penalty")[-1]


def test_buffers_are_stored_in_their_own_type_and_loaded(text):
    train(text, "run", DRIFTING | ONE_CHECKPOINT)
    stored, network = buffers("run"), lmp.load("run")._network
    assert {name.rpartition(".")[2] for name in stored} == {"running_mean", "calls"}
    assert stored["blocks.1.calls"].item() == 2**40 + 6
    torch.testing.assert_close(network.stored_buffers(), stored, rtol=0, atol=0)
    train(text, "next", DRIFTING, "--init-from", "run")
    assert buffers("next")["blocks.1.calls"].item() == 2**40 + 12
    (checkpoints("run")[-1] / "buffers.safetensors").write_bytes(b"")
    assert "damaged" in run("eval", "run", status=2).stderr


def test_ordinary_layers_start_from_the_runs_seed(text):
    for name, seed in (("one", 1), ("again", 1), ("other", 2)):
        torch.manual_seed(len(name))
        train(text, name, MIXER | {"train.seed": seed, "optim.lr": 1e-12, "train.steps": 1})
    assert weight_bytes("one") == weight_bytes("again")
    assert not torch.allclose(weights("one")["head.weight"], weights("other")["head.weight"])


@pytest.mark.parametrize("toy", [DRIFTING, ECHO], ids=["model", "task"])
def test_a_toy_resumes_and_reproduces_exactly(text, toy):
    train(text, "whole", toy)
    with interrupted_at(3):
        train(text, "broken", toy, status=130)
    run("train", "--name", "broken")
    run("verify", "broken")
    run("train", "--config", folder("whole") / "config.toml", "--name", "again")
    assert weight_bytes("broken") == weight_bytes("again") == weight_bytes("whole")


@pytest.mark.parametrize("toy", [MIXER, ECHO], ids=["model", "task"])
def test_a_toy_is_the_same_however_its_batch_is_split(text, toy):
    settings = toy | {"train.batch_size": 5, "optim.kind": "sgd", "optim.lr": 0.05}
    train(text, "whole", settings)
    settings |= {"train.micro_batch_size": 2}
    train(text, "split", settings | {"train.recompute": toy is ECHO})
    assert_close("split", "whole", 1e-5)
    for layout in ("ddp-2", "fsdp-2"):
        with toys.in_workers():
            train_in(layout, text, layout, settings)
        assert_close(layout, "whole", 1e-5)


def test_buffers_resume_exactly_on_several_processes(text):
    with toys.in_workers():
        train_in("ddp-2", text, "whole", DRIFTING)
    with toys.in_workers(stop_at=3):
        train_in("ddp-2", text, "broken", DRIFTING, status=143)
    with toys.in_workers():
        train_in("ddp-2", text, "broken", DRIFTING)
    assert weight_bytes("broken") == weight_bytes("whole")
    assert "persistent buffers" in run_pipeline(text, MIXER)


def run_pipeline(text, settings):
    with toys.in_workers():
        return train_in("pipeline-2", text, "refused", settings, status=2).stderr


def test_only_tasks_and_models_know_their_names():
    names, package = {name for run in tasks_and_models() for name in run}, Path(lmp.__file__).parent
    found = {
        (str(path.relative_to(package)), node.value)
        for path in package.rglob("*.py")
        if path.relative_to(package).parts[0] not in ("tasks", "models", "interop")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in names
    }
    functions = {
        (file, name) for file in ("__init__.py", "api/__init__.py") for name in ("chat", "embed")
    }
    found -= functions | {
        ("kernels/functions.py", "embed"),
        ("preparing/formats/markup.py", "span"),
        ("preparing/formats/odt.py", "span"),
    }
    found -= {("extras.py", "hf"), ("cli/models.py", "hf")}  # These name an extra and a format.
    assert found == {("settings.py", "causal")}  # This is the default of task.kind.


def test_a_model_is_refused_if_training_would_ignore_a_part_of_it(text, monkeypatch):
    with pytest.raises(TypeError, match="overrides forward"):
        type("Own", (toy_model.Mixer,), {"forward": lambda self, ids: ids})
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"\['z'\].*\['penalty'\]"):
        patch.setattr(toy_model.Mixer, "extra_losses", lambda self, hidden: {"z": hidden.mean()})
        train(text, "unweighted", MIXER)
    linear = torch.nn.Linear
    monkeypatch.setattr(toy_model.nn, "Linear", lambda *sizes, bias=True: linear(*sizes))
    with pytest.raises(TypeError, match="must be one matrix"):
        train(text, "biased", MIXER)

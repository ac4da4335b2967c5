"""A setting that the user gives is refused if it can have no effect, and only then."""

import json
import re
from unittest import mock

import pytest
import torch

from lmp.config import effects
from lmp.config.catalog import all_keys, draft
from lmp.config.overrides import from_recipe, normalise, recipe_names
from tests.support import flags, folder, interrupted_at, run, train, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")
ADAMW, SGD = {"optim.kind": "adamw"}, {"optim.kind": "sgd"}
LINEAR, MULTISTEP = {"schedule.kind": "linear"}, {"schedule.kind": "multistep"}


@pytest.mark.parametrize(
    ("others", "key", "value"),
    [
        (ADAMW, "optim.momentum", 0.9),
        ({"optim.kind": "adam"}, "optim.momentum", 0.5),
        (SGD, "optim.betas", [0.9, 0.95]),
        (SGD, "optim.eps", 1e-6),
        (SGD | {"optim.sparse_tables": True}, "optim.bias_correction", False),
        ({"model.tied": True}, "optim.embedding_lr_scale", 0),
        (LINEAR, "schedule.min_lr", 1e-5),
        (MULTISTEP, "schedule.min_lr", 1e-5),
        ({"schedule.kind": "cosine"}, "schedule.decay_ratio", 0.2),
        ({}, "schedule.decay_start", 3),
        ({}, "schedule.decay_interval", 2),
        ({}, "schedule.decay_count", 4),
        ({}, "schedule.decay_factor", 0.1),
        (MULTISTEP | {"schedule.decay_count": 1}, "schedule.decay_interval", 2),
        ({"schedule.warmup_steps": 0}, "schedule.start_lr", 1e-4),
        ({}, "data.weights", [2]),
        ({}, "train.keep_optimizer", True),
        ({"train.compile": True}, "train.kernels", True),
    ],
)
def test_an_idle_setting_is_refused_before_anything_is_written(text, others, key, value):
    assert f"{key} has no effect" in train(text, "run", others | {key: value}, status=2).stderr
    assert not folder("run").exists()


@pytest.mark.parametrize("kind", ["muon", "adamw", "adam", "sgd"])
def test_an_optimizer_is_refused_just_the_settings_that_leave_its_weights_alone(
    text, tmp_path, kind
):
    base = {"optim.kind": kind, "train.steps": 2, "train.eval_tokens": 16}
    train(text, "base", base)
    stored = folder("base") / "config.toml"
    changes = {"betas": [0.5, 0.5], "eps": 0.1, "momentum": 0.1, "bias_correction": False}
    for name, value in changes.items():
        lines = stored.read_text().split("\n[optim]\n")
        kept = re.sub(rf"(?m)^{name} = (\[[^]]*\]|.*)", f"{name} = {json.dumps(value)}", lines[1])
        (config := tmp_path / "config.toml").write_text(f"{lines[0]}\n[optim]\n{kept}")
        run("train", "--config", config, "--name", name)  # A list of all settings is not judged.
        is_idle = weight_bytes(name) == weight_bytes("base")
        planned = effects.Run(draft(base | {"optim.sparse_tables": False}))
        assert is_idle == (not effects.NEEDS[f"optim.{name}"].is_met(planned)), name


def test_the_table_names_only_settings_that_exist():
    named = {key for idle, need in effects.NEEDS.items() for key in (idle, *need.decided_by)}
    assert named <= set(all_keys())


@pytest.mark.parametrize("name", recipe_names())
def test_no_recipe_has_an_idle_setting(name):
    given = normalise(from_recipe(name))
    effects.refuse_idle(given, [effects.Run(draft(given))])


def test_a_flag_may_change_what_a_recipe_or_a_file_was_written_for(text, tmp_path):
    train(text, "recipe", ADAMW | LINEAR, "--recipe=char-quick")
    config = tmp_path / "config.toml"
    config.write_text("optim.momentum = 0.8\nschedule.decay_ratio = 0.5\n")
    train(text, "file", ADAMW | LINEAR, "--config", config)
    config.write_text('optim.kind = "adamw"\noptim.momentum = 0.8\n')
    assert "optim.momentum" in train(text, "bad", LINEAR, "--config", config, status=2).stderr


def test_a_stored_run_is_copied_and_branched_with_all_its_settings(text):
    train(text, "old", SGD | MULTISTEP)
    run("train", "--config", folder("old") / "config.toml", "--name=copy")
    assert weight_bytes("copy") == weight_bytes("old")
    branch = "train", "--branch-from=old", "--steps=8", "--set=schedule.kind=cosine"
    run(*branch, "--name=branch")
    assert "no effect" in run(*branch, "--name=b", "--set=schedule.decay_count=2", status=2).stderr
    counts = "train", text, "--init-from=old", "--set=train.start_from_counts=true"
    assert "no effect" in run(*counts, status=2).stderr


def test_a_run_that_began_with_an_idle_setting_resumes(text):
    idle = ADAMW | {"optim.momentum": 0.5}
    with mock.patch.object(effects, "refuse_idle"), interrupted_at(2):
        train(text, "run", idle, status=130)
    assert "Resuming" in train(text, "run", idle).stderr


def test_a_sweep_needs_an_effect_on_some_of_its_runs(text):
    sweep = "sweep", text, "--name=s", "--dry-run"
    kinds = "--vary=optim.kind=adamw,muon", "--vary=schedule.kind=linear,wsd"
    run(*sweep, *flags({"optim.momentum": 0.8, "schedule.min_lr": 1e-6}), *kinds)
    for idle in (
        [*flags({"optim.momentum": 0.8}), "--vary=optim.kind=adamw,adam"],
        [*flags(ADAMW), "--vary=optim.momentum=0.8,0.9"],
    ):
        assert "optim.momentum has no effect" in run(*sweep, *idle, status=2).stderr


def test_a_trace_needs_enough_steps(text, tmp_path):
    profile = "--profile", tmp_path / "trace.json"
    assert "has 3 left" in train(text, "run", {"train.steps": 3}, *profile, status=2).stderr
    train(text, "run")
    assert "has 0 left" in train(text, "run", None, *profile, status=2).stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_resumed_run_takes_another_device_only_if_none_is_asked_for(text):
    with interrupted_at(2):
        train(text, "run", status=130)
    config = folder("run") / "config.toml"
    config.write_text(config.read_text().replace('device = "cpu"', 'device = "cuda"'))
    assert "cuda" in run("train", "--name=run", "--set=train.device=cuda", status=2).stderr
    assert "another is chosen" in run("train", "--name=run").stderr


def test_scoring_refuses_data_that_it_would_not_read(text):
    train(text, "run")
    assert "data.valid" in run("eval", "run", text, "--set=data.valid=a.txt", status=2).stderr

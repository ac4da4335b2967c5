import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmp.config import overrides
from lmp.config.catalog import draft
from lmp.hardware import devices
from lmp.models.transformer.model import Transformer
from lmp.planning.autoconfig import resolve
from lmp.planning.speed import Speed
from lmp.planning.time_budget import TimeBudget
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import outline
from tests.support import folder, run, run_json, weight_bytes

LARGE = DataStats(train_tokens=10**10, valid_tokens=10**6, vocab_size=4096)


def resolved_from(given, stats):
    return resolve(draft(given), stats)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "model.layers": st.integers(1, 5),
            "model.width": st.integers(1, 200),
            "model.context": st.integers(1, 99),
            "model.kv_heads": st.integers(1, 3),
            "model.tied": st.booleans(),
            "train.steps": st.integers(1, 999),
        },
    )
)
def test_any_partial_shape_gives_a_model_and_is_kept(partial):
    resolved = resolved_from(partial, DataStats(50_000, 1000, 320))
    assert partial.items() <= resolved.select().items()
    model = Transformer(resolved, 320)
    assert sum(p.numel() for p in model.parameters()) == outline(resolved, 320).parameter_count()


def test_a_larger_budget_never_gets_a_smaller_model(monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda device: 10**12)
    chosen = [resolved_from({"train.tokens": 4**power}, LARGE) for power in range(8, 18)]
    sizes = [outline(choice, 4096).parameter_count() for choice in chosen]
    assert all(a <= b for a, b in itertools.pairwise(sizes))
    assert sizes[-1] > 100 * sizes[0]


def test_only_repeated_text_is_regularised():
    fresh, repeated = (
        resolved_from({"train.tokens": 10**7}, DataStats(n, 999, 300)) for n in (10**8, 10**5)
    )
    assert fresh.model.dropout == 0 < repeated.model.dropout
    assert fresh.optim.weight_decay < repeated.optim.weight_decay


def test_a_given_depth_does_not_outgrow_the_budget():
    deep = resolved_from({"model.layers": 12, "train.tokens": 6 * 10**6}, LARGE)
    assert deep.model.width <= 96


@pytest.mark.parametrize(
    ("given", "warmup"),
    [
        ({}, 30),
        ({"optim.kind": "adamw"}, 150),
        ({"task.kind": "bert"}, 300),
        ({"task.kind": "electra"}, 300),
        ({"task.kind": "electra", "schedule.warmup_ratio": 0.01}, 30),
    ],
)
def test_encoders_warm_up_for_longer(given, warmup):
    assert resolved_from(given | {"train.steps": 3000}, LARGE).schedule.warmup_steps == warmup


def test_a_higher_rate_does_not_make_weights_forget_sooner():
    low, high = (
        resolved_from({"optim.lr": lr, "train.steps": 1000}, LARGE).optim for lr in (0.04, 0.4)
    )
    assert low.lr * low.weight_decay == pytest.approx(high.lr * high.weight_decay)


@pytest.mark.usefixtures("exp")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.device=cuda:99"], "no cuda:99 device"),
        (["train.steps=5", "schedule.warmup_steps=5"], "shorter than the run"),
        (["train.batch_tokens=100", "model.context=64"], "multiple of model.context"),
        (["optim.lr=0.01", "schedule.min_lr=0.1"], "at most optim.lr"),
    ],
)
def test_impossible_settings_are_refused_before_any_text_is_read(text, settings, message):
    errors = run("train", text, *(f"--set={setting}" for setting in settings), status=2).stderr
    assert message in errors
    assert "Read " not in errors


@pytest.mark.usefixtures("exp")
def test_a_budget_far_beyond_the_text_gets_a_warning(text):
    assert "More text" in run("train", text, "--epochs", 500, "--dry-run").stderr
    assert "More text" not in run("train", text, "--epochs", 5, "--dry-run").stderr


@pytest.mark.parametrize("recipe", overrides.recipe_names())
def test_recipes_resolve(recipe, monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda device: 10**12)
    given = overrides.normalise(overrides.from_recipe(recipe))
    if given.get("task.kind") == "translate":  # These would follow from the data.
        given = {"task.bleu_tokenizer": "13a", "task.bleu_lowercase": False} | given
    assert resolved_from(given, LARGE).model.layers == given["model.layers"]


@pytest.fixture
def steady_machine(monkeypatch):
    """Makes every step take 10 ms by a clock that otherwise stands still."""
    monkeypatch.setattr(Speed, "_time", lambda self, trainer, seconds: 0.01)
    monkeypatch.setattr(TimeBudget, "_left", lambda self: self._seconds)


@pytest.mark.usefixtures("exp", "steady_machine")
def test_time_becomes_steps_and_keeps_what_was_given(text):
    given = ["--set=model.width=64", "--set=train.batch_size=2", "--set=optim.lr=0.004"]
    chosen = run_json("train", text, "--time", "1m", "--dry-run", *given)["settings"]
    assert chosen["train"]["steps"] == pytest.approx(6000, rel=0.1)
    assert chosen["model"]["width"] == 64
    assert (chosen["train"]["batch_size"], chosen["optim"]["lr"]) == (2, 0.004)


@pytest.mark.usefixtures("exp")
def test_a_timed_run_is_stored_as_plain_settings(text):
    run("train", text, "--time", "1s", "--name", "timed")
    run("train", "--config", folder("timed") / "config.toml", "--name", "again")
    assert weight_bytes("again") == weight_bytes("timed")
    assert "finished" in run("train", text, "--time", "1s", "--name", "timed").stderr
    assert "--time" in run("train", text, "--time", "2s", "--name", "timed", status=2).stderr

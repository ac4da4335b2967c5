import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmp.config import overrides
from lmp.config.catalog import draft
from lmp.config.overrides import as_toml
from lmp.errors import InputError
from lmp.terminal import parse_time
from tests.support import run, run_json

TEXT = st.text(st.characters(exclude_categories=["Cs"]))


@settings(derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "data.train": st.lists(TEXT, max_size=3),
            "data.field": TEXT,
            "optim.lr": st.floats(1e-300, 1e30),
            "optim.betas": st.lists(st.floats(0, 0.999), min_size=2, max_size=2),
            "train.seed": st.integers(0, 2**63 - 1),
            "train.compile": st.sampled_from(["auto", True, False]),
        },
    )
)
def test_settings_survive_toml(layer):
    before = draft(layer)
    assert draft(overrides.flatten(tomllib.loads(as_toml(before.tables())))) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    path = tmp_path / "settings.toml"
    path.write_text('\n[Data]\nField = "téxt"\n\n', encoding, newline=newline)
    assert overrides.from_file(path) == {"data.field": "téxt"}


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("optim.lr=3e-4", 3e-4),
        ("optim.lr=1", 1.0),
        ("model.dropout=.5", 0.5),
        ("train.tokens=1.5B", 1_500_000_000),
        ("train.compile=False", False),
        ("optim.betas=0.8,0.9", [0.8, 0.9]),
        ('optim.lr="0.003"', 0.003),
        ("optim.kind=AdamW", "adamw"),
        ("train.device=CPU", "cpu"),
        ("data.field=007", "007"),
        ("data.field=true", "true"),
        ("data.train=a b.txt", ["a b.txt"]),
    ],
)
def test_values_as_people_type_them(assignment, value):
    assert list(overrides.normalise(overrides.from_assignments([assignment])).values()) == [value]


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("0.5 min", 30)])
def test_times(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("text", ["10", "0s", "-5m", "soon", "5ms", ""])
def test_bad_times(text):
    with pytest.raises(InputError, match="such as 90s"):
        parse_time(text)


def test_later_layers_win(text, exp, tmp_path):
    config = tmp_path / "mine.toml"
    config.write_text("[model]\nlayers = 3\n[train]\nepochs = 2\nseed = 1\nbatch_tokens = 128")
    order = ["--recipe=char-quick", "--config", config, "--seed=2", "--steps=5"]
    chosen = run_json("train", text, *order, "--set=train.seed=3", "--dry-run")["settings"]
    assert (chosen["tokenizer"]["kind"], chosen["model"]["layers"]) == ("char", 3)
    assert (chosen["train"]["steps"], chosen["train"]["seed"]) == (5, 3)
    assert chosen["train"]["batch_size"] * chosen["model"]["context"] == 128
    assert not exp.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set=model.layer=2"], "Did you mean model.layers?"),
        (["--set=lr=2"], "Did you mean optim.lr?"),
        (["--set=model.dropout=1.5"], "model.dropout cannot be 1.5: it must be a number, at least"),
        (["--set=optim.lr=nan"], "optim.lr"),
        (["--set=optim.kind=lion"], "muon or adamw or adam or sgd"),
        (["--set=model.width=50", "--set=model.heads=4"], "multiple"),
        (["--set=train.batch_size=2", "--set=train.batch_tokens=64"], "only one"),
        (["--steps=5", "--time=1m"], "only one"),
        (["--steps=0"], "at least 1"),
        (["--set=oops"], "KEY=VALUE"),
        (["--set=--time=soon"], "no setting"),
        (["--set=optim.lr=1e300"], "at most 1e30"),
        (["--profile=."], "is a folder"),
        (["--recipe=nope"], "char-quick"),
        (["--config=nope.toml"], "nope.toml"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_opened(exp, arguments, message):
    assert message in run("train", "missing.txt", *arguments, status=2).stderr
    assert not exp.exists()


def test_a_line_that_is_not_toml_is_shown_with_what_is_invisible(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text("[model]\nlayers =\u00a02\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"line 2.*layers =\\xa02"):
        overrides.from_file(path)

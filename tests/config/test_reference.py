"""`lmp settings` and docs/settings.md say what the settings really do."""

import subprocess
import sys

import pytest

from scripts import settings_page
from tests.support import interrupted_at, run, run_json, train


@pytest.fixture(scope="module")
def described():
    return {entry["key"]: entry for entry in run_json("settings")}


def test_the_page_is_up_to_date(described):
    """If this fails, run `make docs`."""
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(
        [*described.values()]
    )


def test_every_setting_has_a_meaning_in_whole_sentences(described):
    assert [key for key, entry in described.items() if not entry["meaning"].endswith(".")] == []


@pytest.mark.parametrize(
    ("key", "fact", "value"),
    [
        ("train.steps", "flag", "--steps"),
        ("tokenizer.source", "flag", "--tokenizer"),
        ("task.beam", "default", "4; 5 for translate (gnmt)"),
        ("task.short_ratio", "default", "0.1; 0.05 for electra"),
        ("model.cells", "used_by", "causal (lstm-1997, lstm-2000, lstm-2002)"),
        ("data.label_field", "used_by", "classify, tag, span, embed"),
        ("optim.kind", "choices", ["muon", "adamw", "adam", "sgd"]),
        ("model.dropout", "allowed", "a number, at least 0 and below 1"),
    ],
)
def test_facts(described, key, fact, value):
    assert described[key][fact] == value


@pytest.mark.parametrize(
    ("word", "keys"),
    [
        ("optim.lr", ["optim.lr"]),
        ("init-from", ["train.init_from"]),
        ("Width", ["model.width"]),
        (
            "kind",
            [f"{table}.kind" for table in ("tokenizer", "task", "model", "optim", "schedule")],
        ),
    ],
)
def test_a_setting_is_found_by_its_key_its_name_or_its_flag(word, keys):
    assert [entry["key"] for entry in run_json("settings", word)] == keys
    assert run("settings", word).stdout.startswith(f"{keys[0]}\n  ")


def test_an_unknown_setting_gets_the_nearest():
    assert "Did you mean model.layers?" in run("settings", "model.layer", status=2).stderr


@pytest.mark.parametrize(
    "change", [{"train.keep": 1}, {"train.recompute": True}, {"optim.clip": 2}, {"train.seed": 1}]
)
def test_what_it_says_of_resuming_is_true(described, text, exp, change):
    with interrupted_at(2):
        train(text, "run", status=130)
    said = described[next(iter(change))]["on_resume"]
    result = train(text, "run", change, status=2 if "cannot" in said else 0)
    assert ("not every last bit" in result.stderr) == ("no longer bit-exact" in said)


def test_settings_are_read_without_torch(text, exp):
    train(text, "run")
    run("runs")  # This scores the whole validation text, once.
    script = (
        "import sys; from lmp.cli import lmp\n"
        "for words in ['settings'], ['runs']:\n"
        "    lmp(words, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)

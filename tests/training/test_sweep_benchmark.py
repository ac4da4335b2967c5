"""The sweep in `benchmarks/` is how the sizing rule is checked, so it has to keep working."""

import re

import pytest
from click.testing import CliRunner

from benchmarks import sweep
from lmp.config.catalog import draft
from lmp.planning.autoconfig import resolve
from lmp.tasks.sizing import DataStats


@pytest.mark.parametrize(("tokens", "vocab_size"), [(10**5, 1024), (10**6, 8192), (10**8, 32768)])
def test_each_neighbour_is_a_valid_run_that_differs_from_the_rule(tokens, vocab_size):
    def chosen(given):
        stats = DataStats(10**7, 10**5, given["tokenizer.vocab_size"])
        return resolve(draft(given | {"train.tokens": tokens}), stats).select()

    rule = chosen({"tokenizer.vocab_size": vocab_size})
    changes = list(sweep.neighbours(rule))
    assert {*sweep.HELD, "optim.lr"} <= {key for change in changes for key in change}
    for change in changes:
        found = chosen({key: rule[key] for key in sweep.HELD} | change)
        assert change.items() <= found.items()
        assert not change.items() <= rule.items()


@pytest.mark.usefixtures("exp")
def test_the_sweep_scores_the_rule_and_goes_on_after_a_failed_trial(text):
    tries = ["--try=train.candidates=99999", "--try=model.width=32 train.batch_tokens=512"]
    result = CliRunner().invoke(sweep.main, [str(text), "--time=1s", *tries])
    assert result.exit_code == 0
    labels = re.findall(r"\d\.\d{4} bits per byte, [\d,]+ steps.*: (.*)", result.stdout)
    assert labels == ["the rule", "model.width=32 train.batch_tokens=512"]
    assert "Failed: train.candidates=99999" in result.stdout


@pytest.mark.usefixtures("exp")
@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--try=model.widht=32", "model.widht"),
        ("--try=train.steps=5", "the same --time"),
        ("--try=model.layers=0", "model.layers"),
        ("--time=banana", "banana"),
        ("--valid=missing.txt", "missing.txt"),
    ],
)
def test_a_mistake_stops_the_sweep_before_its_first_trial(text, argument, cause):
    result = CliRunner().invoke(sweep.main, [str(text), "--time=1s", argument])
    assert result.exit_code == 1
    assert cause in result.stderr
    assert "bits per byte" not in result.stdout

"""A finished run can be made longer, and even a short one can be watched."""

import pytest

from lmp.config.catalog import draft
from lmp.planning.autoconfig import resolve, scoring_cost
from lmp.tasks.sizing import DataStats
from tests.support import kept_steps, run, train, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")
FIXED = {"train.keep": 1, "schedule.decay_ratio": 0.65, "optim.weight_decay": 0.1}


def test_a_branch_from_the_start_of_the_decay_is_the_longer_run(text):
    train(text, "short", FIXED | {"train.steps": 20, "train.save_every": 5})
    assert kept_steps("short") == [7, 20]
    branch = run("train", "--branch-from", "short:7", "--steps", 40, "--name", "longer")
    assert "jumps" not in branch.stderr
    train(text, "long", FIXED | {"train.steps": 40})
    assert weight_bytes("longer") == weight_bytes("long")


def test_a_branch_whose_learning_rate_jumps_says_so_and_names_a_better_start(text):
    train(text, "short", FIXED | {"train.steps": 20})
    for more in (["--dry-run"], []):
        branch = run("train", "--branch-from", "short", "--steps", 40, "--name", "longer", *more)
        assert "The learning rate jumps from 0.0023 to 0.023" in branch.stderr
        assert "branch from short:7" in branch.stderr


@pytest.mark.parametrize("task", ["causal", "bert"])
@pytest.mark.parametrize("vocab_size", [300, 4096, 32768])
@pytest.mark.parametrize("tokens", [2e6, 1e7, 1e8])
def test_a_short_run_is_validated_several_times_for_little_time(task, vocab_size, tokens):
    stats = DataStats(10**9, 10**6, vocab_size)
    settings = resolve(draft({"task.kind": task, "train.tokens": int(tokens)}), stats)
    points = -(-settings.train.steps // settings.train.eval_every)
    assert points >= 4
    assert points * settings.train.eval_tokens * scoring_cost(settings, stats) <= 0.03 * tokens


@pytest.mark.parametrize("given", [{"train.patience": 2}, {"train.tokens": 10**4}])
def test_a_score_that_decides_or_stands_alone_is_taken_on_more_text(given):
    settings = resolve(draft({"train.tokens": 2 * 10**6} | given), DataStats(10**9, 10**6, 32768))
    assert settings.train.eval_tokens == 2**15


def test_a_score_from_a_small_sample_is_marked(text):
    assert "a sample of" in train(text, "sample", {"train.eval_tokens": 32}).stdout
    assert "a sample of" not in train(text, "all", {"train.eval_tokens": 0}).stdout

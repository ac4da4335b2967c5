import pytest

from tests.support import folder, metrics, prose, run, run_json, train, values, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")

STEADY = {"schedule.kind": "constant", "model.dropout": 0.1, "train.save_every": 2}


def test_a_branch_with_a_longer_budget_equals_the_longer_run(text):
    train(text, "long", STEADY | {"train.steps": 10})
    train(text, "short", STEADY)
    run("train", "--branch-from", "short:4", "--name", "branch", "--steps", 10)
    assert weight_bytes("branch") == weight_bytes("long")
    assert metrics("branch", "train/loss") == metrics("long", "train/loss")[4:]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--steps", 6], "counts from step 0"),
        (["--steps", 9, "--seed", 5], "train.seed: 0 -> 5"),
        (["--steps", 9, "--set", "train.batch_tokens=32"], "train.batch_tokens: 64 -> 32"),
    ],
)
def test_a_branch_cannot_lose_its_place_in_the_data(text, more, message):
    train(text, "parent")
    assert message in run("train", "--branch-from", "parent", "--name=b", *more, status=2).stderr
    assert not folder("b").exists()


def test_init_from_starts_a_new_run_with_the_weights(text, tmp_path):
    train(text, "first", {"train.steps": 40})
    (tmp_path / "more.txt").write_text(prose(100, seed=3))
    command = ["train", tmp_path / "more.txt", "--init-from", "first", "--name", "second"]
    result = run_json(*command, "--steps", 2, "--set", "model.context=32")
    assert result["settings"]["train"]["init_from"] == "first:40"
    assert metrics("second", "train/loss")[0] < (1, values("first", "train/loss")[0] - 2)
    assert "finished" in run(*command).stderr
    command[-1] = "third"
    assert "model.width: 32 -> 64" in run(*command, "--set=model.width=64", status=2).stderr


def test_a_tokenizer_is_adopted_or_borrowed(text):
    size = run_json("tokenize", text, "--name", "pieces", "--vocab-size", 300)["vocab_size"]
    assert "tokenizer.kind" in train(text, "pieces", status=2).stderr
    train(text, "pieces", {"tokenizer.kind": None})
    borrow = ["--tokenizer", "pieces", "--recipe", "char-quick", "--dry-run"]
    assert run_json("train", text, "--name", "other", *borrow)["vocab_size"] == size == 300
    assert run_json("train", "--name", "pieces")["vocab_size"] == size
    assert "another tokenizer" in run("tokenize", text, "--name=pieces", status=2).stderr

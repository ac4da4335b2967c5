"""Whatever ranks, averages or publishes a score uses the whole validation text."""

import json
import shutil
import statistics
from unittest import mock

import pytest

from lmp.child import Child
from lmp.experiment import scoring
from tests.support import (
    checkpoints,
    flags,
    folder,
    interrupted_at,
    prose,
    run,
    run_json,
    train,
    values,
)
from tests.tasks.support import train_case

pytestmark = pytest.mark.usefixtures("exp")
SAMPLED = {"train.eval_tokens": 32}
OVERFITTING = {"train.steps": 60, "train.eval_every": 10, "train.batch_size": 16, "optim.lr": 0.03}


@pytest.fixture
def copy(text, tmp_path):
    return shutil.copy(text, tmp_path / "copy.txt")


def test_a_table_has_the_whole_score_and_computes_it_once(text):
    result = train(text, "a", SAMPLED)
    assert "on a sample" in result.stderr
    assert "on a sample of 32 tokens" in result.stdout
    whole = run_json("eval", "a")
    assert abs(whole["loss"] - values("a", "valid/loss")[-1]) > 1e-3
    [row] = run_json("runs")
    assert (row["best_loss"], row["best_bits_per_byte"]) == (whole["loss"], whole["bits_per_byte"])
    assert not row["sampled"]
    with mock.patch.object(scoring, "validation_scores", side_effect=AssertionError):
        assert run_json("runs")[0]["best_loss"] == whole["loss"]
        assert f"loss {whole['loss']:.4f}" in train(text, "a", SAMPLED).stdout


@pytest.mark.parametrize("case", ["lstm", "bert", "chat", "translate", "classify", "span"])
@pytest.mark.parametrize("eval_tokens", [0, 16])
def test_every_task_lists_what_eval_gives(data, case, eval_tokens):
    train_case(data, case, "a", {"train.eval_tokens": eval_tokens, "train.steps": 2})
    whole, [row] = run_json("eval", "a"), run_json("runs")
    assert row["best_loss"] == pytest.approx(whole["loss"], rel=1e-6)
    assert row["best_score"] == pytest.approx(whole[row["best_by"]], rel=1e-6)


def test_a_run_that_can_afford_it_stores_its_score_at_its_end(copy):
    train(copy, "a", SAMPLED | {"train.steps": 40, "train.batch_size": 32})
    loss = run_json("eval", "a")["loss"]
    copy.unlink()
    assert run_json("runs")[0]["best_loss"] == loss


def test_a_sample_that_cannot_be_replaced_is_marked_and_never_ranked_or_published(
    text, copy, tmp_path
):
    train(copy, "lost", SAMPLED | {"train.steps": 8})
    train(text, "kept", SAMPLED | {"train.steps": 1})
    copy.unlink()
    kept, lost = run_json("runs", "--sort=best_loss")
    assert (kept["name"], lost["sampled"]) == ("kept", True)
    assert lost["best_loss"] < kept["best_loss"]
    assert f"~{lost['best_loss']:.4f}" in run("runs").stdout
    assert run_json("runs", "lost", "--group")[0]["mean"] is None
    for name in ("lost", "kept"):
        run("export", name, "--format=hf", "--out", tmp_path / name)
    assert "## Scores" not in (tmp_path / "lost/README.md").read_text()
    assert f"| Loss | {kept['best_loss']:.4f} |" in (tmp_path / "kept/README.md").read_text()


def test_runs_on_other_validation_text_are_not_ranked_against_each_other(text, tmp_path):
    (easy := tmp_path / "easy.txt").write_text(" ".join(f"{n:b}" for n in range(900)))
    train(text, "a", {"train.steps": 1})
    train(easy, "b")
    train(text, "c")
    assert [row["name"] for row in run_json("runs", "--sort=best_loss")] == ["c", "a", "b"]
    assert "text 2" in run("runs").stdout


def test_commands_use_the_better_checkpoint_and_say_which(tmp_path):
    (small := tmp_path / "small.txt").write_text(prose(4))
    (other := tmp_path / "other.txt").write_text(prose(40, seed=1))
    result = train(small, "a", OVERFITTING | {"train.eval_tokens": None}, "--valid", other)
    assert "sample" not in result.stdout + result.stderr
    chosen, last = run_json("eval", "a"), run_json("eval", "a", "--checkpoint=last")
    assert chosen["loss"] == pytest.approx(min(values("a", "valid/loss")))
    assert chosen["loss"] < last["loss"] - 0.02
    notice = f"Using a at step {chosen['step']}, its best checkpoint"
    assert notice in run("generate", "a", "The", "--max-tokens=2").stderr
    exported = run_json("export", "a", "--format=hf", "--out", tmp_path / "hf")
    assert exported["source"] == f"a:{chosen['step']}"
    started = run_json("train", other, "--name=b", "--init-from=a", "--dry-run", "--steps=2")
    assert started["settings"]["train"]["init_from"] == exported["source"]


def test_the_whole_text_overrules_a_small_sample(tmp_path):
    """The sample is the first window, which is unlike all else, and so gets worse with training."""
    (known := tmp_path / "known.txt").write_text(prose(300))
    (valid := tmp_path / "valid.txt").write_text("TTTAAAOOO!!!MMMEEE" + prose(40, seed=1))
    train(known, "a", OVERFITTING | {"train.eval_tokens": 16}, "--valid", valid)
    curve = values("a", "valid/loss")
    assert min(curve) < curve[-1]
    assert run_json("eval", "a")["step"] == run_json("runs")[0]["best_step"] == 60


def test_an_unfinished_run_that_is_still_improving_gives_its_last_weights(text):
    with interrupted_at(5):
        train(text, "a", {"train.eval_every": 4}, status=130)
    result = run("eval", "a", "--json")
    assert json.loads(result.stdout)["step"] == 5
    assert "not finished" in result.stderr


@pytest.mark.parametrize("file", ["model.safetensors", "state.json"])
def test_a_damaged_last_checkpoint_is_refused_and_the_sound_one_named(text, tmp_path, file):
    train(text, "a", {"train.save_every": 4})
    damaged = checkpoints("a")[-1] / file
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[: len(whole) // 2])
    out = tmp_path / "out"
    for command in (("export", "a", "--format=hf", "--out", out), ("eval", "a"), ("generate", "a")):
        assert "give --checkpoint 4" in run(*command, status=2).stderr
    assert not out.exists()
    assert run_json("runs")[0]["state"] == "damaged"
    assert run_json("eval", "a", "--checkpoint=4")["step"] == 4
    run("train", "--name=a")
    assert run_json("runs")[0]["state"] == "finished"


def test_a_users_file_of_the_same_name_is_kept(text):
    train(text, "a", SAMPLED)
    (theirs := folder("a") / "scores.json").write_text('{"mine": 1}')
    assert not run_json("runs")[0]["sampled"]
    assert theirs.read_text() == '{"mine": 1}'


def sweep(text, *more, status=0):
    return run("sweep", text, "--name=s", *flags(SAMPLED), *more, "--json", status=status)


def test_a_sweeps_table_equals_eval_and_stays_on_one_text(copy):
    rows = json.loads(sweep(copy, "--vary=train.steps=2,6", "--seeds=2").stdout)
    for row in rows:
        losses = [run_json("eval", name)["loss"] for name in row["runs"]]
        assert (row["mean"], row["std"]) == (statistics.mean(losses), statistics.stdev(losses))
    copy.write_text(prose(600, seed=1))
    for more in ("--seeds=3", "--vary=train.steps=3"):
        assert "the text changed" in sweep(copy, more, status=2).stderr
    assert len(run_json("runs")) == 4


def test_text_that_changes_during_a_sweep_is_refused(copy):
    def call_and_change(*arguments, call=Child.call):
        result = call(*arguments)
        copy.write_text(prose(600, seed=1))
        return result

    with mock.patch.object(Child, "call", call_and_change):
        assert "the text changed" in sweep(copy, "--seeds=2", "--jobs=1", status=2).stderr
    assert [row["name"] for row in run_json("runs")] == ["s-seed0"]


def test_a_sweep_refuses_a_parent_that_was_replaced(text):
    train(text, "parent")
    sweep(text, "--seeds=1", "--init-from=parent")
    train(text, "parent", {"train.seed": 1}, "--replace")
    assert "starting weights changed" in sweep(text, "--seeds=2", status=2).stderr


def test_runs_with_different_tokenizers_are_ranked_by_bits_per_byte(text):
    train(text, "char", {"train.steps": 2})
    train(text, "bpe", {"tokenizer.kind": "bpe", "train.steps": 2, "tokenizer.vocab_size": 330})
    first, second = run_json("runs", "--sort", "best_score")
    assert first["best_bits_per_byte"] < second["best_bits_per_byte"]
    assert first["best_loss"] > second["best_loss"]


def test_a_score_on_text_that_the_parent_learned_is_marked_and_not_published(tmp_path):
    (books := tmp_path / "books").mkdir()
    for seed in range(2):
        (books / f"{seed}.txt").write_text(prose(600, seed))
    train(books, "parent")
    train(books, "same", None, "--init-from", "parent")
    assert "too good" in train(books / "0.txt", "part", None, "--init-from", "same").stderr
    assert {row["name"]: row["seen_by"] for row in run_json("runs")} == {
        "parent": None,
        "same": None,
        "part": "same",
    }
    run("export", "part", "--format", "hf", "--out", books / "export")
    assert "## Scores" not in (books / "export" / "README.md").read_text()
    assert run_json("eval", "parent")["loss"] > 0  # An export inside DATA is no text.

import itertools
import shutil
import sys

import pytest

from lmp.experiment.folder import Experiment
from tests.killing import Killed, killed_at
from tests.support import (
    checkpoints,
    flags,
    folder,
    interrupted_at,
    kept_steps,
    prose,
    run,
    run_json,
    snapshot,
    train,
    weight_bytes,
)
from tests.tasks.support import train_case

OFTEN = {"train.save_every": 1, "train.average_ratio": 0.5, "train.kernels": False}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, exp):
    monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("lmp.kernels.start_build", lambda _: None)
    monkeypatch.setattr("lmp.kernels.available", lambda _: False)
    return tmp_path / "cache"


def size(path):
    return sum(map(len, snapshot(path).values()))


def entries(cache):
    return {path.parent for path in cache.glob("*/*/entry.json")}


def test_it_frees_what_it_says_and_the_run_works_as_before(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    train(text, "run", OFTEN)

    def results():
        scores = [run_json("eval", f"run:{choice}") for choice in ("last", "best", "average")]
        return scores, run_json("generate", "run"), run_json("train", text, "--name=run")

    run("runs")  # This stores the scores on the whole validation text.
    expected = results()
    for remains in ("damaged-1-step-00000002", ".partial-9-step-00000007"):
        shutil.copytree(checkpoints("run")[0], folder("run") / "checkpoints" / remains)
    shutil.copytree(folder("run"), folder(".partial-9-old-replaced"))
    [row] = run_json("runs")
    assert row["bytes"] == size(folder("run"))
    before = snapshot(tmp_path)
    planned = run_json("clean", "--dry-run")
    assert "no longer be possible to branch" in run("clean", "--dry-run").stderr
    assert snapshot(tmp_path) == before

    assert run_json("clean") == planned
    assert planned["bytes"] == sum(len(data) for path, data in before.items() if not path.exists())
    left = {
        str(path.relative_to(folder("run") / "checkpoints"))
        for path in snapshot(folder("run") / "checkpoints")
    }
    files = ("model.safetensors", "average.safetensors", "state.json")
    assert left == {"cleaned.json", *(f"step-00000006/{name}" for name in files)}
    assert run_json("clean")["bytes"] == 0
    assert results() == expected
    assert run_json("runs") == [row | {"bytes": size(folder("run"))}]
    run("export", "run", "--format=hf", "--out", tmp_path / "hf")
    run("verify", "run", "--all")
    train(text, "tuned", None, "--init-from=run")

    for status, *command in (
        (2, "train", "--name=more", "--branch-from=run", "--steps=9"),
        (2, "train", "--name=more", "--branch-from=run:4", "--steps=9"),
        (2, "train", text, "--name=more", "--init-from=run", "--set=train.keep_optimizer=true"),
        (1, "verify", "run"),
    ):
        said = run(*command, status=status).output
        assert "cleaned" in said
        assert "damaged" not in said


def test_the_best_checkpoint_stays(text, monkeypatch):
    losses = iter([3.0, 1.0, 2.0])
    scores = {"tokens": 9, "bits_per_byte": 1.0}
    monkeypatch.setattr(
        "lmp.training.trainer.Trainer.evaluate", lambda _: scores | {"loss": next(losses)}
    )
    train(text, "run", {"train.save_every": 1, "train.eval_every": 2, "train.eval_tokens": 0})
    run("clean")
    assert kept_steps("run") == [4, 6]


def test_what_is_unfinished_is_kept_with_all_that_it_needs(text, cache):
    train(text, "parent", OFTEN)
    branch = ("train", "--branch-from=parent:4", "--steps=9")
    run(*branch, "--name=whole")
    with interrupted_at(5):
        run(*branch, "--name=stopped", status=130)
    shutil.rmtree(folder("stopped") / "checkpoints")
    before = snapshot(folder("stopped")), snapshot(folder("whole")), entries(cache)

    with Experiment("whole").locked():
        assert "running" in run("clean", "whole", status=2).stderr
        run("clean")
    assert (snapshot(folder("stopped")), snapshot(folder("whole")), entries(cache)) == before
    assert kept_steps("parent") == [4, 6]
    with Experiment("starting").locked():
        assert "being set up" in run("clean", status=2).stderr
    assert "not finished" in run("clean", "stopped", status=2).stderr

    run("train", "--name=stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")
    run("clean", "parent")
    assert kept_steps("parent") == [6]


@pytest.mark.usefixtures("sweeps_here")
def test_a_cleaned_sweep_repeats_and_takes_more_seeds(text):
    train(text, "parent", OFTEN)
    sweep = ("sweep", text, "--name=s", "--init-from=parent:4", *flags({"train.kernels": False}))
    table = run_json(*sweep, "--seeds=1")
    assert run_json("clean", "s")["runs"].keys() == {"s-seed0"}
    run("clean")
    assert run_json(*sweep, "--seeds=1") == table
    assert run_json(*sweep, "--seeds=2")[0]["finished"] == 2


@pytest.mark.parametrize("case", ["gru", "bert", "classify", "translate"])
def test_the_cache_keeps_what_runs_read_and_nothing_else(data, cache, tmp_path, case):
    (other := tmp_path / "other.txt").write_text(prose(100, 5), encoding="utf-8")
    run("tokenize", other, "--name=unused", "--kind=char")
    unused = entries(cache)
    with interrupted_at(2):
        train_case(data, case, "run", status=130)
    before = entries(cache)
    assert run_json("clean")["cache"] > 0
    freed = before - entries(cache)
    assert freed >= unused
    run("train", "--name=run")
    assert not entries(cache) & freed

    shutil.rmtree(folder("run"))
    run("clean")
    assert not entries(cache)


def test_an_unfinished_run_whose_data_is_away_keeps_its_cache(text, cache, tmp_path):
    copy = shutil.copy(text, tmp_path / "copy.txt")
    with interrupted_at(2):
        train(copy, "run", status=130)
    copy.unlink()
    before = entries(cache)
    run("clean")
    assert entries(cache) == before


def test_a_cache_that_another_project_shares_keeps_its_entries(text, cache, tmp_path, monkeypatch):
    train(text, "run")
    tokens = set(cache.glob("tokens/*/*"))
    monkeypatch.setenv("LMP_EXP_DIR", str(tmp_path / "other/exp"))
    run("clean")
    assert tokens
    assert set(cache.glob("tokens/*/*")) == tokens


def test_a_run_with_damaged_weights_keeps_its_older_checkpoints(text):
    train(text, "run", OFTEN)
    (checkpoints("run")[-1] / "model.safetensors").write_bytes(b"cut")
    before = snapshot(folder("run"))
    assert "damaged" in run("clean").stderr
    assert "damaged" in run("clean", "run", status=2).stderr
    assert snapshot(folder("run")) == before


def test_a_kill_at_any_point_leaves_a_sound_run(text, tmp_path):
    train(text, "run", OFTEN)
    (checkpoints("run")[0] / "notes.txt").write_text("mine")
    copy = shutil.copytree(folder("run"), tmp_path / "copy")
    run("clean", "run")
    cleaned = snapshot(folder("run"))
    for number in itertools.count():
        shutil.rmtree(folder("run"))
        shutil.copytree(copy, folder("run"))
        try:
            with killed_at(number):
                run("clean", "run")
            break
        except Killed:
            stored = Experiment("run").checkpoints
            assert [stored.at(step).state.step for step in stored.steps()][-1] == 6
            run("clean", "run")
            assert snapshot(folder("run")) == cleaned
    assert number > 10

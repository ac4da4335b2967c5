"""A project can be moved, and its runs used from any folder."""

import sys
from pathlib import Path

import pytest

import lmp
from tests.support import flags, interrupted_at, prose, run, run_json, train

EAGER = {"train.kernels": False}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with the default places for runs and the cache."""
    monkeypatch.delenv("LMP_EXP_DIR")
    monkeypatch.delenv("LMP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setattr("lmp.kernels.start_build", lambda _: None)
    monkeypatch.setattr("lmp.kernels.available", lambda _: False)
    (tmp_path / "old/texts").mkdir(parents=True)
    (tmp_path / "old/texts/a.txt").write_text(prose(300), encoding="utf-8")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    return tmp_path / "old"


@pytest.mark.parametrize("data", ["texts", "texts/*.txt", ".", "{}/texts/a.txt"])
def test_a_moved_project_scores_and_resumes_as_before(project, monkeypatch, data):
    train(data.format(project), "done", EAGER)
    with interrupted_at(3):
        train(data.format(project), "stopped", EAGER, status=130)
    expected = run_json("eval", "done")
    monkeypatch.chdir(project.rename(project.with_name("new")))
    assert run_json("eval", "done") == expected
    run("verify", "done")
    run("train", "--name=stopped")
    assert run_json("eval", "stopped") == expected


def test_the_advice_for_lost_data_leads_to_the_same_score(project):
    train("texts", "run", EAGER)
    expected = run_json("eval", "run")
    Path("texts").rename("renamed")
    assert "lmp train NEW_PATH --name run" in run("eval", "run", status=2).stderr
    assert "was trained on" in run("eval", "run", "renamed").stderr
    run("train", "renamed", "--name", "run")
    assert run_json("eval", "run") == expected


@pytest.mark.usefixtures("sweeps_here")
def test_every_command_takes_the_path_of_a_run_and_leaves_nothing_behind(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    train("texts", "a", EAGER | {"train.save_every": 3})
    with interrupted_at(3):
        train("texts", "b", EAGER, "--init-from=exp/a/", status=130)
    run("sweep", "texts", "--name=s", "--seeds=1", *flags(EAGER))
    expected = run_json("eval", "a"), run_json("runs", "a", "s")
    assert run_json("eval", "exp/a/") == expected[0]

    monkeypatch.chdir(project.with_name("elsewhere"))
    a, b = "../old/exp/a", project / "exp/b"
    assert (run_json("eval", a), run_json("runs", a, "../old/exp/s")) == expected
    assert run_json("eval", f"{a}:3")["step"] == 3
    assert run_json("eval", f"{a}/checkpoints/step-00000003")["step"] == 3
    assert f"lmp eval {b}" in run("train", "--name", b).stdout
    run("verify", b, "--all")
    run("generate", a, "--max-tokens=2")
    run("chat", a, "--max-tokens=2", stdin="Hello\n")
    run("tokenize", "--name", a, "--encode", stdin="The cat")
    run("train", "../old/texts", "--tokenizer", a, "--name", b, "--replace", *flags(EAGER))
    run("export", a, "--format=hf", "--out", project / "hf")
    run("generate", project / "hf", "--max-tokens=2")
    assert lmp.load(b).step == lmp.metrics(str(b))[-1]["step"]
    assert run_json("clean", b)["bytes"] > 0
    monkeypatch.setenv("LMP_EXP_DIR", str(project / "exp"))
    assert run_json("eval", "a") == expected[0]
    monkeypatch.delenv("LMP_EXP_DIR")
    assert not list(Path().iterdir())

    assert "no run" in run("verify", "../old/exp/c", status=2).stderr
    assert (
        "starts from"
        in train(project / "texts", b, None, "--init-from", b, "--replace", status=2).stderr
    )
    run("train", "--name=longer", f"--branch-from={a}:3", "--steps=8")
    run("verify", "longer", "--all")

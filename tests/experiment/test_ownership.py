"""lmp deletes and overwrites only what it wrote."""

import itertools
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from lmp import storage
from lmp.experiment.folder import Experiment
from tests.killing import Killed, killed_at
from tests.support import (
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

pytestmark = pytest.mark.usefixtures("exp", "sweeps_here")

OFTEN = {"train.save_every": 1, "train.keep": 2, "train.kernels": False}
# Most are close to a name that lmp uses.
FOREIGN_NAMES = [
    *("notes.txt", ".hidden", "sub/deep/data.csv", "config.toml.bak", "rank-notes.log"),
    *(".partial-download", ".partial-2024-draft.txt", ".partial-7-old-notes/a.txt"),
    *("step-notes/a.txt", "damaged-1-photos/a.jpg", "lora.safetensors", "mine.bin"),
    *("events.out.tfevents.1.otherhost", "events.out.tfevents.mine.lmp", "scores.json"),
]


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sweep(text, *more, status=0):
    settings = flags({"train.steps": 2, "train.kernels": False})
    return run("sweep", text, "--name=s", "--jobs=1", *settings, *more, status=status)


@pytest.mark.parametrize("seed", [0])
def test_foreign_files_survive_every_command(tmp_path, text, monkeypatch, seed):
    monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    draw, planted = random.Random(seed), {}
    out, corpus = tmp_path / "out", tmp_path / "corpus"
    out.mkdir()
    pages = tmp_path / "pages"
    for number in range(4):
        write(pages / f"{number}.txt", prose(60, number))

    def plant():
        roots = [
            root for root in (tmp_path / "exp", tmp_path / "cache", out, corpus) if root.exists()
        ]
        theirs = {name.split("/")[0] for name in FOREIGN_NAMES}
        for place in sorted(p for root in roots for p in (root, *root.rglob("*")) if p.is_dir()):
            if theirs.isdisjoint(place.relative_to(tmp_path).parts):
                for name in draw.sample(FOREIGN_NAMES, 3):
                    if not (place / name).exists():
                        planted[place / name] = f"mine {draw.random()}"
                        write(place / name, planted[place / name])

    def stopped(step, *more):
        with interrupted_at(step):
            train(text, "a", OFTEN, *more, status=130)

    def damaged_then_resumed():
        (folder("a") / "checkpoints/step-00000005/model.safetensors").write_bytes(b"cut")
        for entry in (tmp_path / "cache").glob("tokens/*/train.bin"):
            entry.write_bytes(b"cut")
        train(text, "a", OFTEN)

    prepare = ("prepare", pages, "--out", corpus, "--set=tokenizer.kind=char")
    commands = [
        lambda: run("tokenize", text, "--name=a", "--kind=char"),
        lambda: run(*prepare),
        lambda: stopped(2),
        lambda: stopped(5),
        damaged_then_resumed,
        lambda: train(corpus, "b", OFTEN | {"train.mlperf_log": True}),
        lambda: sweep(text, "--seeds=1"),
        lambda: run("export", "a", "--format=hf", "--out", out / "hf"),
        lambda: run("runs", "--plot", out / "curves.svg"),
    ]
    in_any_order = [
        lambda: train(text, "a", OFTEN, "--replace", "--profile", out / "trace.json"),
        lambda: train(text, "b", OFTEN, "--replace"),
        lambda: sweep(text, "--seeds=1", "--replace"),
        lambda: run("tokenize", text, "--name=a", "--kind=char"),
        lambda: run("export", "a", "--format=hf", "--out", out / "hf", status=2),
        lambda: run("runs", "--plot", out / "curves.svg"),
        lambda: (write(pages / "0.txt", prose(60, 9)), run(*prepare)),
        lambda: (run("eval", "a"), run("generate", "a", "--max-tokens=2")),
    ]
    draw.shuffle(in_any_order)
    last = [lambda: run("verify", "a"), lambda: run("clean"), lambda: stopped(3, "--replace")]
    for number, command in enumerate([*commands, *in_any_order, *last]):
        plant()
        command()
        lost = [p for p, was in planted.items() if not (p.is_file() and p.read_text() == was)]
        assert not lost, f"after command {number}"

    train(text, "a", OFTEN)
    train(text, "undisturbed", OFTEN)
    assert weight_bytes("a") == weight_bytes("undisturbed")
    assert Experiment("a").checkpoints.steps() == kept_steps("undisturbed")


def test_replacing_a_run_keeps_its_new_data_and_nothing_of_the_old_run(text):
    train(text, "run", {"train.steps": 9, "train.mlperf_log": True})
    data = write(folder("run") / "data/only-copy.txt", prose(300, 1))
    train(data, "run", None, "--replace")
    train(data, "fresh")
    assert data.read_text() == prose(300, 1)
    assert weight_bytes("run") == weight_bytes("fresh")
    assert kept_steps("run") == kept_steps("fresh")
    assert not (folder("run") / "mlperf.log").exists()
    assert len(list((folder("run") / "tensorboard").iterdir())) == 1


def test_a_prepared_folder_among_the_runs_is_no_run(text, exp):
    run("prepare", text, "--out", exp / "corpus", "--set=tokenizer.kind=char")
    before = snapshot(exp / "corpus")
    for command in (["train"], ["train", "--replace"], ["sweep", "--seeds=1"], ["tokenize"]):
        assert "prepared corpus" in run(*command, text, "--name=corpus", status=2).stderr
    assert "damaged" not in run("runs").stderr + run("clean", "*").stderr
    assert snapshot(exp / "corpus") == before


@pytest.mark.parametrize(
    "name",
    ["config.toml", "metrics.jsonl", "manifest.json", "mlperf.log", "logs/rank-0.log", "logs"],
)
def test_a_new_run_refuses_to_overwrite_a_file(text, name):
    path = write(folder("run") / name)
    for more in ((), ("--replace",), ("--dry-run",)):
        assert name in train(text, "run", None, *more, status=2).stderr
    assert snapshot(folder("run")) == {path: b"mine"}


def test_a_resumed_run_keeps_files_that_only_share_a_name_with_its_own(text):
    with interrupted_at(2):
        train(text, "run", status=130)
    paths = [write(folder("run") / name) for name in ("mlperf.log", "diverged.txt", "tracker.json")]
    assert run_json("runs")[0]["state"] == "stopped"
    train(text, "run")
    assert "mlperf.log" in train(text, "run", None, "--replace", status=2).stderr
    assert [path.read_text() for path in paths] == ["mine"] * 3


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_trace_replaces_only_an_earlier_trace(text, tmp_path, name):
    path = write(tmp_path / name)
    assert "not an earlier trace" in train(text, "a", None, "--profile", path, status=2).stderr
    assert path.read_text() == "mine"
    path.unlink()
    for name in "ab":
        assert "Wrote a trace" in train(text, name, None, "--profile", path).stderr


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_an_earlier_plot(text, tmp_path, suffix):
    train(text, "run")
    plot = tmp_path / f"curves.{suffix}"
    for _ in range(2):
        run("runs", "--plot", plot)
    # A paper holds the plots that it includes, with their metadata.
    paper = b"%PDF-1.5\n" + plot.read_bytes()
    plot.write_bytes(paper)
    assert "not an earlier plot" in run("runs", "--plot", plot, status=2).stderr
    assert plot.read_bytes() == paper


def test_a_sweep_replaces_only_its_own_runs(text):
    sweep(text, "--seeds=2")
    assert "name of a sweep" in train(text, "s", status=2).stderr
    assert (
        "starts from"
        in sweep(text, "--seeds=1", "--init-from=s-seed0", "--replace", status=2).stderr
    )

    train(text, "s-seed1", None, "--replace")
    before = snapshot(folder("s-seed1"))
    for more in ((), ("--replace",)):
        assert "not part of this sweep" in sweep(text, "--seeds=2", *more, status=2).stderr
    assert [row["name"] for row in run_json("runs", "s")] == ["s-seed0"]

    # An earlier lmp recorded only the command.
    path = folder("s-seed0") / "manifest.json"
    manifest = storage.read_sealed(path, 1) | {"command": ["lmp", "sweep", "--name", "s"]}
    del manifest["sweep"]
    storage.write_sealed(path, manifest)
    sweep(text, "--vary=optim.lr=0.01", "--replace")
    assert not folder("s-seed0").exists()
    assert snapshot(folder("s-seed1")) == before


@pytest.mark.parametrize("named_tokenizer", [False, True])
def test_a_kill_while_a_run_is_deleted_leaves_all_of_it_or_none(text, tmp_path, named_tokenizer):
    if named_tokenizer:
        run("tokenize", text, "--name=run", "--kind=char")
    train(text, "run")
    notes = write(folder("run") / "checkpoints/step-00000006/notes.txt")
    whole = snapshot(folder("run"))
    stays = {
        p: b
        for p, b in whole.items()
        if p == notes or (named_tokenizer and "tokenizer" in p.parent.name)
    }
    copy = Path(shutil.copytree(folder("run"), tmp_path / "copy"))
    for number in itertools.count():
        shutil.copytree(copy, folder("run"), dirs_exist_ok=True)
        try:
            with killed_at(number):
                Experiment("run").remove()
            break
        except Killed:
            survived = Experiment("run").has_run()
            with Experiment("run").locked():
                assert snapshot(folder("run")) == (whole if survived else stays)
    assert number > 10
    assert snapshot(folder("run")) == stays


def test_a_run_that_is_killed_before_its_manifest_starts_again(text):
    write_sealed = storage.write_sealed

    def dying(path, value):
        if path.name == "manifest.json":
            raise Killed
        write_sealed(path, value)

    with mock.patch.object(storage, "write_sealed", dying), pytest.raises(Killed):
        train(text, "run")
    assert (folder("run") / "config.toml").exists()
    train(text, "run", {"tokenizer.kind": "whitespace"})

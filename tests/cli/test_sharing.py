"""Folders, and the names of the user and the host, stay out of whatever is shared."""

import csv
import socket
import sys

import pytest

from lmp import sharing
from tests.support import flags, folder, prose, run, run_json, snapshot, train

INHERITED = dict.fromkeys(["tokenizer.kind", "model.layers", "model.width"])


@pytest.mark.parametrize(
    ("key", "value", "shared"),
    [
        ("data.train", ["/home/alice/acme/a.txt", "acme/books/"], ["a.txt", "books"]),
        ("data.train", ["/srv/{acme}/**/*.py", "/home/alice", "/"], ["*.py", "~", "/"]),
        ("data.valid", [r"C:\Users\alice\a.txt", r"C:\Users\alice"], ["a.txt", "~"]),
        ("data.valid", ["2024/a.txt", "2025/a.txt"], ["a.txt", "a.txt (2)"]),
        ("data.train", ["hf:org/tales:short", "builtin:python"], None),
        ("train.init_from", "../acme/base", "base"),
        ("train.init_from", "first:200", None),
        ("tokenizer.source", "~alice/corpus", "corpus"),
        ("model.lexicon", "acme/words.txt", "words.txt"),
        ("task.files", {"words": "/acme/words.txt"}, {"words": "words.txt"}),
        ("data.separator", "//", None),
        ("task.labels", ["sci/tech", "/r/python"], None),
        ("model.chat_template", "{{ text }}</s>", None),
        ("optim.betas", [0.9, 0.95], None),
    ],
)
def test_a_path_is_shared_as_its_last_name(key, value, shared):
    assert sharing.settings({key: value}) == {key: shared or value}


@pytest.fixture
def home(exp, tmp_path, monkeypatch):
    """All that is personal has "alice" in it."""
    home = tmp_path / "alice"
    for seed, client in enumerate(["alices-client", "alices-other"]):
        (home / client).mkdir(parents=True)
        (home / client / "story.txt").write_text(prose(200, seed), encoding="utf-8")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    monkeypatch.setenv("USER", "alice")
    monkeypatch.setattr(socket, "gethostname", lambda: "alices-laptop")
    monkeypatch.setattr(sys, "argv", [str(home / "lmp"), "train"])
    monkeypatch.setitem(sys.modules, "transformers", None)  # Checking an export takes a while.
    monkeypatch.chdir(home)
    return home


def test_tables_plots_exports_and_logs_have_nothing_personal(home, tmp_path):
    run("prepare", "alices-client", "--out", "alices-client/corpus", "--workers=1")
    train("alices-client/corpus", "first", {"tokenizer.kind": None, "train.mlperf_log": True})
    train("alices-client/story.txt", "third")
    run("export", "first", "--format=hf", "--out", "alices-client/base")
    train(home / "alices-other/story.txt", "second", INHERITED, "--init-from=alices-client/base")

    shared = tmp_path / "shared"
    shared.mkdir()
    for number, source in enumerate(["first", "second", "./alices-client/base"]):
        for kind in ("hf", "gguf", "ollama"):
            run("export", source, "--format", kind, "--out", shared / f"{number}.{kind}")
    for kind in ("csv", "markdown", "latex"):
        table = run("runs", "--format", kind).stdout
        (shared / f"runs.{kind}").write_text(
            table + run("runs", "--group", "--format", kind).stdout
        )
    run("runs", "--plot", shared / "curves.svg")

    files = snapshot(shared) | {"mlperf.log": (folder("first") / "mlperf.log").read_bytes()}
    assert [name for name, content in files.items() if b"alice" in content] == []
    assert b'"story.txt"' in files[shared / "1.hf/README.md"]
    rows = csv.DictReader(run("runs", "second", "third", "--format=csv").stdout.splitlines())
    assert [row["data.train"] for row in rows] == ['["story.txt"]', '["story.txt (2)"]']


def test_no_run_is_named_after_the_user_or_after_a_varied_paths_folders(home):
    (home / "alices-client").rename(home / "data")
    assert run_json("train", home / "data", *flags())["name"].startswith("data-")
    varied = f"data.train={home}/data/story.txt,{home}/alices-other/story.txt"
    names = run("sweep", "data", "--name=s", "--vary", varied, *flags(), "--dry-run").stdout.split()
    assert len({*names}) == 2
    assert all("story.txt" in name and "alice" not in name for name in names)

"""The prepared folder: how it is made, resumed and extended, and how runs use it."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from lmp import storage
from lmp.data.tokenizers import load_tokenizer
from lmp.data.tokens import tokenize
from lmp.preparing import chunks, executors
from tests.data.support import corpus_of, json_lines, prose, text_dataset, write
from tests.preparing.support import STORY, contents, kept, page, pdf, prepare, stories
from tests.support import flags, run, run_json

pytestmark = pytest.mark.usefixtures("inline", "exp")
OWN_TOKENIZER = flags({"tokenizer.kind": None})


def refusal(*arguments):
    return run(*arguments, status=2).stderr


@pytest.mark.parametrize("start", [None, 1])
def test_the_shards_are_one_stream_of_the_kept_text(monkeypatch, start):
    if start:
        monkeypatch.setattr("lmp.data.tokenizers.base.Tokenizer.start_id", start)
        monkeypatch.setenv("LMP_CACHE_DIR", "cache")
    result = prepare(stories("in"), "--set", f"tokenizer.vocab_size={400 + bool(start)}")
    tokenizer = load_tokenizer(Path("out/tokenizer"))
    streams = text_dataset(train=["out"]).tokenize(tokenizer)
    assert len(list(Path("out").glob("tokens/train-*.bin"))) > 2
    assert result["documents"] == len(kept()) == 30
    assert start or result["tokens"] == streams.train_tokens + streams.valid_tokens
    for split, stream in [("train", streams.train[0]), ("valid", streams.valid["out"])]:
        path = write(Path(f"{split}.jsonl"), json_lines(row["text"] for row in kept(split=split)))
        expected = tokenize(corpus_of(path), tokenizer)
        assert np.array_equal(stream.ids, expected.ids)
        assert np.array_equal(stream.documents, expected.documents)
        assert stream.bytes == expected.bytes
        places = np.random.default_rng(0).integers(len(expected.ids) - 1, size=(40, 2))
        for first, last in places:
            assert np.array_equal(stream.ids[1:][first:last], expected.ids[1:][first:last])
        assert np.array_equal(stream.ids[places[:, 0]], expected.ids[places[:, 0]])


@pytest.mark.parametrize("task", ["causal", "bert"])
def test_it_trains_the_same_elsewhere_and_without_its_text(exp, task):
    prepare(stories("in"))
    shutil.copytree("out", "moved", ignore=shutil.ignore_patterns("text", ".lmp-prepare"))
    shutil.rmtree("in")
    for name in ("out", "moved"):
        run("train", name, "--name", name, "--task", task, *OWN_TOKENIZER)
    first, second = (sorted((exp / n).rglob("model.safetensors"))[-1] for n in ("out", "moved"))
    assert first.read_bytes() == second.read_bytes()
    assert contents(exp / "moved/tokenizer") == contents("out/tokenizer")
    assert run_json("eval", "moved")["loss"] == run_json("eval", "out")["loss"]


def test_another_tokenizer_needs_the_text():
    prepare(stories("in"))
    prepare(stories("more", range(40, 60)), out="own")
    prepare("more", "--tokenizer", "out", out="shared")
    mix = "--set", "data.weights=[3, 1]", "--dry-run", *OWN_TOKENIZER
    assert "another tokenizer" in run("train", "out", "own", *mix).stderr
    run("train", "out", "--dry-run", *flags())
    for name in ("out", "own", "shared"):
        shutil.rmtree(f"{name}/text")
    assert "lacks its text" in refusal("train", "out", "own", *mix)
    run("train", "out", "more", *mix)
    run("train", "out", "shared", "--dry-run", *OWN_TOKENIZER)
    run("train", "out", "shared", "--name", "mixed", *mix[:2], *OWN_TOKENIZER)


def test_one_document_still_trains():
    prepare(write(Path("book.txt"), prose(3000)))
    streams = text_dataset(train=["out"]).tokenize(load_tokenizer(Path("out/tokenizer")))
    (train,), (valid,) = streams.train, streams.valid.values()
    assert valid.tokens == (train.tokens + valid.tokens) // 20
    assert train.documents.tolist() == [[1, len(train.ids)]]
    assert valid.documents.tolist() == [[1, len(valid.ids) - 1]]
    run("train", "out", "--name", "book", *OWN_TOKENIZER)


def test_a_stop_at_any_write_ends_in_the_same_bytes(monkeypatch):
    stories("in", range(10))
    write(Path("in/page.html"), page(STORY))
    options = "in", "--set", "tokenizer.kind=char"
    prepare(*options, out="whole")
    flush = storage.flush
    for allowed in count(1, 3):
        left = iter(range(allowed))

        def flush_or_stop(path, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            flush(path)

        monkeypatch.setattr(storage, "flush", flush_or_stop)
        try:
            run("prepare", *options, "--out", "out", status=130)
        except AssertionError:
            break
        if not Path("out/manifest.json").exists():
            assert "not finished" in refusal("train", "out", "--dry-run")
    assert allowed > 7
    assert contents("out") == contents("whole")


def test_real_workers_give_the_same_bytes(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**22)  # The workers do not see a patch.
    write(Path(stories("in"), "a.pdf"), pdf("Hello."))
    prepare("in", out="inline")
    monkeypatch.setitem(executors.EXECUTORS, "local", executors.local)
    prepare("in", "--workers", 2)
    assert contents("out") == contents("inline")


def test_new_files_cost_only_their_own_work(inline):
    prepare(stories("in", range(10, 40)))
    before = contents("out")
    inline.clear()
    prepare("in")
    assert not inline
    shutil.copy("in/020.txt", "in/000.txt")
    assert prepare(stories("in", [5]))["dropped"] == {"exact duplicate": 1}
    assert [task.func.__name__ for task in inline] == ["read_batch", "assess", "write_shard"]
    assert [one.name for one in inline[0].args[0]] == ["in/000.txt", "in/005.txt"]
    changed = {name for name, content in before.items() if contents("out")[name] != content}
    assert changed == {
        "manifest.json",
        "skipped.jsonl",
        ".lmp-prepare/batches.json",
        ".lmp-sources.json",
    }


def test_edited_and_deleted_files_leave_the_corpus():
    prepare(stories("in"))
    write(Path("in/001.txt"), STORY)
    Path("in/002.txt").unlink()
    notices = run("prepare", "in", "--out", "out").stderr
    assert "will lose the text of 1 file not in DATA: in/002.txt" in notices
    assert sorted(row["text"] for row in kept()) == sorted(
        p.read_text() for p in Path("in").glob("*")
    )


def test_out_may_lie_inside_the_input():
    first = prepare(stories("in"), out="in/out")
    assert prepare("in", out="in/out") == first
    assert "both DATA and part of --out" in refusal("prepare", "in/out", "--out", "in/out")
    assert "both DATA and part of --out" in refusal("prepare", "in", "--out", ".")


def test_nothing_of_the_users_is_touched():
    write(Path("mine/manifest.json"), "{}")
    for out in ("mine", "mine/manifest.json"):
        assert "holds other files" in refusal("prepare", stories("in"), "--out", out)
    assert contents("mine") == {"manifest.json": b"{}"}
    prepare("in")
    assert "would lose" in refusal("prepare", stories("other", [99]), "--out", "out")
    own = [write(Path("out", name), "mine") for name in ("notes.txt", "text/train-1.jsonl.gz")]
    prepare("in", "other", "--clean", "none", "--set", "tokenizer.kind=char")
    assert all(path.read_text() == "mine" for path in own)


@pytest.mark.parametrize("other", ["elsewhere/in", "in/1*.txt"])
def test_other_files_under_the_same_name_do_not_replace_a_corpus(other):
    stories("in", range(95, 105))
    stories("elsewhere/in", range(5))
    prepare("in/0*.txt")
    before = contents("out")
    assert "would lose" in refusal("prepare", other, "--out", "out")
    assert contents("out") == before


def test_damage_is_noticed_and_mended():
    prepare(stories("in", range(60, 90)))
    whole, path = contents("out"), next(Path("out").glob("tokens/train-*.bin"))
    for content in (bytes(path.stat().st_size), b""):
        path.write_bytes(content)
        assert "missing or damaged" in refusal("train", "out", "--name", "a", *OWN_TOKENIZER)
    prepare("in")
    assert contents("out") == whole
    write(Path("out/manifest.json"), json.dumps({"format": 2}))
    assert "Upgrade lmp" in refusal("train", "out", "--dry-run")
    assert "Upgrade lmp" in refusal("prepare", "in", "--out", "out")


def test_train_on_a_raw_folder_prints_the_command_that_cleans_it():
    stories("my texts", range(3))
    assert "lmp prepare" not in run("train", "my texts", "--dry-run", *flags()).stderr
    shutil.copy("my texts/000.txt", "my texts/copy.txt")
    write(Path("my texts/a.html"), page(STORY))
    write(Path("my texts/paper.pdf"), pdf("Hello."))
    notices = run("train", "my texts", "--dry-run", *flags()).stderr
    for part in ("1 HTML page", "1 repeated document", "my texts/paper.pdf"):
        assert part in notices
    assert "lmp prepare 'my texts' --out prepared" in notices


def test_the_slurm_executor_with_a_stand_in_for_srun(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**22)
    script = "n=${1#*=}; shift 3; for r in $(seq 0 $((n - 1))); do "
    script += 'SLURM_PROCID=$r SLURM_NTASKS=$n "$@"'
    write(Path("bin/srun"), f"#!/bin/sh\n{script} || exit; done").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    prepare(stories("in"), out="inline")
    prepare("in", "--executor", "slurm", "--workers", 2)
    assert contents("out") == contents("inline")

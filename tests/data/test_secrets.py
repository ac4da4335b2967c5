"""Keys and passwords stay out of the text of every task. All of them here are invented."""

import base64
import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lmp.data.readers import ReadStats, limits
from lmp.experiment.folder import Experiment
from tests.data.support import KEY_LINES, PASSWORD, private_key, prose, read, saved_as, table, write
from tests.support import flags, interrupted_at, run, run_json, train, weight_bytes

BEGIN, *_, END = private_key().splitlines()
SECRET_NAMES = ["prod.env", "id_rsa", "id_ed25519_work", "Server.KEY", "aws/credentials"]
SECRET_NAMES += ["prod.env.bak", "app.env.local", "secrets.yaml", "credentials.json", "a.pem.gz"]
SECRET_NAMES += ["passwords.txt", "secrets.txt", "token", "env"]
ORDINARY_NAMES = ["credentials.py", "key.txt", "env.py", "secrets.md", "monkey", "credentials/a.c"]


@pytest.fixture(autouse=True)
def here(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("spec", ["in", "in/**/*"])
def test_secret_files_are_left_out_and_named(spec):
    for name in SECRET_NAMES:
        write(Path("in", name), PASSWORD)
    for name in ORDINARY_NAMES:
        write(Path("in", name), name)
    assert sorted(read(spec, stats := ReadStats())) == sorted(ORDINARY_NAMES)
    assert stats.skipped == {"secret file": len(SECRET_NAMES)}
    assert all(f"in/{name}" in stats.warnings[0] for name in SECRET_NAMES)


def test_a_secret_file_that_the_shell_names_is_refused():
    files = write(Path("a.env"), PASSWORD), write(Path("b.txt"), prose(500))
    notices = run("train", *files, "--dry-run", *flags(), status=2).stderr
    assert "a.env" in notices and PASSWORD not in notices


LAYOUTS = {
    "plain": private_key(),
    "pkcs8": private_key(""),
    "openssh": private_key("OPENSSH "),
    "pgp": private_key("PGP ").replace("KEY-", "KEY BLOCK-"),
    "encrypted": private_key().replace("\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES,0A\n\n", 1),
    "one line": private_key().replace("\n", " "),
    "json": json.dumps(private_key())[1:-1].replace("/", "\\/").replace("+", "\\u002B"),
    "source code": private_key().replace("\n", '\\n" +\n        "'),
    "quoted mail": private_key().replace("\n", "\n> "),
    "in base64": base64.b64encode(private_key().encode()).decode(),
    "putty": "Private-Lines: 2\n" + "\n".join(KEY_LINES[:2]) + "\nPrivate-MAC: 0a1b2c3d",
    "hub token": "hf_" + "aB3x" * 8 + "yz",
    "aws": "AKIA" + "Q7" * 8 + "\nAWS_SECRET_ACCESS_KEY=" + "aB3/x" * 8,
    "cut short": private_key().removesuffix(f"\n{END}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_key_is_removed_and_the_text_around_it_stays(layout):
    path = write(Path("notes.txt"), f"Before: {LAYOUTS[layout]}\nAnd after it.")
    assert read(path, stats := ReadStats()) == ["Before: \nAnd after it."]
    assert stats.warnings == ["notes.txt has a private key, which is left out."]


def test_keys_are_found_wherever_the_chunks_end(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 97)
    parts = [prose(seed, seed) + "\n" for seed in range(1, 200)]
    path = write(Path("a.txt.gz"), gzip.compress(private_key().join(parts).encode()))
    assert read(path, stats := ReadStats()) == ["".join(parts)]
    assert stats.skipped == {"private key": len(parts) - 1}


@pytest.mark.parametrize(
    "text",
    [
        f"A key begins with {BEGIN} and ends with {END}.",
        f"{BEGIN}\n...\n{END}",
        f'HEAD = "{BEGIN}"\n# See commit {"0a" * 20} for why this kind is not read.\n'
        f'raise NotImplementedError(HEAD)\nFOOT = "{END}"\n',
        private_key().replace("PRIVATE", "PUBLIC"),
    ],
    ids=["prose", "placeholder", "code", "public"],
)
def test_text_that_only_mentions_a_key_stays(text):
    assert read(write(Path("a.txt"), text)) == [text]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_key_is_removed_from_a_cell(suffix):
    texts, path = ["A first text.", f"Mine is {private_key()}, see?"], Path(f"a.{suffix}")
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
    else:
        write(path, saved_as(suffix, texts))
    assert read(path) == ["A first text.", "Mine is , see?"]


def files_for(task):
    texts = [f"{private_key()} Why?", *(prose(8, n).replace("\n", " ") for n in range(60))]
    if task == "translate":
        sides = "\n".join(texts), "\n".join(reversed(texts))
        return write(Path("a.en"), sides[0]), write(Path("a.de"), sides[1])
    if task == "chat":
        turns = ([{"role": r, "content": t} for r in ("user", "assistant")] for t in texts)
        return [write(Path("a.jsonl"), "\n".join(json.dumps({"messages": t}) for t in turns))]
    rows = [("text", "label"), *((text, "ab"[n % 2]) for n, text in enumerate(texts))]
    return [write(Path("a.csv"), table(rows))]


@pytest.mark.parametrize("task", ["causal", "classify", "chat", "translate"])
def test_no_task_shows_or_learns_a_key(exp, task):
    tokenizer = "--set", "tokenizer.kind=char"
    notices = run("train", *files_for(task), "--task", task, "--dry-run", *tokenizer).stderr
    assert "has a private key" in notices and "Example: " in notices
    assert BEGIN not in notices and KEY_LINES[0][:20] not in notices


def test_a_run_of_an_earlier_release_keeps_the_text_that_it_began_with(exp):
    write(Path("in/a.env"), PASSWORD)
    write(Path("in/b.txt"), prose(2000) + private_key())
    train("in", "whole", {"data.keep_secrets": True})
    with interrupted_at(2):
        train("in", "old", {"data.keep_secrets": True}, status=130)
    experiment = Experiment("old")
    manifest = experiment.manifest()
    del manifest.request["data.keep_secrets"], manifest.settings["data.keep_secrets"]
    experiment.describe(experiment.settings(), manifest)
    config = experiment.path / "config.toml"
    config.write_text(config.read_text().replace("keep_secrets = true\n", ""))
    assert "keep_secrets" not in config.read_text()

    assert "left out: in/a.env" in run("train", "--config", config, "--dry-run").stderr
    assert PASSWORD not in train("in", "old").stderr
    assert weight_bytes("old") == weight_bytes("whole")
    assert run_json("eval", "old")["loss"] == run_json("eval", "whole")["loss"]

"""Keys and passwords reach no file of a prepared folder. All of them here are invented."""

import shutil
from pathlib import Path

import pytest

from lmp.data.tokenizers import load_tokenizer
from lmp.preparing import chunks
from tests.data.support import KEY_LINES, PASSWORD, json_lines, private_key, write
from tests.preparing.support import (
    STORY,
    as_first_release,
    crawl_record,
    kept,
    page,
    prepare,
    response,
    skipped,
    stories,
    tarred,
    texts_by_source,
    zipped,
)
from tests.support import flags, run

pytestmark = pytest.mark.usefixtures("inline", "exp")
WGET = "metadata://gnu.org/software/wget/warc"


def has_secret(out="out"):
    records = (r for path in Path(out).rglob("*.chunk") for r in chunks.load(path))
    texts = [*(row["text"] for row in kept(out)), *(record.data.decode() for record in records)]
    return any(secret in text for text in texts for secret in (PASSWORD, *KEY_LINES))


def test_secrets_are_left_out_and_named_wherever_they_lie():
    secret = PASSWORD.encode()
    crawl = [
        response("http://me:hunter@a/credentials", "text/html", page(STORY).encode()),
        response("http://a/prod.env", "text/plain", secret),
        crawl_record("resource", f"{WGET}/wget.log", "text/plain", secret),
        crawl_record("resource", f"{WGET}/wget_arguments.txt", "text/plain", secret),
    ]
    files = {
        "prod.env": secret,
        "a.zip": zipped({"b.tgz": tarred({"x/id_rsa": secret}), "credentials.py": "import os"}),
        "c.warc": b"".join(crawl),
        "notes.txt": f"Mine: {private_key()}",
        "rows.jsonl": json_lines([f"Yours: {private_key()}"]),
        "page.html": page(f"{STORY} {private_key()}"),
    }
    for name, content in files.items():
        write(Path("in", name), content)
    named = write(Path("server.key"), secret)
    notices = run("prepare", "in", named, "--out", "out", "--clean", "none").stderr
    assert not has_secret()
    assert texts_by_source() == {
        "in/a.zip/credentials.py": "import os",
        "in/c.warc#http://a/credentials": STORY,
        "in/notes.txt": "Mine: ",
        "in/rows.jsonl": "Yours: ",
        "in/page.html": f"{STORY} ",
    }
    addresses = "http://a/prod.env", f"{WGET}/wget.log", f"{WGET}/wget_arguments.txt"
    secret_files = ["in/prod.env", "server.key", "in/a.zip/b.tgz/x/id_rsa"]
    secret_files += [f"in/c.warc#{address}" for address in addresses]
    assert {name: row["reason"] for name, row in skipped().items()} == {
        **dict.fromkeys(secret_files, "secret file"),
        **dict.fromkeys(["in/notes.txt", "in/rows.jsonl", "in/page.html"], "private key"),
    }
    assert all(name in notices for name in skipped())


def test_a_corpus_with_secrets_trains_as_it_is_and_loses_them_when_prepared_again():
    write(Path("in/0.env"), f"{PASSWORD} Ж\n" * 100)
    write(Path(stories("in", range(1, 6)), "key.txt"), private_key())
    prepare("in", "--set", "data.keep_secrets=true", "--set", "tokenizer.kind=char")
    as_first_release("out")
    shutil.copytree("out", "old")
    notices = run("train", "old", "--dry-run", *flags({"tokenizer.lowercase": True})).stderr
    assert "7 documents" in notices and PASSWORD not in notices

    prepare("in")
    assert has_secret("old") and not has_secret()
    old, new = (load_tokenizer(Path(out, "tokenizer")).token_bytes for out in ("old", "out"))
    assert "Ж".encode() in old and "Ж".encode() not in new

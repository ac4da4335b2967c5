import os
from pathlib import Path

import pytest

from lmp.data.readers import ReadStats
from lmp.errors import InputError
from tests.data.support import corpus_of, json_lines, learn, prose, read, text_dataset, write


def test_clutter_is_skipped_and_counted(tmp_path):
    write(tmp_path / "mes récits/l'été [1].txt", "one")
    write(tmp_path / "notes", "two")
    write(tmp_path / ".DS_Store", b"\0\0\0\1Bud1")
    write(tmp_path / ".git/HEAD", "ref: main")
    write(tmp_path / "cover.JPG", b"\xff\xd8\xff")
    write(tmp_path / "core", bytes(range(256)))
    write(tmp_path / "package.json", '{"name": "tales", "about": "a few short tales"}')
    (tmp_path / "mes récits/loop").symlink_to(tmp_path)
    (tmp_path / "same").symlink_to("notes")
    (tmp_path / "gone").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    stats = ReadStats()
    assert read(tmp_path, stats) == ["one", "two"]
    kinds = ["hidden file", "hidden folder", "image", "binary file", "textless data file"]
    kinds += ["link loop", "repeated link", "broken link", "special file"]
    assert stats.skipped == dict.fromkeys(kinds, 1)


def test_the_report_follows_the_folder(tmp_path):
    write(tmp_path / "a.txt", "one")
    assert corpus_of(tmp_path).describe().endswith("1 document, 3 B")
    write(tmp_path / "a.png", b"\x89PNG")
    assert corpus_of(tmp_path).describe().endswith("skipped 1 image")


@pytest.mark.parametrize("accented", ["\xe9", "e\u0301"])
@pytest.mark.parametrize("direction", [1, -1])
def test_the_order_does_not_depend_on_the_file_system(tmp_path, direction, accented):
    names = ["B", "a/z", "b10", "b9", "f", accented]
    for name in names[::direction]:
        write(tmp_path / f"{name}.txt", name)
    assert read(tmp_path) == names


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*.txt", "a"), ("**/*.txt", "ac"), ("*/*", "cd"), ("[ab].*", "ab"), ("s*", "cd")],
)
def test_globs(tmp_path, pattern, expected):
    for name in ("a.txt", "b.md", "sub/c.txt"):
        write(tmp_path / name, Path(name).stem)
    write(tmp_path / "sub/d.jsonl", json_lines("d"))
    assert read(tmp_path / pattern) == list(expected)


def test_what_lmp_writes_does_not_become_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LMP_CACHE_DIR")
    monkeypatch.delenv("LMP_EXP_DIR")
    write(tmp_path / "data/tale.txt", prose(300))
    before = text_dataset(train=["."])
    before.tokenize(learn(before.train[0], "char"))
    write(tmp_path / "exp/first/logs/0.log", "step 1")
    assert (tmp_path / "data/cache/tokens").is_dir()
    assert text_dataset(train=["."]).fingerprints() == before.fingerprints()


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("missing.txt", "does not exist"),
        ("*.csv", "matches no file"),
        ("book.pdf", "lmp prepare .*book.pdf --out"),
        ("binary.txt", "binary data"),
        ("pictures", r"no file with text \(skipped: image\)"),
    ],
)
def test_refusals_name_the_cause(tmp_path, name, problem):
    for existing in ("book.pdf", "binary.txt", "pictures/a.png"):
        write(tmp_path / existing, bytes(range(256)))
    with pytest.raises(InputError, match=problem):
        read(tmp_path / name)

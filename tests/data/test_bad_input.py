"""Bad rows, bad files, settings without effect, and what a run says about its data."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmp.data.readers import ReadStats, plain
from lmp.errors import InputError
from tests.data.support import TEXTS, dataset_of, examples, json_lines, quick, read, saved_as, write

MANY = [f"This is text, number {n}." for n in range(100)]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.mark.parametrize(
    ("suffix", "bad"), [("jsonl", '{"text": "cut\n'), ("csv", "7,one, two\n"), ("csv", '7,"a"b,\n')]
)
def test_a_few_bad_rows_are_counted_and_named_and_many_are_refused(tmp_path, caplog, suffix, bad):
    good = saved_as(suffix, MANY)
    dataset = dataset_of("causal", write(tmp_path / f"few.{suffix}", good + bad * 4))
    assert examples(dataset) == MANY
    assert "skipped 4 bad rows" in dataset.describe()[0]
    assert caplog.text.count(f"few.{suffix}, line 10") == 3
    path = write(tmp_path / f"many.{suffix}", saved_as(suffix, ["a, b"] * 100) + bad * 20)
    with pytest.raises(InputError, match=r"(?s)20 bad rows in 120.*data\.skip_bad=true"):
        read(path)
    assert read(path, skip_bad=True) == ["a, b"] * 100


def test_all_bad_files_are_named_at_once_and_can_be_skipped(tmp_path):
    write(tmp_path / "a.arrows", "set bell-style none\n")
    write(tmp_path / "b.txt", "good")
    write(tmp_path / "c.txt", b"word " * 100_000 + b"\xe9")
    write(tmp_path / "d.parquet", POINTER)
    write(tmp_path / "e.txt", POINTER)
    problems = r"(?s)4 bad files.*a\.arrows.*c\.txt.*d\.parquet is a Git LFS.*e\.txt.*skip_bad"
    with pytest.raises(InputError, match=problems):
        read(tmp_path)
    assert read(tmp_path, stats := ReadStats(), skip_bad=True) == ["good"]
    assert stats.remarks() == ["skipped 4 bad files"]


@pytest.mark.parametrize("encoding", [None, "utf-8", "cp1252"])
@pytest.mark.parametrize("stray", [b"\x92", b"\xed\xa0\xbd\xed\xb8\x80"])
def test_utf8_with_stray_bytes_is_not_garbled_or_called_another_encoding(tmp_path, encoding, stray):
    path = write(tmp_path / "a.txt", "café ".encode() * 10 + stray)
    with pytest.raises(InputError, match=r"offset 60\. The rest is UTF-8"):
        read(path, encoding=encoding)


def test_the_advice_differs_from_the_encoding_that_was_given(tmp_path):
    with pytest.raises(InputError, match=r"not valid CP1252.*data\.encoding=shift_jis"):
        read(write(tmp_path / "a.txt", "吾輩は猫である。".encode("shift_jis")), encoding="cp1252")


def test_json_lines_need_no_suffix(tmp_path):
    rows = [{"id": "1", "title": "A title", "text": text} for text in TEXTS]
    write(tmp_path / "AA/wiki_00", "\n".join(map(json.dumps, rows)))
    assert read(tmp_path) == TEXTS
    assert read(tmp_path, field="title") == ["A title"] * 5


def test_a_separator_is_advised_and_ends_documents(tmp_path, caplog):
    path = write(tmp_path / "a.txt", "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS))
    assert len(examples(dataset_of("causal", path))) == 1
    assert "data.separator=<|endoftext|>" in caplog.text
    assert examples(dataset_of("causal", path, data_separator="<|endoftext|>")) == TEXTS


@quick
@given(st.lists(st.text("a<>", max_size=5)), st.sampled_from(["<>", "<<>", "<"]))
def test_sections_are_what_split_gives_in_any_chunks(chunks, separator):
    found = ["".join(section) for section in plain.sections(chunks, separator, ReadStats())]
    assert found == "".join(chunks).split(separator)


@pytest.mark.parametrize(
    ("task", "names", "setting"),
    [
        ("causal", ["a.txt"], "field"),
        ("causal", ["a.txt"], "separator"),
        ("bert", ["a.jsonl"], "document"),
        ("translate", ["a.txt", "a.txt"], "pair_field"),
    ],
)
def test_a_setting_that_had_no_effect_is_refused(tmp_path, task, names, setting):
    paths = [write(tmp_path / name, saved_as(name[2:], TEXTS)) for name in names]
    with pytest.raises(InputError, match=f"data.{setting} has no effect"):
        dataset_of(task, *paths, **{f"data_{setting}": "paragraph"})


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('<refset setid="a">\n<seg id="1">Yes.</seg>\n', "SGML"),
        ('<?xml version="1.0"?>\n<tmx version="1.4"><body>\n', "TMX"),
    ],
)
def test_markup_around_pairs_is_refused_by_name(tmp_path, content, name):
    path = write(tmp_path / "a.xml", content)
    for paths in ([path], [path, path]):
        with pytest.raises(InputError, match=name):
            dataset_of("translate", *paths)


def test_a_very_deep_folder_is_read(tmp_path):
    folders = [tmp_path.joinpath(*"d" * depth) for depth in range(1, 601)]
    for folder in folders:
        folder.mkdir()
    path = write(folders[-1] / "a.txt", "deep")
    try:
        assert read(tmp_path) == ["deep"]
    finally:  # pytest's own clean-up recurses.
        path.unlink()
        for folder in reversed(folders):
            folder.rmdir()


@pytest.mark.parametrize(
    ("task", "name", "content", "shown"),
    [
        ("causal", "a.jsonl", json_lines(["Two\nlines"]), r'"Two\nlines"'),
        ("translate", "a.csv", "en,de\nYes.,Ja.\n", '"Yes." → "Ja."'),
        ("classify", "a.csv", "text,label\nFine.,good\nDull.,bad\n", '"Fine." → good'),
        ("tag", "a.conll", "Ada B-PER\nleft O\n", "Ada/B-PER left/O"),
        (
            "span",
            "a.csv",
            "context,question,answers\nAda left.,Who?,Ada\n",
            '"Who?" in "Ada left." → "Ada"',
        ),
    ],
)
def test_an_example_is_shown_as_the_task_sees_it(tmp_path, caplog, task, name, content, shown):
    with caplog.at_level(logging.INFO, "lmp"):
        dataset_of(task, write(tmp_path / name, content))
    assert f"Example: {shown}" in caplog.messages

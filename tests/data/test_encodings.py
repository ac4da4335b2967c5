"""Encodings, line ends and compression: the same documents, or a refusal that says why."""

import bz2
import gzip
import lzma

import pytest

from lmp.data.readers import limits
from lmp.data.readers.compression import zstd
from lmp.errors import InputError
from tests.data.support import TEXTS, read, saved_as, text_dataset, write

SUFFIXES = ["txt", "jsonl", "json", "csv", "tsv"]
SAVINGS = {
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 mark": lambda text: text.encode("utf-16"),
    "utf-16-be mark": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32 mark": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "crlf twice": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last line end": lambda text: text.rstrip("\n"),
}
COMPRESSIONS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
}
LEGACY = {
    "cp1252": "Voilà, a “naïve” café.",
    "shift_jis": "abc 吾輩は猫である。",
    "gb18030": "abc 床前明月光",
    "koi8-r": "abc Привет, мир",
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_marks_and_line_ends_give_the_clean_documents(tmp_path, suffix, saving):
    path = write(tmp_path / f"a.{suffix}", SAVINGS[saving](saved_as(suffix, TEXTS)))
    assert read(path, document="paragraph") == TEXTS


@pytest.mark.parametrize("ending", ["\r\n", "é", "😀"])
def test_a_chunk_may_end_inside_a_character_or_line_end(tmp_path, ending):
    text = "a\n" + "a" * (limits.CHUNK_BYTES - 3) + ending + "b"
    assert read(write(tmp_path / "a.txt", text)) == [text.replace("\r", "")]


def test_only_a_line_feed_ends_a_line(tmp_path):
    lines = ["a\rb", "c\x85d", "e\u2028f", "g\th\x0ci"]
    assert read(write(tmp_path / "a.txt", "\n".join(lines)), document="line") == lines


@pytest.mark.parametrize("encoding", LEGACY)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_other_encodings_are_refused_until_named(tmp_path, suffix, encoding):
    content = saved_as(suffix, [LEGACY[encoding]]).encode(encoding)
    path = write(tmp_path / f"old.{suffix}", content)
    offset = next(index for index, byte in enumerate(content) if byte > 127)
    with pytest.raises(InputError, match=rf"old\.{suffix}.*offset {offset}\b.*data\.encoding"):
        read(path)
    assert read(path, encoding=encoding, document="line") == [LEGACY[encoding]]


def test_the_offset_counts_from_the_start_of_the_file(tmp_path):
    with pytest.raises(InputError, match="offset 600000"):
        read(write(tmp_path / "a.txt", b"word " * 120_000 + b"\xe9 "))


def test_japanese_in_seven_bits_is_not_taken_for_ascii(tmp_path):
    with pytest.raises(InputError, match="iso2022_jp"):
        read(write(tmp_path / "a.txt", "吾輩は猫である。".encode("iso2022_jp")))


def test_a_named_encoding_does_not_garble_utf8_files_beside_it(tmp_path):
    write(tmp_path / "new.txt", "café au lait")
    write(tmp_path / "old.txt", "café au lait".encode("cp1252"))
    assert read(tmp_path, encoding="cp1252") == ["café au lait"] * 2


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="not a known encoding"):
        text_dataset(train=[str(write(tmp_path / "a.txt", "text"))], encoding=name)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_compressed_files(tmp_path, suffix, compression):
    content = COMPRESSIONS[compression](saved_as(suffix, TEXTS).encode())
    assert (
        read(write(tmp_path / f"a.{suffix}.{compression}", content), document="paragraph") == TEXTS
    )


@pytest.mark.parametrize("compress", COMPRESSIONS.values(), ids=COMPRESSIONS)
def test_compression_is_known_by_content_and_may_come_in_parts(tmp_path, compress):
    assert read(write(tmp_path / "a.txt", compress(b"one ") + compress(b"two"))) == ["one two"]


@pytest.mark.parametrize("compress", COMPRESSIONS.values(), ids=COMPRESSIONS)
def test_a_download_cut_short_is_refused(tmp_path, compress):
    with pytest.raises(InputError, match=r"a\.txt.*cut short"):
        read(write(tmp_path / "a.txt", compress(saved_as("txt", TEXTS).encode())[:-12]))


def test_unspaced_utf16_without_a_mark_is_read_once_it_is_named(tmp_path):
    text = "山羊睡觉了。" * 50
    assert read(write(tmp_path / "a.txt", text.encode("utf-16-le")), encoding="utf-16-le") == [text]

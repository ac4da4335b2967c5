"""Damage to DATA is named, damage to the work folder is rebuilt, and no accident is remembered."""

import bz2
import errno
import gzip
import io
import lzma
import shutil
import tarfile
from functools import partial
from pathlib import Path

import pytest

from lmp.data.readers.compression import zstd
from lmp.data.readers.listing import File
from lmp.errors import InputError
from lmp.preparing import pipeline
from tests.data.support import prose, read, write
from tests.preparing.support import (
    STORY,
    contents,
    crawl_record,
    kept,
    prepare,
    skipped,
    stories,
    zipped,
)
from tests.support import run

pytestmark = pytest.mark.usefixtures("inline")
QUICK = "in", "--set", "tokenizer.kind=char"
TEXTS = [prose(150, seed) for seed in range(20)]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
UNCOMPRESSED_GZIP = partial(gzip.compress, compresslevel=0)


def tar_of(numbers, mtime=0):
    """A time with a fraction gives each member an extended header, as Python's `tar.add` does."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for number in numbers:
            entry, data = tarfile.TarInfo(f"{number}.txt"), TEXTS[number].encode()
            entry.size, entry.mtime = len(data), mtime
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def salvaged(name, content):
    """Return the numbers of the texts that are kept, and what is said of the file."""
    write(Path("in", name), content)
    write(Path("in/other.txt"), STORY)
    notices = run("prepare", *QUICK, "--out", "out").stderr
    numbers = sorted(TEXTS.index(row["text"]) for row in kept() if row["text"] != STORY)
    detail = skipped().get(f"in/{name}", {}).get("detail", "")
    assert detail in notices
    return numbers, detail


@pytest.mark.parametrize("mtime", [0, 0.5])
@pytest.mark.parametrize("number", [0, 3])
def test_a_damaged_header_costs_only_its_file(number, mtime):
    whole = tar_of(range(10), mtime)
    numbers, detail = salvaged("a.tar", flipped(whole, whole.index(f"{number}.txt".encode())))
    assert numbers == [n for n in range(10) if n != number]
    assert "damaged header" in detail


@pytest.mark.parametrize("beyond", [0, 100])
def test_a_tar_that_is_cut_at_a_header_says_so(beyond):
    whole = tar_of(range(10))
    cut = whole[: whole.index(b"3.txt") + beyond]
    assert salvaged("a.tar", cut) == ([0, 1, 2], "It is cut short.")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_joined_archives_are_read_whole(suffix):
    joined = b"".join(COMPRESSORS[suffix](tar_of(range(at, at + 10))) for at in (0, 10))
    assert salvaged(f"a.tar.{suffix}", joined) == ([*range(20)], "")


def test_text_that_fails_its_checksum_is_left_out_and_the_streams_around_it_stay():
    first, second, third = (UNCOMPRESSED_GZIP(tar_of([at, at + 1])) for at in (0, 2, 4))
    numbers, detail = salvaged("a.tar.gz", first + flipped(second, 600) + third)
    assert numbers == [0, 1, 4, 5]
    assert f"stream at byte {len(first):,} is damaged" in detail


def test_a_cut_download_keeps_its_whole_members():
    whole = UNCOMPRESSED_GZIP(tar_of(range(10)))
    assert salvaged("a.tgz", whole[: whole.index(b"4.txt") + 600]) == (
        [0, 1, 2, 3],
        "It is cut short.",
    )


def test_a_damaged_record_of_a_crawl_costs_only_itself():
    records = [crawl_record("conversion", "http://a/", "text/plain", t.encode()) for t in TEXTS[:3]]
    first, second, third = map(UNCOMPRESSED_GZIP, records)
    numbers, detail = salvaged("a.warc.gz", first + flipped(second, 300) + third)
    assert numbers == [0, 2] and "damaged" in detail


def test_joined_zips_are_named():
    numbers, detail = salvaged("a.zip", zipped({"a.txt": TEXTS[0]}) + zipped({"b.txt": TEXTS[1]}))
    assert numbers == [1] and "lacks its first files" in detail


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_train_reads_every_stream_of_a_file_or_refuses_it(suffix):
    first, second = (COMPRESSORS[suffix](text.encode()) for text in TEXTS[:2])
    path = Path(f"a.txt.{suffix}")
    assert read(write(path, first + bytes(4) + second)) == [TEXTS[0] + TEXTS[1]]
    for damaged in (flipped(second, 0), second[:-3]):
        with pytest.raises(InputError, match=f"Could not read {path}"):
            read(write(path, first + damaged))


@pytest.mark.parametrize("accident", ["vanishes", "is edited", "is edited and restored", "fails"])
def test_an_accident_while_a_file_is_read_is_not_remembered(monkeypatch, accident):
    path = Path(stories("in", range(5)), "002.txt")
    text, open_file, read_batch = path.read_text(), File.open, pipeline.read_batch
    prepare(*QUICK, out="whole")

    def read_after_accident(*arguments):
        if accident == "vanishes":
            path.unlink()
        elif accident == "is edited":
            write(path, text.upper())
        read_batch(*arguments)

    def open_during_accident(file):
        if file.path.endswith(path.name) and accident == "fails":
            raise OSError(errno.EIO, "Input/output error")
        if file.path.endswith(path.name) and accident == "is edited and restored":
            write(path, text)
            return io.BufferedReader(io.BytesIO(text.upper().encode()))
        return open_file(file)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "read_batch", read_after_accident)
        patch.setattr(File, "open", open_during_accident)
        assert "in/002.txt" in run("prepare", *QUICK, "--out", "out", status=2).stderr
    write(path, text)
    prepare(*QUICK)
    assert contents("out") == contents("whole")


def test_any_damage_to_the_work_ends_in_the_same_corpus():
    stories("in", range(20, 45))
    prepare(*QUICK)
    stories("in", range(4))
    prepare(*QUICK)
    whole = contents("out")
    patterns = "batches.json", "train-*.json", "*/index.json", "*/0000001.chunk", "*/*.npz"
    paths = [next(Path("out/.lmp-prepare").glob(pattern)) for pattern in patterns]
    for path in (*paths, Path("out/.lmp-sources.json")):
        content = path.read_bytes()
        for damaged in (None, content[:20], flipped(content, len(content) // 2)):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            prepare(*QUICK)
            assert contents("out") == whole, (path, damaged)
    shutil.rmtree("out/.lmp-prepare")
    prepare(*QUICK)
    assert contents("out") == whole

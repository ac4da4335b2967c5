"""Whatever a file holds, preparing it takes bounded memory."""

import gzip
import tracemalloc

import pytest

from lmp.data import tokens
from lmp.data.readers import limits
from lmp.errors import InputError
from tests.data.support import corpus_of, read, write

ENDLESS = {
    "jsonl": '{"text": "',
    "json": '[{"text": "',
    "csv": "id,text\n1,",
    "tsv": 'id\ttext\n1\t"',
}


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ENDLESS)
def test_an_endless_record_is_refused_without_reading_on(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 1_000_000)
    monkeypatch.setattr(limits, "JSON_CHARACTERS", 1_000_000)
    # Reading on would meet the missing end of this file, and give another error.
    content = gzip.compress(ENDLESS[suffix].encode() + b"word " * 1_000_000, 1)[:-100]
    with pytest.raises(InputError, match=r"line \d: a record is longer than the limit"):
        read(write(tmp_path / f"a.{suffix}.gz", content))


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_deep_nesting_is_refused(tmp_path, suffix):
    depth = 1_000_000
    content = f'{{"text": "a", "x": {"[" * depth}{"]" * depth}}}'
    with pytest.raises(InputError, match="line 1 is nested too deeply"):
        read(write(tmp_path / f"a.{suffix}", content))


def test_nesting_within_the_limit_is_read(tmp_path):
    depth = 199
    content = f'{{"text": "a", "x": {"[" * depth}{"]" * depth}}}'
    assert read(write(tmp_path / "a.jsonl", content)) == ["a"]


@pytest.mark.parametrize("unit", ["file", "line", "paragraph"])
@pytest.mark.parametrize("word", ["word ", "words"])
def test_a_longer_line_needs_no_more_memory(tmp_path, monkeypatch, cache, tokenizers, unit, word):
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 100_000)
    # With more threads, the peak depends on how many batches happen to be encoded at once.
    monkeypatch.setattr("lmp.hardware.host._MOST_THREADS", 1)

    def prepare(size):
        corpus = corpus_of(write(tmp_path / "a.txt", word * (size // 5)), document=unit)
        return peak_bytes(lambda: tokens.tokenize_holding_out(corpus, tokenizers["bpe"]))

    assert prepare(1_000_000) + 1_000_000 > prepare(4_000_000)

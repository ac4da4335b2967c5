"""From documents to passages to the cached stream of ids."""

import copy
import gzip
import os
from itertools import pairwise

import psutil
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from lmp.data import passages, tokens
from lmp.data.tokens import tokenize
from lmp.errors import InputError
from tests.data.support import (
    KINDS,
    TEXTS,
    corpus_of,
    joined,
    json_lines,
    prose,
    quick,
    saved_as,
    write,
)

runs = st.tuples(st.sampled_from(["a", "ab ", " ", "月\n"]), st.integers(1, 3000))
long_texts = st.lists(runs, min_size=1, max_size=5).map(lambda r: "".join(t * n for t, n in r))


@quick
@given(long_texts, st.sets(st.integers(0, 20_000), max_size=5))
def test_passages_are_bounded_and_depend_on_the_text_alone(text, places):
    edges = [0, *sorted(place for place in places if place < len(text)), len(text)]
    fragments = [(text[start:end], end == len(text)) for start, end in pairwise(edges)]
    found = list(passages.cut(fragments))
    assert found == list(passages.cut([(text, True)]))
    assert joined(found) == [text]
    assert max(len(part) for part, _ in found) <= 2 * passages.PASSAGE_CHARACTERS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", [None, 1])
def test_the_stream_is_the_documents_between_control_tokens(
    tmp_path, monkeypatch, cache, tokenizers, kind, start
):
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 3000)
    tokenizer, texts = copy.copy(tokenizers[kind]), [*TEXTS, prose(3000), "a", prose(700)]
    opening = [start] if start else []
    tokenizer.start_id = start or tokenizer.end_id
    stream = tokenize(corpus_of(write(tmp_path / "a.jsonl", json_lines(texts))), tokenizer)
    expected = [i for text in texts for i in (*opening, *tokenizer.encode(text), tokenizer.end_id)]
    assert stream.ids.tolist() == (expected if start else [tokenizer.end_id, *expected])
    assert stream.bytes == len("".join(texts).encode())


def test_the_same_text_in_any_container_is_the_same_corpus(tmp_path, monkeypatch, tokenizers):
    texts = [*TEXTS, prose(70_000).strip()]
    suffixes = ["txt", "jsonl", "json", "csv", "tsv"]
    paths = [write(tmp_path / f"a.{suffix}", saved_as(suffix, texts)) for suffix in suffixes]
    paths.append(write(tmp_path / "a.jsonl.gz", gzip.compress(paths[1].read_bytes(), 1)))
    paths += [tmp_path / "a.parquet", tmp_path / "folder"]
    parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    for number, text in enumerate(texts):
        write(tmp_path / f"folder/{number}.txt", text)
    results = set()
    for path in paths:
        monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / "caches" / path.name))
        corpus = corpus_of(path, document="paragraph")
        results.add((corpus.stats.text_sha256, tokenize(corpus, tokenizers["bpe"]).ids.tobytes()))
    assert len(results) == 1


def test_the_checksum_knows_where_documents_end(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(["ab", "c"]))
    first = corpus_of(path).stats.text_sha256
    assert corpus_of(write(path, json_lines(["a", "bc"]))).stats.text_sha256 != first


def test_caps(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([*TEXTS, prose(10_000)]))
    assert corpus_of(path, max_documents=2).first_documents(9, 100) == TEXTS[:2]
    assert 10_000 <= corpus_of(path, max_bytes=10_000).stats.bytes < 15_000


def test_the_sample_is_drawn_from_the_whole_corpus(tmp_path):
    lines = "\n".join(f"{number:05}" for number in range(10_000))
    corpus = corpus_of(write(tmp_path / "a.txt", lines), document="line")
    sample = list(corpus.sample(5000))
    assert sample == list(corpus.sample(5000))
    assert 900 < len(sample) < 1100
    assert {text[1] for text in sample} == set("0123456789")


@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_that_keeps_name_size_and_time_is_noticed(
    tmp_path, monkeypatch, cache, tokenizers, settled
):
    path, tokenizer = write(tmp_path / "a.txt", "the old text"), tokenizers["bpe"]
    if settled:
        monkeypatch.setattr("lmp.data.cache.SETTLING_NS", 0)
    before = path.stat()
    tokenize(corpus_of(path), tokenizer)
    while True:
        os.utime(write(path, "the new text"), ns=(before.st_atime_ns, before.st_mtime_ns))
        if not settled or path.stat().st_ctime_ns != before.st_ctime_ns:
            break
    assert tokenizer.decode(tokenize(corpus_of(path), tokenizer).ids) == "the new text"


def test_another_tokenizer_or_way_of_reading_gets_its_own_ids(tmp_path, tokenizers):
    path = write(tmp_path / "a.txt", prose(100))
    streams = [tokenize(corpus_of(path), tokenizer) for tokenizer in tokenizers.values()]
    streams.append(tokenize(corpus_of(path, document="line"), tokenizers["bpe"]))
    assert len({stream.ids.tobytes() for stream in streams}) == len(streams)


def test_unchanged_text_is_not_read_again_even_when_moved(tmp_path, monkeypatch, tokenizers):
    path = write(tmp_path / "a.txt", prose(100))
    first = tokenize(corpus_of(path), tokenizers["bpe"])
    monkeypatch.delattr(passages, "cut")
    assert tokenize(corpus_of(path.rename(tmp_path / "b.txt")), tokenizers["bpe"]) == first


@pytest.mark.parametrize("name", ["all.bin", "entry.json"])
def test_a_cache_entry_cut_short_is_rebuilt(tmp_path, cache, tokenizers, name):
    corpus = corpus_of(write(tmp_path / "a.txt", prose(100)))
    stream = tokenize(corpus, tokenizers["bpe"])
    whole = stream.path.read_bytes()
    os.truncate(stream.path.with_name(name), 10)
    assert tokenize(corpus, tokenizers["bpe"]).ids.tobytes() == whole


@pytest.mark.parametrize("edited", ["some more text", "same size"])
def test_text_that_changes_while_it_is_prepared_is_not_cached(tmp_path, cache, tokenizers, edited):
    path = write(tmp_path / "a.txt", "some text")
    corpus = corpus_of(path)
    corpus.describe()
    write(path, edited)
    with pytest.raises(InputError, match="changed while"):
        tokenize(corpus, tokenizers["bpe"])
    assert not list(cache.glob("tokens/*/all.bin"))


def test_a_run_splits_the_ids_of_tokenize_as_it_would_have_made_them(
    tmp_path, monkeypatch, cache, tokenizers
):
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 30_000)
    path = write(tmp_path / "a.jsonl", json_lines(prose(1500, seed) for seed in range(40)))
    fresh = tokens.tokenize_holding_out(corpus_of(path), tokenizers["bpe"])
    monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / "other cache"))
    tokenize(corpus_of(path), tokenizers["bpe"])
    monkeypatch.delattr(passages, "cut")
    reused = tokens.tokenize_holding_out(corpus_of(path), tokenizers["bpe"])
    for one, other in zip(fresh, reused, strict=True):
        assert (one.ids.tolist(), one.bytes) == (other.ids.tolist(), other.bytes)


def test_tokenizing_leaves_no_spare_memory_with_arrow(tmp_path, tokenizers):
    text = " ".join(f"word{number % 5000}" for number in range(2_000_000))
    tokenize(corpus_of(write(tmp_path / "a.txt", text)), tokenizers["bpe"])
    process = psutil.Process()
    held = process.memory_info().rss
    pyarrow.default_memory_pool().release_unused()
    assert held - process.memory_info().rss < 5_000_000

"""Holding out and mixing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmp.data import passages
from lmp.errors import InputError
from tests.data.support import json_lines, prose, quick, text_dataset, write

LINES = [prose(10, seed).replace("\n", " ") for seed in range(300)]
CHAPTERS = [prose(800, seed) for seed in range(12)]
BOOK = prose(10_000)


def dataset_of(folder, train, valid=None):
    paths = {
        part: [str(write(folder / f"{part}.jsonl", json_lines(texts)))]
        for part, texts in {"train": train, "valid": valid}.items()
        if texts
    }
    return text_dataset(**paths)


@quick
@given(st.lists(st.integers(1, 30) | st.integers(1, 30_000), min_size=2, max_size=30))
def test_holding_out_gives_each_character_to_one_side(lengths):
    texts = [(BOOK * 2)[:length] for length in lengths]
    stream = passages.cut((text, True) for text in texts)
    marked = list(passages.hold_out(stream, sum(lengths)))
    assert "".join(text for _, (text, _) in marked) == "".join(texts)
    assert sum(ends for _, (_, ends) in marked) == len(texts)
    held = sum(len(text) for is_held, (text, _) in marked if is_held)
    assert 0 < held < sum(lengths)
    if sum(lengths) > 2000:
        assert 0.04 < held / sum(lengths) < 0.08


@pytest.mark.parametrize("per_document", [1, 50, 60_000])
def test_held_out_text_is_disjoint_complete_and_spread(tmp_path, tokenizers, per_document):
    words = [f"{number:05}" for number in range(60_000)]
    starts = range(0, len(words), per_document)
    dataset = dataset_of(tmp_path, [" ".join(words[i : i + per_document]) + " " for i in starts])
    sides = set()
    for tokenizer in (tokenizers["char"], tokenizers["bpe"]):
        streams = dataset.tokenize(tokenizer)
        parts = streams.train[0], streams.valid["train"]
        sides.add(tuple(tokenizer.decode(part.ids.tolist()) for part in parts))
    [(train, valid)] = sides
    assert sorted(train.split() + valid.split()) == words
    assert valid.split()[0] < "15000" < "45000" < valid.split()[-1]


def test_too_little_to_hold_out_is_refused(tmp_path, tokenizers):
    with pytest.raises(InputError, match=r"too little text.*--valid"):
        dataset_of(tmp_path, ["word"]).tokenize(tokenizers["bpe"])


def test_weights_keep_sources_apart_and_each_is_validated(tmp_path, tokenizers):
    specs = [str(write(tmp_path / f"{n}/my text.txt", CHAPTERS[n])) for n in range(2)]
    mixed = text_dataset(train=specs, weights=[3.0, 1.0]).tokenize(tokenizers["bpe"])
    assert (len(mixed.train), list(mixed.valid)) == (2, ["my_text", "my_text.2"])
    joined = text_dataset(train=specs).tokenize(tokenizers["bpe"])
    assert (len(joined.train), len(joined.valid)) == (1, 1)


def test_caps_spare_the_validation_text(tmp_path):
    spec = str(write(tmp_path / "a.jsonl", json_lines(LINES)))
    other = str(write(tmp_path / "b.jsonl", json_lines(LINES)))
    dataset = text_dataset(train=[spec], valid=[other], max_documents=3)
    assert (dataset.train[0].stats.documents, dataset.valid[0].stats.documents) == (3, 300)

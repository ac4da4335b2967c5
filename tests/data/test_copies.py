"""Copies of validation text leave the training stream, and nothing else does."""

import random
import textwrap

import numpy as np
import pytest

from lmp.data import copies
from lmp.data.tokens import TokenStream
from lmp.data.trimmed import TrimmedStream, merged, within_documents
from lmp.errors import InputError
from tests.data.support import json_lines, prose, text_dataset, write

LINES = [prose(10, seed).replace("\n", " ") for seed in range(300)]
CHAPTERS = [prose(800, seed) for seed in range(1000, 1012)]
BOOK = prose(10_000, seed=-1)
LICENCE = prose(200, seed=-100)
MODULES = [LICENCE + line for line in LINES[:40]]

# Each case has the training and the validation documents, and those that are left to train on.
CASES = {
    "some documents": (CHAPTERS[:8], CHAPTERS[6:10], CHAPTERS[:6]),
    "the first document": (CHAPTERS[:3], CHAPTERS[:1], CHAPTERS[1:3]),
    "shuffled lines": (
        LINES,
        random.Random(0).sample(LINES[100:140], 40),
        LINES[:100] + LINES[140:],
    ),
    "other line ends": ([BOOK, CHAPTERS[0].replace("\n", "\r\n")], CHAPTERS[:1], [BOOK]),
    "wrapped anew": ([BOOK, textwrap.fill(CHAPTERS[0], 50)], CHAPTERS[:1], [BOOK]),
    "a line by chance": (
        [f"{BOOK}\nThe end.\n"],
        [f"{LICENCE}\nThe end.\n"],
        [f"{BOOK}\nThe end.\n"],
    ),
    "a document many times": (LINES + MODULES[:1] * 30, MODULES[:1], LINES),
    "a module among others": (MODULES[:30], MODULES[29:], MODULES[:29]),
    "a name": (["anna", "annabel", "joanna"], ["anna", "bella"], ["annabel", "joanna"]),
    "other documents": (CHAPTERS[:8], CHAPTERS[8:], CHAPTERS[:8]),
    "the rest of a book": ([BOOK[:-5000]], [BOOK[-5000:]], [BOOK[:-5000]]),
    "a licence header": (MODULES[:30], MODULES[30:], MODULES[:30]),
    "a common line": (["Yes."] * 20 + LINES[:9], ["Yes.", LINES[9]], ["Yes."] * 20 + LINES[:9]),
}


def prepared(folder, tokenizer, train, valid=None, **data):
    parts = {"train": train, "valid": valid}
    paths = {
        part: [str(write(folder / f"{part}.jsonl", json_lines(texts)))]
        for part, texts in parts.items()
        if texts
    }
    return text_dataset(**paths, **data).tokenize(tokenizer)


def documents(stream, tokenizer):
    ids = np.asarray(stream.ids)
    return [tokenizer.decode(ids[begin:end].tolist()) for begin, end in stream.documents]


@pytest.mark.parametrize("kind", ["bpe", "char"])
@pytest.mark.parametrize("case", CASES)
def test_copies_are_left_out_and_boilerplate_stays(tmp_path, tokenizers, case, kind):
    train, valid, left = CASES[case]
    streams = prepared(tmp_path, tokenizers[kind], train, valid)
    assert documents(streams.train[0], tokenizers[kind]) == left
    assert documents(streams.valid["valid"], tokenizers[kind]) == valid
    assert len(streams.remarks) == (left != train)


@pytest.mark.parametrize("windows", [2**22, 1000])
@pytest.mark.parametrize("begin", range(700, 9000, 1300))
def test_a_passage_leaves_its_book(tmp_path, tokenizers, monkeypatch, begin, windows):
    """Chunks are small here, so that passages cross them, and only some windows may be hashed."""
    monkeypatch.setattr(copies, "_CHUNK_TOKENS", 3000)
    monkeypatch.setattr(copies, "_MOST_WINDOWS", windows)
    end = begin + (250 if windows > 1000 else 2500)
    streams = prepared(tmp_path, tokenizers["char"], [BOOK], [BOOK[begin:end], LICENCE])
    [left] = documents(streams.train[0], tokenizers["char"])
    assert "".join(left.split()) == "".join((BOOK[:begin] + BOOK[end:]).split())


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_repeated_lines_of_a_list_are_copies(tmp_path, tokenizers, kind):
    shuffled = random.Random(0).sample(LINES * 3, 3 * len(LINES))
    train, valid = ("".join(f"{line}\n" for line in own) for own in (shuffled, LINES[:40]))
    [left] = documents(
        prepared(tmp_path, tokenizers[kind], [train], [valid]).train[0], tokenizers[kind]
    )
    assert not [line for line in LINES[:40] if line in left]
    assert sum(left.count(line) for line in LINES[40:]) > 0.95 * 3 * len(LINES[40:])


def test_the_same_text_is_held_out_with_and_without_the_rule(tmp_path, tokenizers):
    new, old = (
        prepared(tmp_path, tokenizers["bpe"], CHAPTERS * 2, keep_apart=keep_apart)
        for keep_apart in (True, False)
    )
    assert new.valid == old.valid
    assert new.train_tokens == pytest.approx(old.train_tokens - old.valid_tokens, rel=0.002)


@pytest.mark.parametrize(
    ("train", "valid"),
    [(CHAPTERS, CHAPTERS), (["a few words"], ["a few words"]), ([LINES[0] * 500], None)],
)
def test_text_that_is_all_copies_is_refused(tmp_path, tokenizers, train, valid):
    with pytest.raises(InputError, match="Nothing is left to train on"):
        prepared(tmp_path, tokenizers["bpe"], train, valid)


@pytest.mark.parametrize("end_id", [0, 1])
@pytest.mark.parametrize("seed", range(20))
def test_a_trimmed_stream_is_that_of_the_text_that_is_left(tmp_path, seed, end_id):
    def ids_of(texts):
        if end_id:
            return [token for text in texts for token in (0, *text, end_id)]
        return [0, *(token for text in texts for token in (*text, 0))]

    draw, tokens = random.Random(seed), iter(range(2, 1000))
    texts = [[next(tokens) for _ in range(draw.randint(1, 6))] for _ in range(20)]
    ids = np.array(ids_of(texts), "<u2")
    ids.tofile(path := tmp_path / "ids.bin")
    begins = np.array(draw.sample(range(len(ids)), 5))
    spans = merged(np.stack((begins, begins + draw.randint(1, 12)), 1))
    removed = {token for begin, end in spans for token in ids[begin:end].tolist()}
    left = [kept for text in texts if (kept := [token for token in text if token not in removed])]

    whole = TokenStream(path, "<u2", len(ids), end_id)
    trimmed = TrimmedStream.of(whole, within_documents(spans, whole), tmp_path)
    assert np.asarray(trimmed.ids).tolist() == ids_of(left)
    assert [np.asarray(trimmed.ids[a:b]).tolist() for a, b in trimmed.documents.tolist()] == left

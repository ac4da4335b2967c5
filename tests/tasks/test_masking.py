"""Which tokens are hidden, and how documents become pairs of segments."""

import numpy as np
import pytest

from lmp.data import tokens
from lmp.data.corpus import Corpus
from lmp.data.encoder_inputs import frame
from lmp.data.tokenizers import train_tokenizer
from lmp.data.words import Words
from lmp.settings import DataSettings, TokenizerSettings
from lmp.tasks.masked.data import Masking, Segments
from tests.support import prose

MASK = 4


@pytest.fixture(scope="module")
def tokenizer(text):
    return train_tokenizer([Corpus([str(text)], DataSettings())], TokenizerSettings(vocab_size=300))


def masked(tokenizer, ids, whole_words, count=1000, most=99, shares=(0.8, 0.1)):
    masking = Masking(Words(tokenizer), MASK, 0.15, most, whole_words, *shares)
    for seed in range(count):
        row = frame(tokenizer, ids[:40], ids[40:])
        masking.apply(row, np.random.default_rng(seed))
        yield row


@pytest.mark.parametrize("whole_words", [False, True])
@pytest.mark.parametrize("shares", [(0.8, 0.1), (0.85, 0.0)])
def test_the_shares(tokenizer, whole_words, shares):
    ids = tokenizer.encode(prose(20))[:97]
    rows, original = (
        list(masked(tokenizer, ids, whole_words, shares=shares)),
        frame(tokenizer, ids[:40], ids[40:]).ids,
    )
    positions = np.concatenate([row.positions for row in rows])
    shown = np.concatenate([row.ids[row.positions] for row in rows])
    assert (np.concatenate([row.targets for row in rows]) == original[positions]).all()
    assert all((np.delete(row.ids == original, row.positions)).all() for row in rows)
    assert max(len(row.positions) for row in rows) == 15
    assert len(positions) / len(rows) > 14.8
    # Each within four standard deviations.
    assert (shown == MASK).mean() == pytest.approx(shares[0], abs=0.013)
    assert (shown == original[positions]).mean() == pytest.approx(1 - sum(shares), abs=0.012)
    assert shown.min() == MASK
    rates = np.bincount(positions, minlength=100) / len(rows)
    assert not rates[[0, 41, 99]].any()
    assert np.delete(rates, [0, 41, 99]) == pytest.approx(
        15 / 97, abs=0.1 if whole_words else 0.046
    )


def test_the_cap(tokenizer):
    assert {len(row.positions) for row in masked(tokenizer, [200] * 97, False, 20, most=4)} == {4}


def words_of(tokenizer, text):
    ids = np.array(tokenizer.encode(text))
    starts = np.flatnonzero(Words(tokenizer).word_starts(ids))
    return [tokenizer.decode(word) for word in np.split(ids, starts[1:])]


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ('"Zürich,sailors!', ['"', "Zürich", ",", "sailors", "!"]),
        ("Привет\nмир", ["Привет", "\n", "мир"]),
        ("中文，文本", list("中文，文本")),
    ],
)
def test_words_with_and_without_spaces(tokenizer, line, wanted):
    assert words_of(tokenizer, line) == wanted


def test_a_word_is_chosen_whole_or_not_at_all(tokenizer):
    ids = tokenizer.encode(prose(20))[:97]
    starts = Words(tokenizer).word_starts(frame(tokenizer, ids[:40], ids[40:]).ids)
    assert starts.mean() < 0.7
    for row in masked(tokenizer, ids, True, 100):
        chosen = np.isin(np.arange(100), row.positions)
        assert starts[1:][chosen[1:] != chosen[:-1]].all()


def cut_pairs(tokenizer, folder, texts, pairs):
    (folder / "lines.txt").write_text("\n".join(texts))
    corpus = Corpus([str(folder / "lines.txt")], DataSettings(document="line"))
    segments = Segments(tokens.tokenize(corpus, tokenizer), Words(tokenizer), 128, pairs)
    for seed in range(800):
        cut = segments.cut(seed % len(segments), np.random.default_rng(seed), 0.0, shift=True)
        if cut.second is not None:
            assert len(cut.first) + len(cut.second) <= 125
            yield tokenizer.decode(cut.first), tokenizer.decode(cut.second), cut.label


@pytest.mark.parametrize(("pairs", "documents"), [("next", 3), ("next", 1), ("order", 3)])
def test_half_of_the_pairs_follow_each_other(tokenizer, tmp_path, pairs, documents):
    texts = [" ".join(f"Cat {d}{n:03}." for n in range(150)) for d in range(documents)]
    found = cut_pairs(tokenizer, tmp_path, texts, pairs)
    found = [pair for pair in found if pair[0].startswith("Cat") and len(pair[1]) > 8]
    for first, second, label in found:
        assert any(first in text for text in texts)
        assert any(f"{first} {second}" in text for text in texts) == (label == 0)
        if label and documents > 1 and second.startswith("Cat"):
            assert (first[4] == second[4]) == (pairs == "order")
    assert np.mean([label for _, _, label in found]) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("pairs", ["next", "order"])
@pytest.mark.parametrize(("documents", "sentences"), [(1, 500), (100, 5)])
def test_no_edge_of_a_segment_gives_the_label_away(
    tokenizer, tmp_path, pairs, documents, sentences
):
    texts = [" ".join(prose(sentences, seed).split()) for seed in range(documents)]
    *sides, labels = zip(*cut_pairs(tokenizer, tmp_path, texts, pairs), strict=True)
    for side in sides:
        for rule in (lambda x: x[0] == " ", lambda x: x[0].isupper(), lambda x: x[-1] in ".!"):
            assert np.equal([*map(rule, side)], labels).mean() == pytest.approx(0.5, abs=0.1)


def test_some_rows_are_short(tokenizer, text):
    stream = tokens.tokenize(Corpus([str(text)], DataSettings()), tokenizer)
    segments = Segments(stream, Words(tokenizer), 64, "none")
    rows = [segments.cut(5, np.random.default_rng(n), 0.1, shift=True).first for n in range(2000)]
    assert np.mean([len(row) < 62 for row in rows]) == pytest.approx(0.1, abs=0.025)

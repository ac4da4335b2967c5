"""Which tokens are hidden, and how documents become pairs of segments."""

import numpy as np
import pytest

from lmp.config.schema import DataSettings, TokenizerSettings
from lmp.data import tokens
from lmp.data.corpus import Corpus
from lmp.data.masking import Masking
from lmp.data.rows import frame
from lmp.data.segments import Segments
from lmp.data.tokenizers import train_tokenizer
from lmp.data.words import Words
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


@pytest.mark.parametrize(("pairs", "documents"), [("next", 3), ("next", 1), ("order", 3)])
def test_half_of_the_pairs_follow_each_other(tokenizer, tmp_path, pairs, documents):
    texts = [" ".join(f"Cat {d}{n:03}." for n in range(150)) for d in range(documents)]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    stream = tokens.tokenize(
        Corpus([str(tmp_path / "lines.txt")], DataSettings(document="line")), tokenizer
    )
    segments, labels, lengths = Segments(stream, Words(tokenizer), 64, pairs), [], []
    for seed in range(1500):
        draw = np.random.default_rng(seed)
        *parts, label = segments.cut(seed % len(segments), draw, short_ratio=0.1, shift=True)
        lengths.append(sum(len(part) for part in parts if part is not None))
        if lengths[-1] == 61 and len(parts[1]) > 8 < len(parts[0]):
            first, second = map(tokenizer.decode, parts)
            assert any(first in text for text in texts)
            assert any(first + second in text for text in texts) == (label == 0)
            assert second.lstrip().startswith("Cat")
            if label and documents > 1:
                assert (first.lstrip()[4] == second.lstrip()[4]) == (pairs == "order")
            labels.append(label)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.07)
    assert max(lengths) == 61
    assert 0.08 < np.mean(np.array(lengths) < 61) < 0.2

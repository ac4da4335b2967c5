import logging
import random

import numpy as np
import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

from lmp.data.tokenizers import load_tokenizer, save_tokenizer, subword
from lmp.data.tokenizers.base import RESERVED, UNKNOWN_ID
from lmp.data.tokens import tokenize
from lmp.errors import InputError
from tests.data.support import KINDS, LOSSLESS, corpus_of, learn, prose, quick, write

AWKWARD = [
    *("\t", "\n\n", "\r\n", " ", "     ", "\0", "\xa0", "\ufeff", "\ufffd", "\U0010ffff"),
    *("ﬁ", "Ａｂ", "e\u0301", "👩\u200d🔧", "ᚠᚢ", "月", "▁", " ▁ ", "▅", "⁇", "ba", "kilo"),
    *("<unk>", "<s>", "</s>", "<pad>", "[MASK]", "<0x41>"),
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5)).map("".join)


@pytest.fixture
def trained(tmp_path):
    return lambda text, kind, **options: learn(
        corpus_of(write(tmp_path / "a.txt", text)), kind, **options
    )


@pytest.mark.parametrize("kind", LOSSLESS)
@quick
@given(texts)
@example("".join(AWKWARD))
@example(" ".join(AWKWARD))
def test_any_text_comes_back_exactly_and_is_never_a_control_token(tokenizers, kind, text):
    tokenizer = tokenizers[kind]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not set(ids) & set(tokenizer.control_ids)


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(st.lists(texts, min_size=1, max_size=4))
def test_a_batch_has_the_ids_of_its_texts(tokenizers, kind, batch):
    ids, ends = tokenizers[kind].batch_encoder()(batch)
    assert [part.tolist() for part in np.split(ids, ends)] == [
        *map(tokenizers[kind].encode, batch),
        [],
    ]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_word_by_word_is_what_sentencepiece_gives_for_the_whole(tokenizers, kind):
    text = prose(2000, seed=1) + "  two   three\n\n    four\t <s> 月  "
    whole = sentencepiece.SentencePieceProcessor(model_proto=tokenizers[kind].model)
    assert tokenizers[kind].encode(text) == whole.encode(text)


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_repeatable(trained, tmp_path, monkeypatch, kind):
    models = set()
    for cache in ("one", "two"):
        monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / cache))
        models.add(trained(prose(2000), kind, vocab_size=400).model)
    assert len(models) == 1


@pytest.mark.parametrize("kind", LOSSLESS)
@pytest.mark.parametrize("text", ["a", "▁", "\0a\t", "<s>", "7 7", "".join(AWKWARD)])
def test_any_text_can_be_learned_from(trained, kind, text):
    tokenizer = trained(text, kind)
    assert tokenizer.decode(tokenizer.encode(f"{text} and more")) == f"{text} and more"


@pytest.mark.parametrize("kind", LOSSLESS)
@pytest.mark.parametrize("space", [" ", ""])
def test_all_of_a_long_line_is_learned_from(trained, kind, space):
    line = space.join(prose(40_000).split())[:200_000] + f"{space}жук" * 1000
    tokenizer = trained(line, kind, vocab_size=400)
    assert min(tokenizer.encode("жук")) >= RESERVED


def test_of_too_many_distinct_words_a_spread_is_learned_from(trained, monkeypatch):
    monkeypatch.setattr(subword, "_DISTINCT_CHARACTERS", 1000)
    letters = [chr(0x4E00 + number) for number in range(1000)]
    pieces = trained(" ".join(letter * 9 for letter in letters), "bpe", vocab_size=4000).token_bytes
    learned = [number for number, letter in enumerate(letters) if letter.encode() in pieces]
    assert len(learned) == 100
    assert learned[0] < 100 < 900 < learned[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_vocabulary_too_large_for_the_text_shrinks_with_a_notice(trained, caplog, kind):
    with caplog.at_level(logging.INFO, "lmp"):
        tokenizer = trained(prose(400)[:2000], kind, vocab_size=32_000)
    assert f"{tokenizer.vocab_size:,} tokens, fewer than 32,000" in caplog.text


@pytest.mark.parametrize("kind", LOSSLESS)
def test_more_characters_than_pieces(trained, kind):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    tokenizer = trained(text, kind, vocab_size=300)
    assert tokenizer.vocab_size <= 300
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("kind", "minimum"), [("bpe", 265), ("unigram", 265), ("char", 261), ("whitespace", 6)]
)
def test_the_minimum_vocabulary_is_named_and_works(trained, kind, minimum):
    with pytest.raises(InputError, match=f"minimum is {minimum}"):
        trained(prose(300), kind, vocab_size=minimum - 1)
    assert trained(prose(300), kind, vocab_size=minimum).vocab_size <= minimum


@pytest.mark.parametrize("kind", ["bpe", "char", "whitespace"])
def test_ids_beyond_16_bits_are_stored_whole(tmp_path, kind):
    text = " ".join(map(chr, range(0x20000, 0x20000 + 66_000)))
    corpus = corpus_of(write(tmp_path / "a.txt", text))
    tokenizer = learn(corpus, kind, vocab_size=90_000)
    ids = tokenize(corpus, tokenizer).ids
    assert ids.max() > 65_535
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_rarer_than_the_minimum_count_gets_no_piece(trained, kind):
    tokenizer = trained("é é é ж ж", kind, min_count=3)
    learned = b"".join(tokenizer.token_bytes).decode(errors="ignore")
    assert "é" in learned
    assert "ж" not in learned


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "The ﬁne Ｃafe\u0301"),
        ({"lowercase": True}, "the ﬁne ｃafe\u0301"),
        ({"nfkc": True}, "The fine Caf\xe9"),
        ({"lowercase": True, "nfkc": True}, "the fine caf\xe9"),
    ],
)
def test_normalisation_is_opt_in(tmp_path, kind, options, expected):
    corpus = corpus_of(write(tmp_path / "a.txt", "The ﬁne Ｃafe\u0301"))
    tokenizer = learn(corpus, kind, **options)
    assert tokenizer.decode(tokenizer.encode("The ﬁne Ｃafe\u0301")) == expected
    assert tokenizer.decode(tokenize(corpus, tokenizer).ids) == expected


def test_whitespace_keeps_the_most_frequent_words(trained):
    tokenizer = trained("</s> </s> </s> b b a a c", "whitespace", vocab_size=8)
    ids = tokenizer.encode(" a\tb\n\n</s> c")
    assert ids == [6, 7, 5, UNKNOWN_ID]
    assert tokenizer.decode(ids) == "a b </s> <unk>"


def test_half_a_character_is_refused_going_in_and_replaced_coming_out(tokenizers):
    tokenizer = tokenizers["bpe"]
    with pytest.raises(InputError, match="character 1"):
        tokenizer.encode("a\udcff")
    assert tokenizer.decode(tokenizer.encode("a😀")[:-1]) == "a\ufffd"


@pytest.mark.parametrize("kind", KINDS)
def test_saving_and_loading(tokenizers, tmp_path, kind):
    tokenizer, folder = tokenizers[kind], tmp_path / "tokenizer"
    save_tokenizer(tokenizer, folder)
    loaded = load_tokenizer(folder)
    assert (loaded.fingerprint, loaded.token_bytes) == (
        tokenizer.fingerprint,
        tokenizer.token_bytes,
    )
    write(folder / tokenizer.filename, random.Random(0).randbytes(100))
    with pytest.raises(InputError, match="damaged"):
        load_tokenizer(folder)


@pytest.mark.parametrize("kind", ["bpe", "char"])
@pytest.mark.parametrize("name", ["multilingual/zh", "multilingual/ru", "emoji/emoji-test"])
def test_other_scripts_come_back_exactly(corpora, name, kind):
    path = corpora / f"{name}.txt"
    corpus = corpus_of(path)
    tokenizer = learn(corpus, kind)
    ids = tokenize(corpus, tokenizer).ids.tolist()
    assert tokenizer.decode(ids).encode() == path.read_bytes()
    assert len(ids) < 1.02 * corpus.stats.characters

"""Train and run BPE and unigram tokenizers with sentencepiece, with its lossy options off."""

import io
import os
import random
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import sentencepiece

from lmp.data.tokenizers.base import (
    CONTROL,
    RESERVED,
    BatchEncoder,
    Trainable,
    most_frequent,
    room,
    words,
)
from lmp.data.tokenizers.distinct_words import WordMemo, count_words
from lmp.errors import InputError
from lmp.hardware.host import cores
from lmp.settings import TokenizerSettings

# sentencepiece writes a space as this character, so a literal one has to be spelled in bytes.
_SPACE = "\u2581"
_SPELLED_SPACE = [len(CONTROL) + byte for byte in _SPACE.encode()]
# The trainer gives these a meaning of its own, or drops the lines that hold them.
_UNLEARNABLE = {"\0", "\t", "\r", _SPACE, "\u2585"}
_WORD_CHARACTERS = 500
_WORDS_WORTH_THREADS = 64
# The trainer needs about 80 bytes for each character of the distinct words.
_DISTINCT_CHARACTERS = 5_000_000


class SubwordTokenizer(Trainable):
    filename = "sentencepiece.model"

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        names = self._processor.id_to_piece(list(range(len(self._processor))))
        self.token_bytes = [
            *[b""] * len(CONTROL),
            *(bytes.fromhex(name[3:5]) for name in names[len(CONTROL) : RESERVED]),
            *(name.replace(_SPACE, " ").encode() for name in names[RESERVED:]),
        ]

    @classmethod
    def sample_size(cls, vocab_size: int) -> int:
        return min(max(2_000_000, 600 * vocab_size), 50_000_000)

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        most = room(vocab_size, RESERVED, minimum=RESERVED + 4)
        counts = count_words(texts, cut_at_marks=settings.kind == "bpe")
        counts = _learnable(_affordable(counts), most * 3 // 4, settings.min_count)
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(f"{word}\t{counts[word]}" for word in sorted(counts)),
                input_format="tsv",
                model_writer=model,
                model_type=settings.kind,
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                byte_fallback=True,
                normalization_rule_name="identity",
                add_dummy_prefix=False,
                remove_extra_whitespaces=False,
                allow_whitespace_only_pieces=True,
                split_digits=True,
                pad_id=CONTROL.index("<pad>"),
                control_symbols=["[MASK]"],
                # The result depends on this number, so it must not follow the machine.
                num_threads=4,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"sentencepiece could not learn from this text ({error}). "
                "Give more text, or use the char tokenizer."
            ) from error
        return model.getvalue()

    def _encode(self, text: str) -> list[int]:
        return [token for ids in self._encode_words(words(text)) for token in ids]

    def _batch_encoder(self) -> BatchEncoder:
        # No token crosses the end of a word, so a word has the same ids wherever it occurs.
        return WordMemo(
            self._encode_words, self.token_bytes if self.settings.kind == "bpe" else None
        )

    def _encode_words(self, batch: list[str]) -> list[list[int]]:
        # The `tokenizers` library heeds this variable too. The workers of `lmp prepare` set it.
        if len(batch) < _WORDS_WORTH_THREADS or os.environ.get("TOKENIZERS_PARALLELISM") == "false":
            encoded = [*map(self._processor.encode, batch)]
        else:
            encoded = self._processor.encode(batch, num_threads=cores())
        for index, word in enumerate(batch):
            if _SPACE in word:
                first, *rest = self._processor.encode(word.split(_SPACE), num_threads=1)
                encoded[index] = first + [i for part in rest for i in _SPELLED_SPACE + part]
        return encoded


def _affordable(counts: Counter[str]) -> Counter[str]:
    """Keep the most frequent words that fit in memory. Without spaces, nearly all are distinct."""
    if sum(map(len, counts)) <= _DISTINCT_CHARACTERS:
        return counts
    draw = random.Random(0).random
    ranked = sorted(counts, key=lambda word: (-counts[word], draw()))
    fitting = bisect([*accumulate(map(len, ranked))], _DISTINCT_CHARACTERS)
    return Counter({word: counts[word] for word in ranked[:fitting]})


def _learnable(counts: Counter[str], alphabet_size: int, min_count: int) -> Counter[str]:
    """Split the words at characters left to byte fallback, and at the trainer's length limit."""
    points = np.frombuffer("".join(counts).encode("utf-32-le"), "<u4")
    totals = np.bincount(points, np.repeat([*counts.values()], [*map(len, counts)]))
    characters = Counter({chr(point): int(totals[point]) for point in totals.nonzero()[0]})
    kept = set(most_frequent(characters, alphabet_size, min_count)) - _UNLEARNABLE | {" "}
    breaks = dict.fromkeys(map(ord, characters.keys() - kept), "\t")
    # A space must have a token: sentencepiece would spell it with the bytes of U+2581.
    learnable = Counter({" ": 1 + characters.total() // 1000})
    for word, count in counts.items():
        if len(word) <= _WORD_CHARACTERS and kept.issuperset(word):
            learnable[word] = learnable.get(word, 0) + count
            continue
        for part in word.translate(breaks).split("\t"):
            for start in range(0, len(part), _WORD_CHARACTERS):
                learnable[part[start : start + _WORD_CHARACTERS]] += count
    return learnable

"""Define the tokenizers whose vocabulary is simply the most frequent characters or words."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable

import numpy as np

from lmp.data.tokenizers.base import (
    BYTE_TOKENS,
    CONTROL,
    RESERVED,
    UNKNOWN_ID,
    BatchEncoder,
    Encoded,
    Trainable,
    most_frequent,
    room,
)
from lmp.settings import TokenizerSettings

_ASCII = bytes(range(128))
_words_and_line_ends = re.compile(r"\S+|\n").findall


class _Counted(Trainable):
    filename = "vocabulary.json"

    @classmethod
    def sample_size(cls, vocab_size: int) -> int:
        return 50_000_000


class CharTokenizer(_Counted):
    """Each character is one token. ASCII characters use the byte tokens."""

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        characters: list[str] = json.loads(model)
        self.token_bytes = [b""] * len(CONTROL) + BYTE_TOKENS + [c.encode() for c in characters]
        self._ids = {character: RESERVED + i for i, character in enumerate(characters)}

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        most = room(vocab_size, RESERVED, minimum=RESERVED)
        counts = Counter(
            c for text in texts for c in text.encode().translate(None, _ASCII).decode()
        )
        return json.dumps(most_frequent(counts, most, settings.min_count)).encode()

    def _encode(self, text: str) -> list[int]:
        known = self._ids
        return [token for c in text for token in ([known[c]] if c in known else _spell(c))]

    def _batch_encoder(self) -> BatchEncoder:
        id_of_character = np.zeros(sys.maxunicode + 1, np.uint32)
        id_of_character[[*map(ord, self._ids)]] = [*self._ids.values()]

        def encode(texts: list[str]) -> Encoded:
            """Encode everything as bytes, then substitute the characters that have a token."""
            text = "".join(texts)
            utf8 = np.frombuffer(text.encode(), np.uint8)
            ids, ends = utf8 + np.uint32(len(CONTROL)), np.cumsum([len(one) for one in texts])
            if text.isascii():
                return Encoded(ids, ends)
            own = id_of_character[np.frombuffer(text.encode("utf-32-le"), "<u4")]
            is_first = utf8 & 0xC0 != 0x80
            own = own[is_first.cumsum() - 1]
            kept = is_first | (own == 0)
            edges = np.flatnonzero(np.append(is_first[kept], True))
            return Encoded(np.where(own, own, ids)[kept], edges[ends])

        return encode


class WhitespaceTokenizer(_Counted):
    """Each word is one token. The spacing, and words outside the vocabulary, are lost.

    With `line_ends`, each line end is a word too.
    """

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        vocabulary: list[str] = json.loads(model)
        self.token_bytes = [b""] * len(CONTROL) + [f" {word}".encode() for word in vocabulary]
        self.token_bytes[UNKNOWN_ID] = f" {CONTROL[UNKNOWN_ID]}".encode()
        self._ids = {word: len(CONTROL) + i for i, word in enumerate(vocabulary)}

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        most = room(vocab_size, len(CONTROL), minimum=len(CONTROL) + 1)
        counts = Counter(word for text in texts for word in _split(text, settings))
        return json.dumps(most_frequent(counts, most, settings.min_count)).encode()

    def _encode(self, text: str) -> list[int]:
        return [self._ids.get(word, UNKNOWN_ID) for word in _split(text, self.settings)]

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(ids).removeprefix(" ")


def _split(text: str, settings: TokenizerSettings) -> list[str]:
    return _words_and_line_ends(text) if settings.line_ends else text.split()


def _spell(character: str) -> list[int]:
    return [len(CONTROL) + byte for byte in character.encode()]

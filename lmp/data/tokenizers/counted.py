"""Tokenizers whose pieces are simply the most frequent characters or words."""

import json
from collections import Counter
from collections.abc import Iterable

from lmp.config.schema import TokenizerSettings
from lmp.data.tokenizers.base import (
    BYTE_PIECES,
    CONTROL,
    RESERVED,
    UNKNOWN_ID,
    Tokenizer,
    most_frequent,
    normalise,
    room,
)


class _Counted(Tokenizer):
    filename = "vocabulary.json"

    @classmethod
    def sample_size(cls, vocab_size: int) -> int:
        return 50_000_000


class CharTokenizer(_Counted):
    """One token for each character. ASCII needs no pieces beyond the bytes."""

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        characters: list[str] = json.loads(model)
        self.pieces = [b""] * len(CONTROL) + BYTE_PIECES + [c.encode() for c in characters]
        self._ids = {character: (RESERVED + i,) for i, character in enumerate(characters)}
        self._ids |= {chr(byte): (len(CONTROL) + byte,) for byte in range(128)}

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        most = room(vocab_size, RESERVED, minimum=RESERVED)
        counts = Counter(c for text in texts if not text.isascii() for c in text if c > "\x7f")
        return json.dumps(most_frequent(counts, most, settings.min_count)).encode()

    def encode_units(self, units: list[str]) -> list[list[int]]:
        known = self._ids.get
        return [[token for c in unit for token in known(c) or _spell(c)] for unit in units]


class WhitespaceTokenizer(_Counted):
    """One token for each word. It loses the spacing, and words beyond the vocabulary."""

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        vocabulary: list[str] = json.loads(model)
        self.pieces = [b""] * len(CONTROL) + [f" {word}".encode() for word in vocabulary]
        self.pieces[UNKNOWN_ID] = f" {CONTROL[UNKNOWN_ID]}".encode()
        self._ids = {word: len(CONTROL) + i for i, word in enumerate(vocabulary)}

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        most = room(vocab_size, len(CONTROL), minimum=len(CONTROL) + 1)
        counts = Counter(word for text in texts for word in text.split())
        return json.dumps(most_frequent(counts, most, settings.min_count)).encode()

    def split(self, text: str) -> list[str]:
        return normalise(text, self.settings).split()

    def encode_units(self, units: list[str]) -> list[list[int]]:
        return [[self._ids.get(word, UNKNOWN_ID)] for word in units]

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(ids).removeprefix(" ")


def _spell(character: str) -> list[int]:
    return [len(CONTROL) + byte for byte in character.encode()]

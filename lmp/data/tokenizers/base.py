"""What every tokenizer offers."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

from lmp.config.schema import TokenizerSettings
from lmp.errors import InputError
from lmp.storage import digest

# The first ids of every trained tokenizer. No text encodes to one, even text that spells it.
CONTROL = ("<unk>", "<s>", "</s>", "<pad>", "[MASK]")
UNKNOWN_ID, END_ID = CONTROL.index("<unk>"), CONTROL.index("</s>")
# The lossless tokenizers follow them with one piece for each byte, to spell what has no piece.
BYTE_PIECES = [bytes([byte]) for byte in range(256)]
RESERVED = len(CONTROL) + len(BYTE_PIECES)

words = re.compile(r" *[^ ]+| +").findall


class Tokenizer(ABC):
    filename: ClassVar[str]
    # One token both ends a document and starts the next.
    start_id = end_id = END_ID
    control_ids: Sequence[int] = range(len(CONTROL))
    # The UTF-8 that each id stands for; empty for control tokens.
    pieces: list[bytes]

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        self.settings = settings
        self.model = model

    @classmethod
    @abstractmethod
    def sample_size(cls, vocab_size: int) -> int:
        """How many characters of a corpus are worth learning from."""

    @classmethod
    @abstractmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        """A model of at most `vocab_size` pieces, as it is stored."""

    @abstractmethod
    def encode_units(self, units: list[str]) -> list[list[int]]:
        """The ids of each of these results of `split`."""

    def split(self, text: str) -> list[str]:
        """Normalise `text` and cut it into units that are encoded each on its own."""
        return words(normalise(text, self.settings))

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid UTF-8 at character {error.start}.") from None
        return [token for unit in self.encode_units(self.split(text)) for token in unit]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def fingerprint(self) -> str:
        settings = self.settings
        return digest(settings.kind, settings.lowercase, settings.nfkc, self.model.hex())


def normalise(text: str, settings: TokenizerSettings) -> str:
    if settings.nfkc:
        text = unicodedata.normalize("NFKC", text)
    return text.lower() if settings.lowercase else text


def most_frequent(counts: Counter[str], most: int, min_count: int) -> list[str]:
    """By falling count, with ties in alphabetical order so that the result is repeatable."""
    ranked = sorted(counts, key=lambda item: (-counts[item], item))
    return [item for item in ranked[:most] if counts[item] >= min_count]


def room(vocab_size: int, reserved: int, minimum: int) -> int:
    """How many pieces are left to learn."""
    if vocab_size < minimum:
        raise InputError(
            f"A vocabulary of {vocab_size} is too small: {reserved} pieces are reserved, "
            f"so the minimum is {minimum}."
        )
    return vocab_size - reserved

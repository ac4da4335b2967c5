"""Define the interface of a tokenizer."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lmp.errors import InputError
from lmp.settings import TokenizerSettings
from lmp.storage import digest

# These are the first ids of every trained tokenizer. No text encodes to one, even its own name.
CONTROL = ("<unk>", "<s>", "</s>", "<pad>", "[MASK]")
UNKNOWN_ID, END_ID = CONTROL.index("<unk>"), CONTROL.index("</s>")
# In a lossless tokenizer, one token per byte comes next, as a fallback for unknown characters.
BYTE_TOKENS = [bytes([byte]) for byte in range(256)]
RESERVED = len(CONTROL) + len(BYTE_TOKENS)

WORD = r" *[^ ]+| +"
words = re.compile(WORD).findall


class Encoded(NamedTuple):
    """This holds the concatenated ids of several texts, and the offset at which each text ends."""

    ids: np.ndarray
    ends: np.ndarray


class SpecialTokens(NamedTuple):
    """These are the ids that BERT calls [CLS], [SEP], [PAD] and [MASK]."""

    cls: int
    sep: int
    pad: int
    mask: int


BatchEncoder = Callable[[list[str]], Encoded]


class Tokenizer(ABC):
    filename: ClassVar[str]
    # One token both ends a document and starts the next.
    start_id = end_id = END_ID
    # A published model may end a text with any of these too.
    other_end_ids: Sequence[int] = ()
    # An encoder's input opens with one token, and another closes each of its segments.
    special_tokens: SpecialTokens | None = SpecialTokens(
        CONTROL.index("<s>"), END_ID, *map(CONTROL.index, CONTROL[3:])
    )
    # So many of the closing tokens stand between two segments.
    separators = 1
    control_ids: Sequence[int] = range(len(CONTROL))
    # This holds the UTF-8 bytes of each id, which are empty for control tokens.
    token_bytes: list[bytes]
    # Some published models read a prompt without the start token.
    starts_prompts = True
    # Some put a space before every text.
    adds_space = False
    published: dict[str, Any] = {}

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        self.settings = settings
        self.model = model

    @abstractmethod
    def _encode(self, text: str) -> list[int]:
        """Return the ids of a normalised text."""

    def _batch_encoder(self) -> BatchEncoder:
        """Return a batched `_encode`. Subclasses have faster ways to get the same ids."""

        def encode_each(texts: list[str]) -> Encoded:
            encoded = [self._encode(text) for text in texts]
            ids = np.fromiter(chain.from_iterable(encoded), np.uint32)
            return Encoded(ids, np.cumsum([len(one) for one in encoded]))

        return encode_each

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid UTF-8 at character {error.start}.") from None
        return self._encode(normalise(text, self.settings))

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids, and the character offsets in `text` of each one."""
        ids, spans = list[int](), list[tuple[int, int]]()
        for word in re.finditer(WORD, text):
            ids += (own := self.encode(word[0]))
            # Each byte but those that continue a character begins one.
            sizes = [sum(byte & 0xC0 != 0x80 for byte in self.token_bytes[token]) for token in own]
            # Map each character of the normalised word to its offset in `text`.
            origins = [at for at in range(*word.span()) for _ in normalise(text[at], self.settings)]
            if sum(sizes) == len(origins):
                edges = pairwise(accumulate(sizes, initial=0))
                spans += [(origins[min(a, b - 1)], origins[b - 1] + 1) for a, b in edges]
            else:
                spans += [word.span()] * len(own)
        return ids, spans

    def encode_prompt(self, text: str) -> list[int]:
        """Return the ids that a model reads before it continues `text`. They are never empty."""
        ids = self.encode(text)
        return [self.start_id, *ids] if self.starts_prompts or not ids else ids

    def batch_encoder(self) -> BatchEncoder:
        """Return a batched `encode` for a corpus. Its cache is freed along with it."""
        encode = self._batch_encoder()
        return lambda texts: encode([normalise(text, self.settings) for text in texts])

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="replace")

    @property
    def vocab_size(self) -> int:
        return len(self.token_bytes)

    @property
    def source_side(self) -> "Tokenizer":
        """Return the tokenizer for the source text of a translation."""
        return self

    @property
    def end_ids(self) -> list[int]:
        """Return the ids that end a generated text."""
        return [self.end_id, *self.other_end_ids]

    @property
    def suppressed_ids(self) -> list[int]:
        """Return the ids that a model must never generate."""
        return [token for token in self.control_ids if token not in self.end_ids]

    @cached_property
    def fingerprint(self) -> str:
        settings = self.settings
        return digest(settings.kind, settings.lowercase, settings.nfkc, self.model.hex())


class Trainable(Tokenizer):
    @classmethod
    @abstractmethod
    def sample_size(cls, vocab_size: int) -> int:
        """Return how many characters of a corpus to sample for training."""

    @classmethod
    @abstractmethod
    def learn(cls, texts: Iterable[str], vocab_size: int, settings: TokenizerSettings) -> bytes:
        """Train a vocabulary of at most `vocab_size` tokens, and return the serialised model."""


def normalise(text: str, settings: TokenizerSettings) -> str:
    if settings.nfkc:
        text = unicodedata.normalize("NFKC", text)
    return text.lower() if settings.lowercase else text


def most_frequent(counts: Counter[str], most: int, min_count: int) -> list[str]:
    """Return the most frequent items first. Ties are alphabetical, so the result is repeatable."""
    ranked = sorted(counts, key=lambda item: (-counts[item], item))
    return [item for item in ranked[:most] if counts[item] >= min_count]


def room(vocab_size: int, reserved: int, minimum: int) -> int:
    """Return how many tokens are left to learn after the reserved ones."""
    if vocab_size < minimum:
        raise InputError(
            f"A vocabulary of {vocab_size} is too small: {reserved} tokens are reserved, "
            f"so the minimum is {minimum}."
        )
    return vocab_size - reserved

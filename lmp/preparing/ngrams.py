"""Hash the word n-grams of many texts at once, and summarise each text by a MinHash signature.

A word is a run of letters and digits, whatever their ASCII case, or one character of a script that
is written without spaces. Everything is done in numpy, on the bytes of UTF-8.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

SHINGLE_WORDS = 5
BINS, EMPTY = 128, 0xFFFF
_GROUP_BYTES = 2**19  # The arrays of a group this small stay in the CPU's cache.
_WORD_BYTES = bytes(
    byte if byte > 127 or chr(byte).isalnum() else 0 for byte in bytes(range(256)).lower()
)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    hashes: np.ndarray
    counts: np.ndarray
    """Each text has this many words."""
    numbers: np.ndarray
    """So many of each text's words begin with a digit."""

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> Self:
        joined = b"\0".join([b"", *texts, bytes(8)]).translate(_WORD_BYTES)
        data = np.frombuffer(joined, np.uint8)
        starts, ends = _word_edges(data)
        lengths = ends - starts
        # A word is hashed by its first and last eight bytes, and its length.
        eights = np.ndarray(len(data) - 7, "<u8", joined, strides=(1,))
        hashes = eights[starts] & _LOW_BYTES[np.minimum(lengths, 8)]
        long = np.flatnonzero(lengths > 8)
        hashes[long] += _mixed(eights[ends[long] - 8] + lengths[long].astype(np.uint64))
        text_ends = np.cumsum([len(text) + 1 for text in texts])
        numbers = starts[data[starts] <= ord("9")]
        counts = (np.diff(own.searchsorted(text_ends), prepend=0) for own in (starts, numbers))
        return cls(_mixed(hashes), *counts)

    def ngrams(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash of every `n` consecutive words of a text, and the number of that text."""
        count = max(0, len(self.hashes) - n + 1)
        hashes = self.hashes[:count].copy()
        for offset in range(1, n):
            hashes *= _ODD
            hashes += self.hashes[offset : offset + count]
        owners = np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)
        within = owners[:count] == owners[n - 1 : n - 1 + count]
        return _mixed(hashes[within]), owners[:count][within]

    def signatures(self) -> np.ndarray:
        """Return each text's signature by one-permutation hashing (Li, Owen and Zhang, 2012).

        The top bits of a shingle's hash choose a bin, and each bin keeps 16 bits of its least hash.
        """
        hashes, owners = self.ngrams(SHINGLE_WORDS)
        least = np.full(len(self.counts) * BINS, 2**64 - 1, np.uint64)
        np.minimum.at(least, owners * BINS + (hashes >> np.uint64(57)).astype(np.int32), hashes)
        return least.astype(np.uint16).reshape(-1, BINS)


def similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate the Jaccard similarity of pairs of texts from their signatures."""
    used = (first != EMPTY) | (second != EMPTY)
    return ((first == second) & used).sum(1) / np.maximum(1, used.sum(1))


def groups(texts: Sequence[bytes]) -> Iterator[slice]:
    """Cut a list of texts into stretches that are quick to hash together."""
    first = size = 0
    for last, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= _GROUP_BYTES or last == len(texts):
            yield slice(first, last)
            first, size = last, 0


def _word_edges(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_letter = data != 0
    wide = np.flatnonzero(data >= 0xE0)
    first, second = data[wide], data[wide + 1]
    # General, CJK and full-width punctuation separates words, as ASCII punctuation does.
    marks = wide[(first == 0xE2) & (second < 0x82) | (first == 0xE3) & (second == 0x80)]
    for at in (marks, wide[(first == 0xEF) & (second == 0xBC) & (data[wide + 2] < 0x90)]):
        is_letter[at] = is_letter[at + 1] = is_letter[at + 2] = False
    opens, closes = is_letter[1:] > is_letter[:-1], is_letter[1:] < is_letter[:-1]
    # These are Chinese and Japanese, and then Thai, Lao and Tibetan.
    alone = wide[(first >= 0xE3) & (first <= 0xE9) | (first == 0xE0) & (second >= 0xB8)]
    alone = alone[is_letter[alone]]
    opens[alone - 1] = closes[alone + 2] = True
    closes[alone - 1] = is_letter[alone - 1]
    opens[alone + 2] = is_letter[alone + 3]
    return np.flatnonzero(opens) + 1, np.flatnonzero(closes) + 1


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values ^ values >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ values >> np.uint64(29)

"""Count and encode much text fast. Python sees only each distinct word, and Arrow does the rest.

A word is what `words` in base.py finds: any spaces, and then all up to the next space.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from string import ascii_letters, digits, punctuation
from typing import Any

import numpy as np

from lmp.data.tokenizers.base import Encoded
from lmp.hardware.host import on_all_cores

_BATCH_CHARACTERS = 4_000_000
# Every batch looks through all the remembered words, so more would slow it down.
_MOST_BYTES = 32_000_000
# Dashes and curly quotes begin with this byte, and no letter of a living Latin alphabet does.
_CURLY_QUOTE = 0xE2


def count_words(texts: Iterable[str]) -> Counter[str]:
    """Count the words, in the order of their first occurrence.

    They are also cut between a letter and a mark, which sentencepiece would never join. That leaves
    it far fewer distinct words to learn from.
    """
    cuts, counts = _letter_edges(), Counter[bytes]()

    def count(batch: list[str]) -> tuple[list[bytes], list[int]]:
        words, _ = _split(batch, cuts)
        return words.dictionary.to_pylist(), np.bincount(_as_numpy(words.indices)).tolist()

    for words, seen in on_all_cores(count, _batches(texts)):
        for word, times in zip(words, seen, strict=True):
            counts[word] = counts.get(word, 0) + times
    return Counter({word.decode(): times for word, times in counts.items()})


class WordMemo:
    """This encodes batches of texts, and remembers the ids of each word that it has encoded.

    Given the `tokens` of a BPE, it also cuts words between two bytes that no token joins, such as a
    letter and a comma. That changes no id, and leaves far fewer distinct words.
    """

    def __init__(
        self, encode_words: Callable[[list[str]], list[list[int]]], tokens: list[bytes] | None
    ) -> None:
        self._encode_words, self._cuts = encode_words, _cuts(tokens) if tokens else None
        self._words = self._ids = _slices(b"", np.zeros(1, np.int64))

    def __call__(self, texts: list[str]) -> Encoded:
        words, text_ends = _split(texts, self._cuts)
        _, offsets, ids = self._look_up(words.dictionary).take(words.indices).buffers()
        edges = np.frombuffer(offsets, np.int64, len(words) + 1) // 4
        return Encoded(np.frombuffer(ids, np.uint32, edges[-1]), edges[text_ends])

    def _look_up(self, words: Any) -> Any:
        """Return the packed ids of each of these distinct words."""
        import pyarrow.compute

        if self._words.nbytes + self._ids.nbytes > _MOST_BYTES:
            self._words = self._ids = words[:0]
        wanted = pyarrow.compute.is_in(self._words, words)
        known, known_ids = self._words.filter(wanted), self._ids.filter(wanted)
        new = words.filter(pyarrow.compute.invert(pyarrow.compute.is_in(words, known)))
        encoded = self._encode_words([*map(bytes.decode, new.to_pylist())])
        packed = np.fromiter(chain.from_iterable(encoded), np.uint32).tobytes()
        new_ids = _slices(packed, 4 * np.cumsum([0, *map(len, encoded)], dtype=np.int64))

        join = pyarrow.concat_arrays
        self._words, self._ids = join([self._words, new]), join([self._ids, new_ids])
        return join([known_ids, new_ids]).take(pyarrow.compute.index_in(words, join([known, new])))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _letter_edges() -> np.ndarray:
    """Return as `_cuts` does whether two bytes are an ASCII letter and a mark, in either order."""
    letters, marks = [*ascii_letters.encode()], [*f"{punctuation}{digits}\n".encode()]
    cuts = np.zeros((256, 256), bool)
    cuts[np.ix_(letters, marks)] = cuts[np.ix_(marks, letters)] = True
    cuts[_CURLY_QUOTE, letters] = True
    return cuts.ravel()


def _cuts(tokens: list[bytes]) -> np.ndarray:
    """Return whether a text may be cut between two bytes, for each pair as a 16-bit number."""
    cuts = np.ones((256, 256), bool)
    cuts[0x80:0xC0] = False  # These bytes continue a character.
    ids = np.frombuffer(b"\xff".join(tokens), np.uint8)  # UTF-8 never uses that byte.
    cuts[ids[1:], ids[:-1]] = False
    return cuts.ravel()


def _split(texts: list[str], cuts: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
    """Return all the words as a dictionary array, and how many there are up to each text's end."""
    parts = [text.encode() for text in texts]
    utf8, text_ends = b"".join(parts), np.cumsum([*map(len, parts)], dtype=np.int64)
    is_space = np.frombuffer(utf8, np.uint8) == ord(" ")
    is_edge = np.ones(len(utf8) + 1, bool)
    is_edge[1:-1] = is_space[1:] > is_space[:-1]
    if cuts is not None and utf8:
        pairs = np.ndarray(len(utf8) - 1, "<u2", utf8, strides=(1,))
        is_edge[1:-1] |= cuts[pairs]
    is_edge[text_ends] = True
    edges = np.flatnonzero(is_edge)
    return _slices(utf8, edges).dictionary_encode(), edges.searchsorted(text_ends)


def _slices(data: bytes, edges: np.ndarray) -> Any:
    """Return an Arrow array of the slices of `data` between the edges, without a copy."""
    import pyarrow

    buffers = [None, pyarrow.py_buffer(edges), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(edges) - 1, buffers)


def _as_numpy(indices: Any) -> np.ndarray:
    """Arrow's own conversions would import pandas, which takes longer than all the counting."""
    return np.frombuffer(indices.buffers()[1], np.int32, len(indices))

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
_LETTER, _MARK = 1, 2
_KINDS = bytes(
    _LETTER * (character in ascii_letters) + _MARK * (character in f"{punctuation}{digits}\n")
    for character in map(chr, range(256))
)

Cuts = Callable[[bytes], np.ndarray]
"""This says for each two neighbouring bytes of a text whether a word ends between them."""


def count_words(texts: Iterable[str], cut_at_marks: bool) -> Counter[str]:
    """Count the words, in the order of their first occurrence.

    sentencepiece never joins a letter and a mark. Cuts between them change no count of the pairs
    that BPE merges, and leave it far fewer distinct words to learn from.
    """
    cuts, counts = _at_marks if cut_at_marks else None, Counter[bytes]()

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
        self._encode_words, self._cuts = encode_words, _between_tokens(tokens) if tokens else None
        self._words = self._ids = slices(b"", np.zeros(1, np.int64))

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
        new_ids = slices(packed, 4 * np.cumsum([0, *map(len, encoded)], dtype=np.int64))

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


def _at_marks(utf8: bytes) -> np.ndarray:
    """Cut between an ASCII letter and a digit, a line end or punctuation."""
    kinds = np.frombuffer(utf8.translate(_KINDS), np.uint8)
    codes = np.frombuffer(utf8, np.uint8)
    cuts = kinds[:-1] + kinds[1:] == _LETTER + _MARK
    # Curly quotes and dashes begin with these two bytes.
    cuts[:-1] |= (kinds[:-2] == _LETTER) & (codes[1:-1] == 0xE2) & (codes[2:] == 0x80)
    return cuts


def _between_tokens(tokens: list[bytes]) -> Cuts:
    """Cut between two bytes that no token joins."""
    allowed = np.ones((256, 256), bool)
    allowed[0x80:0xC0] = False  # These bytes continue a character.
    ids = np.frombuffer(b"\xff".join(tokens), np.uint8)  # UTF-8 never uses that byte.
    allowed[ids[1:], ids[:-1]] = False
    # Each pair of bytes is read as one 16-bit number.
    return lambda utf8: allowed.ravel()[np.ndarray(len(utf8) - 1, "<u2", utf8, strides=(1,))]


def _split(texts: list[str], cuts: Cuts | None) -> tuple[Any, np.ndarray]:
    """Return all the words as a dictionary array, and how many there are up to each text's end."""
    parts = [text.encode() for text in texts]
    utf8, text_ends = b"".join(parts), np.cumsum([*map(len, parts)], dtype=np.int64)
    is_space = np.frombuffer(utf8, np.uint8) == ord(" ")
    is_edge = np.ones(len(utf8) + 1, bool)
    is_edge[1:-1] = is_space[1:] > is_space[:-1]
    if cuts and utf8:
        is_edge[1:-1] |= cuts(utf8)
    is_edge[text_ends] = True
    edges = np.flatnonzero(is_edge)
    return slices(utf8, edges).dictionary_encode(), edges.searchsorted(text_ends)


def slices(data: bytes, edges: np.ndarray) -> Any:
    """Return an Arrow array of the slices of `data` between the edges, without a copy."""
    import pyarrow

    buffers = [None, pyarrow.py_buffer(edges), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(edges) - 1, buffers)


def joined(pieces: Any, numbers: np.ndarray) -> np.ndarray:
    """Return the bytes of these `slices`, end to end."""
    import pyarrow

    buffers = [None, pyarrow.py_buffer(numbers.astype(np.int32))]
    taken = pieces.take(pyarrow.Array.from_buffers(pyarrow.int32(), len(numbers), buffers))
    return np.frombuffer(taken.buffers()[2], np.uint8)


def _as_numpy(indices: Any) -> np.ndarray:
    """Arrow's own conversions would import pandas, which takes longer than all the counting."""
    return np.frombuffer(indices.buffers()[1], np.int32, len(indices))

"""Fast encoding of much text: each distinct word is encoded once, and arrays do the rest."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow

from lmp.data.tokenizers.base import Encoded

_MOST_BYTES = 64_000_000
_BYTES_PER_ENTRY = 150


class WordMemo:
    """Encodes batches of texts, given a way to encode the words that `base.words` finds."""

    def __init__(self, encode_words: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode_words = encode_words
        self._packed: dict[bytes, bytes] = {}
        self._size = 0

    def __call__(self, texts: list[str]) -> Encoded:
        utf8, text_ends = _joined([text.encode() for text in texts])
        is_space = np.frombuffer(utf8, np.uint8) == ord(" ")
        is_edge = np.ones(len(utf8) + 1, bool)
        is_edge[1:-1] = is_space[1:] > is_space[:-1]
        is_edge[text_ends] = True
        edges = np.flatnonzero(is_edge)

        words = _slices(utf8, edges).dictionary_encode()
        packed, ends = _joined(self._look_up(words.dictionary.to_pylist()))
        _, offsets, ids = _slices(packed, np.append(0, ends)).take(words.indices).buffers()
        id_edges = np.frombuffer(offsets, np.int64, len(edges)) // 4
        return Encoded(
            np.frombuffer(ids, np.uint32, id_edges[-1]), id_edges[edges.searchsorted(text_ends)]
        )

    def _look_up(self, words: list[bytes]) -> list[bytes]:
        if self._size > _MOST_BYTES:
            self._packed, self._size = {}, 0
        new = [word for word in words if word not in self._packed]
        packed = [
            array("I", ids).tobytes() for ids in self._encode_words([*map(bytes.decode, new)])
        ]
        self._packed.update(zip(new, packed, strict=True))
        self._size += sum(map(len, new + packed)) + _BYTES_PER_ENTRY * len(new)
        return [*map(self._packed.__getitem__, words)]


def _joined(parts: list[bytes]) -> tuple[bytes, np.ndarray]:
    """The parts as one, and where each ends."""
    return b"".join(parts), np.fromiter(map(len, parts), np.int64, len(parts)).cumsum()


def _slices(data: bytes, edges: np.ndarray) -> Any:
    """An Arrow array of what lies between the edges, without a copy."""
    buffers = [None, pyarrow.py_buffer(edges), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(edges) - 1, buffers)

"""Find the copies of validation text in a stream of training text, in one pass over its ids.

A copy is a whole document, or a passage of 200 bytes or more, that the validation text has too.
What is short and stands in many places, such as a licence header or "Yes.", is part of the
language, and no copy.

For passages, every window of the validation text is hashed. The training text is cut into blocks
of that length, half the shortest copy's, so that each copy holds a whole block. A block that is
found is then extended in both directions for as long as the two texts agree.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lmp.data.cache import Metadata, cached
from lmp.data.holdout import nothing_left
from lmp.data.tokens import TokenStream
from lmp.data.trimmed import TrimmedStream, merged, within_documents

_PASSAGE_BYTES = 200
# In a validation text of a few lines, a passage may be this short.
_LEAST_PASSAGE_BYTES = 50
# Below these sizes, a passage or a document that stands in more than so many places is common.
_SHORT_PASSAGE_BYTES, _SHORT_DOCUMENT_BYTES, _MOST_PLACES = 2000, 100, 10
# A copy goes on across a difference of this many tokens, such as a corrected word.
_GAP_TOKENS = 8
# What remains of a text that is all copies is scraps, below this share.
_LEAST_SHARE_LEFT = 0.02
_MOST_WINDOWS = 2**22
_CHUNK_TOKENS = 2**19
_FILTER_BITS = 24


class CopyFinder:
    def __init__(self, valid: Sequence[TokenStream]) -> None:
        self._valid = valid
        size = sum(stream.bytes for stream in valid)
        self._tokens_per_byte = sum(stream.tokens for stream in valid) / size
        smallest = min(stream.bytes for stream in valid)
        shortest = min(_PASSAGE_BYTES, max(_LEAST_PASSAGE_BYTES, smallest // 2))
        self._shortest = max(8, self._tokens(shortest))
        self._block = (self._shortest // 2 - 1) | 1
        # Of a very long validation text, only some windows are hashed. Since the length of a block
        # is odd, one in `_step` blocks of a copy still meets one.
        self._step = 2 ** (sum(stream.tokens for stream in valid) // _MOST_WINDOWS).bit_length()

    def remove_from(self, train: TokenStream, label: str) -> tuple[TokenStream, list[str]]:
        """Return `train` without the copies, and a remark that counts them."""

        def search(folder: Path) -> Metadata:
            copies = merged(np.concatenate([self._passages(train), self._documents(train)]))
            np.save(folder / "gaps.npy", within_documents(copies, train) if len(copies) else copies)
            return {"copies": len(copies)}

        folder, found = cached("copies", [one.identity for one in (train, *self._valid)], search)
        if not (count := found["copies"]):
            return train, []
        trimmed = TrimmedStream.of(train, np.load(folder / "gaps.npy"), folder)
        if trimmed.tokens < max(2, _LEAST_SHARE_LEFT * train.tokens):
            raise nothing_left(label)
        removed = train.tokens - trimmed.tokens
        remark = (
            f"Left out {count:,} {'copy' if count == 1 else 'copies'} of validation text in "
            f"{label}: {removed:,} of its {train.tokens:,} training tokens."
        )
        return trimmed, [remark]

    def _tokens(self, size: int) -> int:
        return round(size * self._tokens_per_byte)

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.concatenate([stream.read(0, len(stream.ids)) for stream in self._valid])

    def _passages(self, train: TokenStream) -> np.ndarray:
        """Return where the copied passages begin and end, as [passages, 2]."""
        size = _CHUNK_TOKENS // (self._block * self._step) * self._block
        starts = range(0, len(train.ids) if len(self._ids) >= self._block else 0, size)
        found = [np.zeros((0, 2), int), *(self._matches(train, start, size) for start in starts)]
        matches = merged(np.concatenate(found), _GAP_TOKENS)
        matches = matches[matches[:, 1] - matches[:, 0] >= self._shortest]
        is_short = matches[:, 1] - matches[:, 0] < self._tokens(_SHORT_PASSAGE_BYTES)
        short = matches[is_short]
        rare = short[self._places(short, train) <= _MOST_PLACES]
        return np.concatenate([matches[~is_short], rare])

    @cached_property
    def _windows(self) -> "_Index":
        return _Index(_hashes(sliding_window_view(self._ids, self._block)[:: self._step]))

    def _matches(self, train: TokenStream, start: int, size: int) -> np.ndarray:
        """Return where the stretches of one chunk that the validation text has begin and end."""
        block, reach = self._block, self._block * self._step
        first = max(0, start - reach)
        ids = train.read(first, start - first + size + reach)
        chunk = ids[start - first :][:size]
        blocks = chunk[: len(chunk) // block * block].reshape(-1, block)
        numbers, windows = self._windows.find(_hashes(blocks))
        here, there = start - first + numbers * block, windows * self._step
        before = _agreeing(ids, here, self._ids, there, -1 - np.arange(reach))
        after = _agreeing(ids, here, self._ids, there, np.arange(block + reach))
        matches = first + np.stack((here - before, here + after), 1)
        return merged(matches[after >= block], _GAP_TOKENS)

    def _places(self, matches: np.ndarray, train: TokenStream) -> np.ndarray:
        """Count the places in which each passage stands. Copies of one place count once."""
        begins, ends = matches.T
        lengths = ends - begins
        origins = np.array([self._origin(train.read(a, b - a)) for a, b in matches.tolist()], int)
        middles, counts = origins + lengths // 2, []
        for starts in ((begins - self._shortest).clip(0), ends.clip(max=len(train.ids) - 1)):
            surroundings = (train.read(at, self._shortest).tobytes() for at in starts.tolist())
            _, distinct = np.unique([*map(zlib.crc32, surroundings)], return_index=True)
            begun = np.sort(origins[distinct]).searchsorted(middles, "right")
            ended = np.sort((origins + lengths)[distinct]).searchsorted(middles, "right")
            counts.append(begun - ended)
        return np.minimum(*counts)

    def _origin(self, passage: np.ndarray) -> int:
        """Return where a passage first begins in the validation text, as most of it says."""
        offsets, windows = self._windows.find(_hashes(sliding_window_view(passage, self._block)))
        return int(np.sort(windows * self._step - offsets)[len(offsets) // 2])

    def _documents(self, train: TokenStream) -> np.ndarray:
        """Return where the copies of short documents begin and end. Long ones are passages."""
        longest = self._tokens(_SHORT_PASSAGE_BYTES) + 2
        edges = _short_documents(self._ids, self._ids[0], train.end_id, longest)
        texts = {self._ids[begin:end].tobytes(): n for n, (begin, end) in enumerate(edges.tolist())}
        index, found = _Index(_sums(self._ids, edges)), []
        for start in range(0, len(train.ids) if texts else 0, _CHUNK_TOKENS):
            ids = train.read(start, _CHUNK_TOKENS + longest + 2)
            edges = _short_documents(ids, self._ids[0], train.end_id, longest)
            edges = edges[edges[:, 0] <= _CHUNK_TOKENS]
            for begin, end in edges[index.find(_sums(ids, edges))[0]].tolist():
                if (number := texts.get(ids[begin:end].tobytes())) is not None:
                    found.append((start + begin, start + end, number))
        places, short = Counter(number for *_, number in found), self._tokens(_SHORT_DOCUMENT_BYTES)
        copies = [(a, b) for a, b, n in found if b - a >= short or places[n] <= _MOST_PLACES]
        return np.array(copies, int).reshape(-1, 2)


class _Index:
    """This looks up many hashes at once. A table of their top bits rules out most of them."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._hashes, self._firsts = np.unique(hashes, return_index=True)
        self._filter = np.zeros(2**_FILTER_BITS, bool)
        self._filter[self._hashes >> (64 - _FILTER_BITS)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the `hashes` that are known, and where each first stood."""
        likely = np.flatnonzero(self._filter[hashes >> (64 - _FILTER_BITS)])
        places = self._hashes.searchsorted(hashes[likely]).clip(max=len(self._hashes) - 1)
        is_known = self._hashes[places] == hashes[likely]
        return likely[is_known], self._firsts[places[is_known]]


def _mixed(values: np.ndarray) -> np.ndarray:
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)


def _hashes(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,j->i", rows, _mixed(np.arange(rows.shape[1])), dtype=np.uint64)


def _sums(ids: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return a hash of the ids between each pair of edges, whatever their order."""
    if not len(edges):
        return np.zeros(0, np.uint64)
    return np.add.reduceat(_mixed(ids), edges.ravel())[::2]


def _short_documents(ids: np.ndarray, start_id: int, end_id: int, longest: int) -> np.ndarray:
    """Return the edges of the documents in `ids` that are whole, and no longer than `longest`."""
    controls = np.flatnonzero((ids == start_id) | (ids == end_id))
    edges = np.stack((controls[:-1] + 1, controls[1:]), 1)
    lengths = edges[:, 1] - edges[:, 0]
    return edges[(lengths > 0) & (lengths <= longest)]


def _agreeing(
    ids: np.ndarray, here: np.ndarray, others: np.ndarray, there: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Count for how many of the `steps` from each pair of places the two texts are the same."""
    mine, theirs = here[:, None] + steps, there[:, None] + steps
    is_inside = (mine >= 0) & (mine < len(ids)) & (theirs >= 0) & (theirs < len(others))
    is_same = is_inside & (ids.take(mine, mode="clip") == others.take(theirs, mode="clip"))
    return np.logical_and.accumulate(is_same, 1).sum(1)

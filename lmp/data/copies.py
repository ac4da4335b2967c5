"""Find the copies of validation text in a stream of training text, in one pass over its ids.

A copy is a whole document, or a passage of 200 bytes or more, that the validation text has too.
In a list, such as one of sentences, a whole line is one as well. What is short and stands in many
places, such as a licence header or "Yes.", is part of the language, and no copy.

Texts are compared by their letters: all their bytes but white space. For passages, every window of
the validation text is hashed. The training text is cut into blocks of that length, half the
shortest copy's, so that each copy holds a whole block. A block that is found is then extended in
both directions for as long as the two texts agree.
"""

import zlib
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lmp.data.cache import Metadata, cached
from lmp.data.holdout import nothing_left
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.distinct_words import joined, slices
from lmp.data.tokens import TokenStream
from lmp.data.trimmed import TrimmedStream, merged, within_documents
from lmp.hardware.host import on_all_cores

_PASSAGE_BYTES = 200
# In a validation text of a few lines, a passage may be this short.
_LEAST_PASSAGE_BYTES = 50
# Below these sizes, a passage or a document that stands in more than so many places is common.
_SHORT_PASSAGE_BYTES, _SHORT_DOCUMENT_BYTES, _MOST_PLACES = 2000, 100, 10
# A copy goes on across a difference of this many tokens, such as a corrected word.
_GAP_TOKENS = 8
# What remains of a text that is all copies is scraps, below this share.
_LEAST_SHARE_LEFT = 0.02
# Prose and code share a few lines by chance. In a list, the copied lines exceed this share.
_LIST_SHARE = 0.2
_MOST_WINDOWS = 2**23
_CHUNK_TOKENS = 2**18
_FILTER_BITS = 24
_EDGE = b"\xff"  # UTF-8 never uses this byte.


class _Letters:
    """This spells ids without their white space. The edge of a document is a letter of its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelled = [b"".join(token.split()) for token in tokenizer.token_bytes]
        self.ends_document = np.zeros(len(spelled), bool)
        self.ends_document[[tokenizer.start_id, tokenizer.end_id]] = True
        self.ends_line = self.ends_document | [b"\n" in token for token in tokenizer.token_bytes]
        # These add up to the same value for the same letters, however they are cut into tokens.
        weights = _mixed(np.arange(256)).tolist()
        self.sums = np.array([sum(weights[b] for b in own) % 2**64 for own in spelled], np.uint64)
        spelled[tokenizer.start_id] = spelled[tokenizer.end_id] = _EDGE
        self.sizes = np.array([len(own) for own in spelled], np.int32)
        self._spelled = slices(b"".join(spelled), np.append(0, self.sizes).cumsum(dtype=np.int64))

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        return joined(self._spelled, ids)


class CopyFinder:
    def __init__(self, valid: Sequence[TokenStream], tokenizer: Tokenizer) -> None:
        self._valid, self._tokenizer = valid, tokenizer
        self._bytes = sum(stream.bytes for stream in valid)
        self._tokens_per_byte = sum(stream.tokens for stream in valid) / self._bytes
        smallest = min(stream.bytes for stream in valid)
        self._passage_bytes = min(_PASSAGE_BYTES, max(_LEAST_PASSAGE_BYTES, smallest // 2))
        self._shortest = max(8, self._tokens(self._passage_bytes))
        # Of a very long validation text, only some windows are hashed. Since the length of a block
        # is odd, one in `_step` blocks of a copy still meets one.
        self._step = 2 ** (self._bytes // _MOST_WINDOWS).bit_length()

    def remove_from(self, train: TokenStream, label: str) -> tuple[TokenStream, list[str]]:
        """Return `train` without the copies, and a remark that counts them."""

        def search(folder: Path) -> Metadata:
            documents = self._units(train, self._spell.ends_document)[:, :2]
            copies = merged(np.concatenate([self._passages(train), documents]))
            copies = merged(np.concatenate([copies, self._lines_of_list(train, copies)]))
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

    @cached_property
    def _spell(self) -> _Letters:
        return _Letters(self._tokenizer)

    @cached_property
    def _letters(self) -> np.ndarray:
        return self._spell(self._ids)

    @cached_property
    def _block(self) -> int:
        letters = self._passage_bytes * len(self._letters) // self._bytes
        return max(9, letters // 2 - 2) | 1

    def _passages(self, train: TokenStream) -> np.ndarray:
        """Return where the copied passages begin and end, as [passages, 2]."""
        if len(self._letters) < self._block:
            return np.zeros((0, 2), int)
        starts = range(0, len(train.ids), _CHUNK_TOKENS)
        found = on_all_cores(partial(self._matches, train, self._windows), starts)
        matches = merged(np.concatenate([*found]), _GAP_TOKENS)
        matches = matches[matches[:, 1] - matches[:, 0] >= self._shortest]
        is_short = matches[:, 1] - matches[:, 0] < self._tokens(_SHORT_PASSAGE_BYTES)
        short = matches[is_short]
        rare = short[self._places(short, train) <= _MOST_PLACES]
        return np.concatenate([matches[~is_short], rare])

    @cached_property
    def _windows(self) -> "_Index":
        return _Index(_hashes(sliding_window_view(self._letters, self._block)[:: self._step]))

    def _matches(self, train: TokenStream, index: "_Index", start: int) -> np.ndarray:
        """Return where the stretches of one chunk that the validation text has begin and end."""
        block, reach = self._block, self._block * self._step
        ids = train.read(start, _CHUNK_TOKENS + 4 * reach)
        letters = self._spell(ids)
        blocks = letters[: len(letters) // block * block].reshape(-1, block)
        numbers, windows = index.find(_hashes(blocks))
        if not len(numbers):
            return np.zeros((0, 2), int)
        here, there = numbers * block, windows * self._step
        before = _agreeing(letters, here, self._letters, there, -1 - np.arange(reach))
        after = _agreeing(letters, here, self._letters, there, np.arange(block + reach))
        edges = np.append(0, self._spell.sizes[ids].cumsum())
        begins = edges.searchsorted(here - before, "right") - 1
        ends = edges.searchsorted(here + after)
        return merged(start + np.stack((begins, ends), 1)[after >= block], _GAP_TOKENS)

    def _places(self, matches: np.ndarray, train: TokenStream) -> np.ndarray:
        """Count the places in which each passage stands. Copies of one place count once."""
        begins, ends = matches.T
        passages = (self._spell(train.read(a, b - a)) for a, b in matches.tolist())
        found = [(self._origin(passage), len(passage)) for passage in passages]
        origins, lengths = np.array(found, int).reshape(-1, 2).T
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
        padded = np.pad(passage, (0, self._block))
        offsets, windows = self._windows.find(_hashes(sliding_window_view(padded, self._block)))
        return int(np.median(windows * self._step - offsets)) if len(offsets) else 0

    def _lines_of_list(self, train: TokenStream, known: np.ndarray) -> np.ndarray:
        """Return the copied lines outside the `known` copies, if they are too many for chance."""
        lines = self._units(train, self._spell.ends_line)
        lines = lines[known.ravel().searchsorted(lines[:, 0], "right") % 2 == 0]
        distinct = lines[np.unique(lines[:, 2], return_index=True)[1]]
        is_list = (distinct[:, 1] - distinct[:, 0]).sum() > _LIST_SHARE * len(self._ids)
        return lines[:, :2] if is_list else known[:0]

    def _units(self, train: TokenStream, is_end: np.ndarray) -> np.ndarray:
        """Return the begin, the end and the original's number of each copied line or document.

        `is_end` marks the ids that end one. Long ones are found as passages.
        """
        longest = self._tokens(_SHORT_PASSAGE_BYTES) + 2
        own, sums = self._units_in(self._ids, is_end, longest)
        index, lengths = _Index(sums), own[:, 1] - own[:, 0]
        allowed = np.where(lengths < self._tokens(_SHORT_DOCUMENT_BYTES), _MOST_PLACES, np.inf)
        places, found = np.zeros(len(own), int), [np.zeros((0, 3), int)]
        for start in range(0, len(train.ids) if len(own) else 0, _CHUNK_TOKENS):
            ids = train.read(start, _CHUNK_TOKENS + longest + 2)
            edges, sums = self._units_in(ids, is_end, longest)
            numbers, originals = index.find(sums[edges[:, 0] <= _CHUNK_TOKENS])
            np.add.at(places, originals, 1)
            is_rare = places[originals] <= allowed[originals]
            found.append(np.column_stack((start + edges[numbers], originals))[is_rare])

        def text(ids: np.ndarray) -> bytes:
            return self._spell(ids).tobytes().strip(_EDGE)

        def is_copy(begin: int, end: int, original: int) -> bool:
            return text(train.read(begin, end - begin)) == text(self._ids[slice(*own[original])])

        likely = np.concatenate(found)
        likely = likely[(places <= allowed)[likely[:, 2]]]
        return likely[[is_copy(*unit) for unit in likely.tolist()]]

    def _units_in(
        self, ids: np.ndarray, is_end: np.ndarray, longest: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of the units that are whole and not blank, and a hash of each."""
        ends = np.flatnonzero(is_end[ids]) + 1
        edges = np.stack((ends[:-1], ends[1:]), 1)
        sums = np.diff(self._spell.sums[ids].cumsum()[ends - 1])
        is_wanted = (sums != 0) & (np.diff(ends) <= longest)
        return edges[is_wanted], sums[is_wanted]


class _Index:
    """This looks up many hashes at once. A table of their top bits rules out most of them."""

    def __init__(self, hashes: np.ndarray) -> None:
        # Sorting hashes with their places in the low bits is far faster than sorting by a key.
        self._bits = np.uint64(len(hashes).bit_length())
        places = np.arange(len(hashes), dtype=np.uint64)
        self._hashes = np.sort(hashes >> self._bits << self._bits | places)
        self._filter = np.zeros(2**_FILTER_BITS, bool)
        self._filter[self._hashes >> (64 - _FILTER_BITS)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the `hashes` that are known, and where each first stood."""
        likely = np.flatnonzero(self._filter[hashes >> (64 - _FILTER_BITS)])
        wanted = hashes[likely] >> self._bits << self._bits
        found = self._hashes[self._hashes.searchsorted(wanted).clip(max=len(self._hashes) - 1)]
        is_known = found >> self._bits << self._bits == wanted
        return likely[is_known], (found - wanted)[is_known].astype(int)


def _mixed(values: np.ndarray) -> np.ndarray:
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)


def _hashes(rows: np.ndarray) -> np.ndarray:
    """Hash rows of letters, eight at a time. The last few of a row do not count."""
    words = rows[:, : rows.shape[1] // 8 * 8].view(np.uint64)
    sums = np.einsum("ij,j->i", words, _mixed(np.arange(words.shape[1])) | np.uint64(1))
    return _mixed(sums)


def _agreeing(
    ids: np.ndarray, here: np.ndarray, others: np.ndarray, there: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Count for how many of the `steps` from each pair of places the two texts are the same."""
    mine, theirs = here[:, None] + steps, there[:, None] + steps
    is_inside = (mine >= 0) & (mine < len(ids)) & (theirs >= 0) & (theirs < len(others))
    is_same = is_inside & (ids.take(mine, mode="clip") == others.take(theirs, mode="clip"))
    return np.logical_and.accumulate(is_same, 1).sum(1)

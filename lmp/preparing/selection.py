"""Decide which documents are kept, and which of those are held out for validation.

Each decision looks only at earlier documents, so files that are added later change none. The one
exception is a validation or test split, whose documents count as the earliest of all.
"""

import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmp.data.order import picked
from lmp.data.passages import PASSAGE_CHARACTERS, cut, held_out_size
from lmp.preparing import chunks
from lmp.preparing.chunks import Note, Record
from lmp.preparing.cleaning import Cleaning, Verdict, findings
from lmp.preparing.inputs import Input
from lmp.preparing.ngrams import BINS, similarity
from lmp.preparing.splitting import splits_by_source

# Changing 1% of the words leaves a similarity of about 0.9.
NEAR_SIMILARITY = 0.82
_BANDS = 16  # Each is four bins of a signature, which make one 64-bit number.
_COMPARED_AT_ONCE = 2**16
# Validation text and the tokenizer's sample come from this many chunks, so few are read twice.
_SAMPLED_CHUNKS = 64
# Of several copies, the one in the first of these splits stays.
_SPLITS = ("valid", "test", "train", "notes")
_VALID, _TEST, _TRAIN, _NOTES = range(len(_SPLITS))
_LEFT_OUT = {
    "test": ("test file", "It is in the test split, so it is left out."),
    "notes": ("note beside the splits", ""),
}


class Part(NamedTuple):
    """This is a choice among the records of one chunk."""

    chunk: Path
    numbers: np.ndarray

    def records(self) -> list[Record]:
        records = chunks.load(self.chunk)
        return [records[number] for number in self.numbers]


class Selection:
    """This holds one row for each record of the corpus, in order."""

    def __init__(
        self, paths: list[Path], cleaning: Cleaning, inputs: Sequence[Input], scratch: Path
    ) -> None:
        self.paths = paths
        self.notes: list[Note] = []
        summaries, files = [], list[str]()
        # The signatures of a large corpus would not fit in memory.
        with tempfile.TemporaryFile(dir=scratch) as signatures:
            for path in paths:
                found = findings(path, cleaning)
                found.summary["file"] += len(files)
                summaries.append(found.summary)
                signatures.write(found.signatures.tobytes())
                files += found.files
                self.notes += found.notes
            signatures.flush()
            self.edges = np.cumsum([0, *map(len, summaries)])
            self.verdicts, self.sizes, self.hashes, file_numbers = (
                np.concatenate([summary[name] for summary in summaries])
                for name in ("verdict", "bytes", "hash", "file")
            )
            self._splits = self._splits_of(files, inputs)[file_numbers]
            self.verdicts[self._splits == _NOTES] = Verdict.NOTE
            self._keeps_copies = cleaning.level == "none"
            self._drop_exact_copies()
            if not self._keeps_copies:
                self._drop_near_copies(np.memmap(signatures, "<u2", "r").reshape(-1, BINS))
        self.verdicts[self._splits == _TEST] = Verdict.NOTE
        self.held_out = self.kept & (self._splits == _VALID)
        self._has_valid_split = self.held_out.any()

    def _splits_of(self, files: list[str], inputs: Sequence[Input]) -> np.ndarray:
        """Return the number of each file's split, and note the files that this leaves out."""
        splits = splits_by_source(inputs, files)
        self.notes += [
            Note(name, *_LEFT_OUT[split]) for name, split in splits.items() if split in _LEFT_OUT
        ]
        return np.array([_SPLITS.index(splits[name]) for name in files], "u1")

    @property
    def kept(self) -> np.ndarray:
        return self.verdicts == Verdict.KEPT

    def parts(self, rows: np.ndarray) -> list[Part]:
        """Return where the records of these sorted `rows` are."""
        owners = self.edges.searchsorted(rows, "right") - 1
        numbers, starts = np.unique(owners, return_index=True)
        pairs = zip(numbers, np.split(rows, starts[1:]), strict=False)
        return [Part(self.paths[number], own - self.edges[number]) for number, own in pairs]

    def rows(self, numbers: range) -> np.ndarray:
        """Return the rows of the documents in these chunks that are to be trained on."""
        span = slice(self.edges[numbers.start], self.edges[numbers.stop])
        is_wanted = (self.verdicts[span] == Verdict.KEPT) & ~self.held_out[span]
        return span.start + np.flatnonzero(is_wanted)

    def sample(self, numbers: range) -> np.ndarray:
        """Return the `rows` of some of these chunks."""
        filled = [number for number in numbers if len(self.rows(range(number, number + 1)))]
        chosen = (filled[place] for place in picked(len(filled), _SAMPLED_CHUNKS))
        return np.concatenate([np.zeros(0, int), *(self.rows(range(n, n + 1)) for n in chosen)])

    def passages(self, size: int) -> Iterator[str]:
        """Yield about `size` bytes of passages, from all over the training documents."""
        rows, draw = self.sample(range(len(self.paths))), random.Random(0).random
        share = size / self.sizes[rows].sum()
        # Documents are drawn first, so that few need to be decoded.
        longest = np.maximum(1, self.sizes[rows] / PASSAGE_CHARACTERS)
        chances = dict(zip(rows.tolist(), np.minimum(1, share * longest).tolist(), strict=True))
        rows = np.array([row for row, chance in chances.items() if draw() < chance], int)
        records = (record for part in self.parts(rows) for record in part.records())
        for row, record in zip(rows.tolist(), records, strict=True):
            own = cut([(record.data.decode(), True)])
            yield from (text for text, _ in own if draw() * chances[row] < share)

    def hold_out(self, numbers: range) -> np.ndarray:
        """Hold out documents of these chunks, until all up to them have enough. Return the rows."""
        start, end = self.edges[numbers.start], self.edges[numbers.stop]
        if not self._has_valid_split:
            self.held_out[self._choose(numbers)] = True
            if self._keeps_copies:  # A copy goes to the same side.
                is_copy = np.isin(self.hashes, self.hashes[self.held_out])
                self.held_out |= self.kept & is_copy
        return start + np.flatnonzero(self.held_out[start:end])

    def _choose(self, numbers: range) -> np.ndarray:
        end = self.edges[numbers.stop]
        total, taken = (int(self.sizes[:end][m[:end]].sum()) for m in (self.kept, self.held_out))
        wanted, rows = held_out_size(total) - taken, self.sample(numbers)
        sizes = self.sizes[rows].astype(np.int64)
        if self._keeps_copies:  # The first copy stands for all.
            kept = np.flatnonzero(self.kept[:end])
            _, firsts, counts = np.unique(self.hashes[kept], return_index=True, return_counts=True)
            copies = np.zeros(end, np.int64)
            copies[kept[firsts]] = counts
            sizes *= copies[rows]
        fit = np.flatnonzero((sizes > 0) & (sizes <= total // 5))
        # The order of the hashes is random. Documents that are too long come last.
        order = fit[np.lexsort((self.hashes[rows[fit]], sizes[fit] > wanted))]
        chosen = order[sizes[order].cumsum() - sizes[order] < wanted]
        # A little more text is not worth a shard, and a few short documents give no useful score.
        if wanted < taken or sizes[chosen].sum() < wanted / 4:
            return rows[:0]
        return rows[chosen]

    def _by_precedence(self) -> np.ndarray:
        rows = np.flatnonzero(self.kept)
        return rows[np.argsort(self._splits[rows], kind="stable")]

    def _drop_exact_copies(self) -> None:
        rows = self._by_precedence()
        for later, first in _pairs(rows, self.hashes[rows]):
            # Even where copies stay, none of another split does.
            is_dropped = (self._splits[later] != self._splits[first]) | (not self._keeps_copies)
            self.verdicts[later[is_dropped]] = Verdict.EXACT_DUPLICATE

    def _drop_near_copies(self, signatures: np.ndarray) -> None:
        """Compare the documents that agree in a whole band, as locality-sensitive hashing does."""
        rows = self._by_precedence()
        for band in range(_BANDS):
            keys = signatures.view("<u8")[rows, band]
            filled = keys != 2**64 - 1
            for later, first in _pairs(rows[filled], keys[filled]):
                is_near = similarity(signatures[later], signatures[first]) >= NEAR_SIMILARITY
                self.verdicts[later[is_near]] = Verdict.NEAR_DUPLICATE


def _pairs(rows: np.ndarray, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows whose key an earlier row has, beside the first row with that key."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    first = rows[firsts[inverse]]
    repeats = np.flatnonzero(first != rows)
    for start in range(0, len(repeats), _COMPARED_AT_ONCE):
        some = repeats[start : start + _COMPARED_AT_ONCE]
        yield rows[some], first[some]

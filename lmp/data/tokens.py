"""Store a corpus as one memory-mapped stream of ids: start, document, end, start, document, ...

Where one token both starts and ends a document, it stands between two documents only once.
"""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from lmp.data.cache import Metadata, cached, look_up
from lmp.data.corpus import Corpus
from lmp.data.passages import Passage, hold_out, keeps_cuts
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.hardware.host import on_all_cores

_BATCH_CHARACTERS = 2_000_000
_BATCH_PASSAGES = 50_000
_SCANNED_TOKENS = 2**24

# A stretch of a stream is held out or not, and has so many ids and so many bytes of text.
Stretch = tuple[bool, int, int]


@dataclass(frozen=True)
class TokenStream:
    path: Path
    dtype: str
    bytes: int  # of the text that was encoded
    end_id: int

    @cached_property
    def ids(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))

    @property
    def tokens(self) -> int:
        """Return the number of tokens to predict, which is all but the first."""
        return len(self.ids) - 1

    @property
    def identity(self) -> list[object]:
        """Return a key for the cache that only streams with the same ids share."""
        return [*self.path.parts[-2:]]

    @cached_property
    def documents(self) -> np.ndarray:
        """Return where each document's own tokens begin and end, as [documents, 2]."""

        def index(folder: Path) -> Metadata:
            ids, parts = self.ids, range(0, len(self.ids), _SCANNED_TOKENS)
            found = [at + np.flatnonzero(self.read(at, _SCANNED_TOKENS) == ids[0]) for at in parts]
            starts = np.concatenate(found)
            # One token may both end a document and start the next. Held-out text may lack its end.
            closed = ids[-1] == self.end_id
            ends = np.append(starts[1:] - (ids[0] != self.end_id), len(ids) - closed)
            np.save(folder / "edges.npy", np.stack((starts + 1, ends), 1)[starts < len(ids) - 1])
            return {}

        folder, _ = cached("documents", self.identity, index)
        return np.asarray(np.load(folder / "edges.npy", mmap_mode="r"))

    def read(self, start: int, count: int) -> np.ndarray:
        """Return ids that are read and not mapped, to keep resident memory low during a scan."""
        offset = start * np.dtype(self.dtype).itemsize
        return np.fromfile(self.path, self.dtype, count, offset=offset)

    def excerpts(self, count: int, length: int) -> list[np.ndarray]:
        """Cut the stream into `count` equal parts, and return the first `length` ids of each."""
        size, longer = divmod(len(self.ids), count)
        edges = [part * size + min(part, longer) for part in range(count + 1)]
        return [self.read(start, min(length, end - start)) for start, end in pairwise(edges)]


def tokenize(corpus: Corpus, tokenizer: Tokenizer) -> TokenStream:
    return _streams(corpus, tokenizer, ["all"])[0]


def tokenize_holding_out(corpus: Corpus, tokenizer: Tokenizer) -> tuple[TokenStream, TokenStream]:
    """Tokenize `corpus`, and return its training and its held-out validation stream."""
    train, valid = _streams(corpus, tokenizer, ["train", "valid"])
    if not valid.bytes:
        raise InputError(
            f"{corpus.label} has too little text ({corpus.stats.characters} characters in one "
            "passage) to hold some out for validation. Give a few more lines, or --valid."
        )
    return train, valid


def _streams(corpus: Corpus, tokenizer: Tokenizer, parts: list[str]) -> list[TokenStream]:
    key = corpus.stats.text_sha256, tokenizer.fingerprint

    def build(folder: Path) -> Metadata:
        with ExitStack() as stack:
            files = [stack.enter_context((folder / f"{part}.bin").open("wb")) for part in parts]
            writers = [StreamWriter(file, tokenizer) for file in files]
            whole = look_up("tokens", (*key, ["all"]))
            if whole and whole[1].get("stretches"):
                stretches = whole[1]["stretches"]
                _copy(whole[0] / "all.bin", id_type(tokenizer), stretches, files)
            else:
                stretches = _encode(corpus, tokenizer, writers)
        if arrow := sys.modules.get("pyarrow"):  # It would hold about 100 MB throughout training.
            arrow.default_memory_pool().release_unused()
        if len(parts) > 1:
            sizes = (sum(size for own, _, size in stretches if own == held) for held in (0, 1))
            return dict(zip(parts, sizes, strict=True))
        # With these, a run can later hold out its validation text without tokenizing again.
        can_split = tokenizer.start_id == tokenizer.end_id and keeps_cuts(corpus.stats.characters)
        return {"all": corpus.stats.bytes, "stretches": stretches if can_split else None}

    folder, sizes = cached("tokens", (*key, parts), build)
    dtype, end = id_type(tokenizer), tokenizer.end_id
    return [TokenStream(folder / f"{part}.bin", dtype, sizes[part], end) for part in parts]


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


class Piece(NamedTuple):
    """This holds the ids of consecutive passages, how many each has, and which end a document."""

    ids: np.ndarray
    lengths: np.ndarray
    closes: np.ndarray


class PassageEncoder(threading.local):
    """This encodes batches of passages. Each thread gets an encoder, and a memo, of its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode, self._line_ends = tokenizer.batch_encoder(), tokenizer.settings.line_ends

    def __call__(self, batch: list[Passage]) -> Piece:
        # Where line ends are words, the end token serves as the last one.
        texts = [t.removesuffix("\n") if ends and self._line_ends else t for t, ends in batch]
        ids, ends = self._encode(texts)
        return Piece(ids, np.diff(ends, prepend=0), np.array([closes for _, closes in batch]))


class StreamWriter:
    """This writes ids to a file, with the control tokens around each document."""

    def __init__(self, file: BinaryIO, tokenizer: Tokenizer) -> None:
        self._file, self._dtype = file, id_type(tokenizer)
        self._start, self._end, self._ended = tokenizer.start_id, tokenizer.end_id, False
        file.write(np.array([self._start], self._dtype).data)

    def write(self, piece: Piece) -> int:
        """Append `piece`, and return how many ids that added."""
        ids, lengths, closes = piece
        opens = np.append(self._ended, closes[:-1]) & (self._start != self._end)
        ends, wanted = lengths.cumsum(), np.stack((opens, closes), 1)
        places = np.stack((ends - lengths, ends), 1)[wanted]
        controls = np.broadcast_to((self._start, self._end), wanted.shape)[wanted]
        self._file.write(np.insert(ids.astype(self._dtype), places, controls).data)
        self._ended = bool(closes[-1])
        return len(ids) + len(places)


def _encode(corpus: Corpus, tokenizer: Tokenizer, writers: list[StreamWriter]) -> list[Stretch]:
    """Write the held-out text with the last of the `writers`, and the rest with the first."""
    passages, characters = corpus.passages("Tokenizing"), corpus.stats.characters
    marked = (
        hold_out(passages, characters)
        if len(writers) > 1 or keeps_cuts(characters)
        else ((False, passage) for passage in passages)
    )
    encoder = PassageEncoder(tokenizer)

    def encode(batch: list[tuple[bool, Passage]]) -> list[tuple[bool, Piece, int]]:
        ids, lengths, closes = encoder([passage for _, passage in batch])
        found, first, edges = [], 0, np.append(0, lengths.cumsum())
        for held, run in groupby(batch, itemgetter(0)):
            sizes = [len(text.encode()) for _, (text, _) in run]
            last = first + len(sizes)
            piece = Piece(ids[edges[first] : edges[last]], lengths[first:last], closes[first:last])
            found.append((held, piece, sum(sizes)))
            first = last
        return found

    pieces = chain.from_iterable(on_all_cores(encode, _batches(marked)))
    return [(held, writers[-held].write(piece), size) for held, piece, size in pieces]


def _batches(marked: Iterable[tuple[bool, Passage]]) -> Iterator[list[tuple[bool, Passage]]]:
    batch, size = [], 0
    for one in marked:
        batch.append(one)
        size += len(one[1][0])
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_PASSAGES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _copy(whole: Path, dtype: str, stretches: list[Stretch], files: Sequence[BinaryIO]) -> None:
    """Deal the ids of a whole stream out to a training and a validation file."""
    size = np.dtype(dtype).itemsize
    with whole.open("rb") as source:
        source.seek(size)
        for held, tokens, _ in stretches:
            files[held].write(source.read(tokens * size))

"""Store a corpus as one memory-mapped stream of ids: start, document, end, start, document, ...

Where one token both starts and ends a document, it stands between two documents only once.
"""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lmp.data.cache import Metadata, cached
from lmp.data.corpus import Corpus
from lmp.data.passages import Passage, hold_out
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.base import BatchEncoder
from lmp.errors import InputError

_BATCH_CHARACTERS = 4_000_000
_BATCH_PASSAGES = 50_000
_SCANNED_TOKENS = 2**24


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

    @cached_property
    def documents(self) -> np.ndarray:
        """Return where each document's own tokens begin and end, as [documents, 2]."""

        def index(folder: Path) -> Metadata:
            ids, parts = self.ids, range(0, len(self.ids), _SCANNED_TOKENS)
            found = [at + np.flatnonzero(ids[at : at + _SCANNED_TOKENS] == ids[0]) for at in parts]
            starts = np.concatenate(found)
            # One token may both end a document and start the next. Held-out text may lack its end.
            closed = ids[-1] == self.end_id
            ends = np.append(starts[1:] - (ids[0] != self.end_id), len(ids) - closed)
            np.save(folder / "edges.npy", np.stack((starts + 1, ends), 1)[starts < len(ids) - 1])
            return {}

        folder, _ = cached("documents", self.path.parts[-2:], index)
        return np.asarray(np.load(folder / "edges.npy", mmap_mode="r"))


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
    def encode(folder: Path) -> Metadata:
        encoder = tokenizer.batch_encoder()
        passages = corpus.passages("Tokenizing")
        marked = (
            hold_out(passages, corpus.stats.characters)
            if len(parts) > 1
            else ((False, passage) for passage in passages)
        )
        with ExitStack() as stack:
            files = [stack.enter_context((folder / f"{part}.bin").open("wb")) for part in parts]
            worker = stack.enter_context(ThreadPoolExecutor(1))
            writers = [_Writer(file, tokenizer, encoder, worker) for file in files]
            for held, passage in marked:
                writers[held].add(passage)
            return {part: writer.finish() for part, writer in zip(parts, writers, strict=True)}

    key = corpus.stats.text_sha256, tokenizer.fingerprint, parts
    folder, sizes = cached("tokens", key, encode)
    dtype, end = _dtype(tokenizer), tokenizer.end_id
    return [TokenStream(folder / f"{part}.bin", dtype, sizes[part], end) for part in parts]


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


class _Writer:
    """This collects passages. The `worker` encodes and writes one batch while the next is read."""

    def __init__(
        self, file: BinaryIO, tokenizer: Tokenizer, encode: BatchEncoder, worker: Executor
    ) -> None:
        self._worker = worker
        self._writing: Future[None] | None = None
        self._file, self._encode, self._dtype = file, encode, _dtype(tokenizer)
        self._start, self._end = tokenizer.start_id, tokenizer.end_id
        self._line_ends = tokenizer.settings.line_ends
        self._texts: list[str] = []
        # Each entry is the number of texts before a control token, and that token's id.
        self._controls = [(0, self._start)]
        self._bytes = self._waiting = 0
        self._ended = False

    def add(self, passage: Passage) -> None:
        if self._waiting >= _BATCH_CHARACTERS or len(self._texts) == _BATCH_PASSAGES:
            self._flush()
        if self._ended and self._start != self._end:
            self._controls.append((len(self._texts), self._start))
        text, self._ended = passage
        # Where line ends are words, the end token serves as the last one.
        self._texts.append(text.removesuffix("\n") if self._ended and self._line_ends else text)
        if self._ended:
            self._controls.append((len(self._texts), self._end))
        self._bytes += len(text.encode())
        self._waiting += len(text)

    def finish(self) -> int:
        """Write what is left, and return the size of all the text in bytes."""
        if self._texts:
            self._flush()
        self._wait()
        return self._bytes

    def _flush(self) -> None:
        self._wait()
        self._writing = self._worker.submit(self._write, self._texts, self._controls)
        self._texts, self._controls, self._waiting = [], [], 0

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, texts: list[str], controls: list[tuple[int, int]]) -> None:
        ids, ends = self._encode(texts)
        places, tokens = np.array(controls, int).reshape(-1, 2).T
        self._file.write(
            np.insert(ids.astype(self._dtype), np.append(0, ends)[places], tokens).data
        )

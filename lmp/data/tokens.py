"""A corpus as one memory-mapped stream of ids: start, document, end, start, document, end, ...

Where one token both starts and ends a document, it stands between two documents only once.
"""

import mmap
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lmp.data.cache import Facts, cached
from lmp.data.corpus import Corpus
from lmp.data.passages import Passage, hold_out
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError

_BATCH_CHARACTERS = 1_000_000
_MEMO_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class TokenStream:
    path: Path
    dtype: str
    bytes: int  # of the text that was encoded

    @cached_property
    def ids(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))

    @property
    def tokens(self) -> int:
        """How many there are to predict: all but the first."""
        return len(self.ids) - 1


def tokenize(corpus: Corpus, tokenizer: Tokenizer) -> TokenStream:
    return _streams(corpus, tokenizer, ["all"])[0]


def tokenize_holding_out(corpus: Corpus, tokenizer: Tokenizer) -> tuple[TokenStream, TokenStream]:
    """Training and validation streams."""
    train, valid = _streams(corpus, tokenizer, ["train", "valid"])
    if not valid.bytes:
        raise InputError(
            f"{corpus.label} has too little text ({corpus.survey.characters} characters in one "
            "piece) to hold some out for validation. Give a few more lines, or --valid."
        )
    return train, valid


def shared_share(valid: TokenStream, train: TokenStream) -> float:
    """The share of a few evenly spaced excerpts of `valid` that stand in `train` too."""

    def search(_: Path) -> Facts:
        inner = valid.ids[1:-1]
        starts = np.linspace(0, max(0, len(inner) - 64), 10, dtype=int)[1:-1]
        with train.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            found = [text.find(inner[start : start + 64].tobytes()) >= 0 for start in starts]
        return {"share": sum(found) / len(found)}

    return cached("overlaps", [stream.path.parts[-2:] for stream in (valid, train)], search)[1]["share"]


def _streams(corpus: Corpus, tokenizer: Tokenizer, parts: list[str]) -> list[TokenStream]:
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"

    def encode(folder: Path) -> Facts:
        pack = _Packer(tokenizer, dtype)
        passages = corpus.passages("Tokenizing")
        marked = (
            hold_out(passages, corpus.survey.characters)
            if len(parts) > 1
            else ((False, passage) for passage in passages)
        )
        with ExitStack() as stack:
            files = [stack.enter_context((folder / f"{part}.bin").open("wb")) for part in parts]
            writers = [_Writer(file, tokenizer, pack) for file in files]
            for held, passage in marked:
                writers[held].add(passage)
            return {part: writer.finish() for part, writer in zip(parts, writers, strict=True)}

    key = corpus.survey.text_sha256, tokenizer.fingerprint, parts
    folder, sizes = cached("tokens", key, encode)
    return [TokenStream(folder / f"{part}.bin", dtype, sizes[part]) for part in parts]


class _Packer:
    """Turns units of text and control ids into stored ids, remembering those it has seen."""

    def __init__(self, tokenizer: Tokenizer, dtype: str) -> None:
        self._tokenizer, self._dtype = tokenizer, np.dtype(dtype)
        self._memo: dict[str | int, bytes] = {}
        self._remembered = 0

    def __call__(self, units: list[str | int]) -> bytes:
        if not self._memo or self._remembered > _MEMO_CHARACTERS:
            controls = self._tokenizer.start_id, self._tokenizer.end_id
            self._memo = {token: np.array(token, self._dtype).tobytes() for token in controls}
            self._remembered = 0
        new = [unit for unit in set(units).difference(self._memo) if isinstance(unit, str)]
        for unit, ids in zip(new, self._tokenizer.encode_units(new), strict=True):
            self._memo[unit] = np.array(ids, self._dtype).tobytes()
            self._remembered += len(unit)
        return b"".join(map(self._memo.__getitem__, units))


class _Writer:
    def __init__(
        self, file: BinaryIO, tokenizer: Tokenizer, pack: Callable[[list[str | int]], bytes]
    ) -> None:
        self._file, self._tokenizer, self._pack = file, tokenizer, pack
        self._units: list[str | int] = [tokenizer.start_id]
        self._bytes = self._waiting = 0
        self._ended = False

    def add(self, passage: Passage) -> None:
        tokenizer = self._tokenizer
        if self._ended and tokenizer.start_id != tokenizer.end_id:
            self._units.append(tokenizer.start_id)
        text, self._ended = passage
        self._units += tokenizer.split(text)
        if self._ended:
            self._units.append(tokenizer.end_id)
        self._bytes += len(text.encode())
        self._waiting += len(text)
        if self._waiting >= _BATCH_CHARACTERS:
            self._flush()

    def finish(self) -> int:
        """Write what is left, and return the size of all the text in bytes."""
        self._flush()
        return self._bytes

    def _flush(self) -> None:
        self._file.write(self._pack(self._units))
        self._units, self._waiting = [], 0

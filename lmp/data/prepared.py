"""Train from the folders that `lmp prepare` wrote, in place and without reading them first."""

import gzip
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lmp import storage
from lmp.data.cache import is_checking_everything
from lmp.data.corpus import Corpus, CorpusStats
from lmp.data.joined import JoinedIds, JoinedStream
from lmp.data.manifest import TOKENIZER, Manifest, Shard, prepared_folder
from lmp.data.passages import held_out_size
from lmp.data.readers.compression import DAMAGE
from lmp.data.readers.files import PreparedSource
from lmp.data.readers.secrets import is_secret_name, without_keys
from lmp.data.tokenizers import Tokenizer, load_tokenizer
from lmp.data.tokens import TokenStream, id_type, tokenize, tokenize_holding_out
from lmp.errors import InputError
from lmp.settings import DataSettings
from lmp.terminal import log

_QUICKLY_SEARCHED_TOKENS = 2**24
Placed = tuple[Path, Shard]


def prepared_tokenizer(specs: Sequence[str]) -> Tokenizer | None:
    """Return the tokenizer of the first prepared folder among these DATA arguments, if any."""
    for folder in filter(None, map(prepared_folder, specs)):
        Manifest.read(folder)  # This refuses a folder that is unfinished.
        return load_tokenizer(folder / TOKENIZER)
    return None


def _opening(folder: Path, manifest: Manifest) -> str:
    """Return the start of the first document, without the secrets that the first release kept."""
    for shard in manifest.shards[:2]:  # That document begins a validation or a training shard.
        with suppress(*DAMAGE, ValueError, KeyError), gzip.open(shard.path(folder, "text")) as rows:
            row = json.loads(rows.readline())
            is_first = row["text"].startswith(manifest.opening)
            if is_first and is_secret_name(Path(row["source"]).name):
                return ""
    return without_keys(manifest.opening, lambda: None)


class PreparedCorpus(Corpus):
    """The manifests give this corpus its statistics, so it needs its text only for a tokenizer
    other than its own."""

    def __init__(self, folders: Sequence[Path], settings: DataSettings) -> None:
        manifests = [Manifest.read(folder) for folder in folders]
        self._found, self._settings = list(zip(folders, manifests, strict=True)), settings
        self._shards = [(folder, shard) for folder, own in self._found for shard in own.shards]
        super().__init__(self._text_sources(lambda shard: True), settings, limited=False)
        if is_checking_everything():
            for folder, shard in self._shards:
                _check(shard.path(folder, "ids"), shard.sha256["ids"])
                _check(shard.path(folder, "lengths"), shard.sha256["lengths"])

    @cached_property
    def stats(self) -> CorpusStats:
        shards = [shard for _, shard in self._shards]
        size = sum(shard.bytes for shard in shards)
        return CorpusStats(
            documents=sum(shard.documents for shard in shards),
            bytes=size,
            characters=size,
            alphabet=max(manifest.alphabet for _, manifest in self._found),
            text_sha256=storage.digest([(one.is_held_out, one.text_sha256) for one in shards]),
            opening=_opening(*self._found[0]),
            remarks=["prepared"],
            warnings=[],
            used_settings=[],
        )

    @property
    def vouches_for_split(self) -> bool:
        """Say whether a run starts at once, and trusts `lmp prepare` to have dropped the copies of
        the validation shards."""
        (_, manifest), *others = self._found
        is_large = sum(shard.tokens for shard in manifest.shards) > _QUICKLY_SEARCHED_TOKENS
        holds_out = any(shard.is_held_out for shard in manifest.shards)
        return is_large and holds_out and manifest.clean != "none" and not others

    def whole(self, tokenizer: Tokenizer, with_held_out: bool = True) -> TokenStream:
        """Return the documents as one stream."""

        def is_wanted(shard: Shard) -> bool:
            return with_held_out or not shard.is_held_out

        if self._needs_text(tokenizer):
            return tokenize(self._text(is_wanted), tokenizer)
        return ShardedStream.of([one for one in self._shards if is_wanted(one[1])], tokenizer)

    def split(self, tokenizer: Tokenizer) -> tuple[TokenStream, TokenStream]:
        """Return the training and the validation stream."""
        train, valid = ([p for p in self._shards if p[1].is_held_out == held] for held in (0, 1))
        if self._needs_text(tokenizer):
            text = self._text(lambda shard: not shard.is_held_out)
            if not valid:
                return tokenize_holding_out(text, tokenizer)
            held_out = self._text(lambda shard: shard.is_held_out)
            return tokenize(text, tokenizer), tokenize(held_out, tokenizer)
        if not valid:
            return ShardedStream.of(train, tokenizer).hold_out_end(tokenizer)
        return ShardedStream.of(train, tokenizer), ShardedStream.of(valid, tokenizer)

    def _needs_text(self, tokenizer: Tokenizer) -> bool:
        if all(manifest.tokenizer == tokenizer.fingerprint for _, manifest in self._found):
            return False
        log.info(f"{self.label} was prepared with another tokenizer, so its text is used.")
        return True

    def _text(self, wanted: Callable[[Shard], bool]) -> Corpus:
        return Corpus(self._text_sources(wanted), self._settings, limited=False)

    def _text_sources(self, wanted: Callable[[Shard], bool]) -> list[PreparedSource]:
        chosen = ((folder, [*filter(wanted, own.shards)]) for folder, own in self._found)
        return [PreparedSource(folder, shards) for folder, shards in chosen if shards]


@dataclass(frozen=True, eq=False)
class ShardedStream(JoinedStream):
    """This is a stream that is made of shards."""

    shards: list[Placed]
    start_id: int
    span: slice

    @classmethod
    def of(cls, shards: list[Placed], tokenizer: Tokenizer) -> "ShardedStream":
        dtype = id_type(tokenizer)
        for folder, shard in shards:
            path, size = shard.path(folder, "ids"), (shard.tokens + 1) * np.dtype(dtype).itemsize
            if not path.is_file() or path.stat().st_size != size:
                raise _damaged(path)
        name = Path(storage.digest([shard.sha256["ids"] for _, shard in shards]))
        size = sum(shard.bytes for _, shard in shards)
        return cls(name, dtype, size, tokenizer.end_id, shards, tokenizer.start_id, slice(None))

    @cached_property
    def ids(self) -> Any:
        # Each shard opens with the start token, which may be the last id of the one before.
        skips = [int(n > 0 and self.start_id == self.end_id) for n in range(len(self.shards))]
        sizes = (s.tokens + 1 - skip for (_, s), skip in zip(self.shards, skips, strict=True))
        edges = list(accumulate(sizes, initial=0))

        def part(number: int) -> np.ndarray:
            folder, shard = self.shards[number]
            whole = _mapped(shard.path(folder, "ids"), shard.sha256["ids"], self.dtype)
            return whole[skips[number] :]

        return JoinedIds(part, edges, range(edges[-1]))[self.span]

    @cached_property
    def documents(self) -> np.ndarray:
        files = ((s.path(folder, "lengths"), s.sha256["lengths"]) for folder, s in self.shards)
        lengths = np.concatenate([_mapped(*file, "<u4").astype(np.int64) for file in files])
        controls = 1 + (self.start_id != self.end_id)
        ends = (lengths + controls).cumsum() - controls + 1 - (self.span.start or 0)
        edges = np.stack((ends - lengths, ends), 1).clip(1, len(self.ids))
        return edges[edges[:, 0] < edges[:, 1]]

    @property
    def identity(self) -> list[object]:
        return [*super().identity, self.span.start, self.span.stop]

    def hold_out_end(self, tokenizer: Tokenizer) -> tuple[TokenStream, TokenStream]:
        """Split a corpus that has too few documents to hold out whole ones."""
        if self.tokens < 20:
            raise InputError(
                f"{self.shards[0][0]} has too little text to hold some out for validation. "
                "Prepare a few more lines, or give --valid."
            )
        cut = self.tokens - held_out_size(self.tokens)
        lengths = np.array([len(spelled) for spelled in tokenizer.token_bytes])
        size = max(1, int(lengths[self.read(cut + 1, self.tokens)].sum()))
        return (
            replace(self, bytes=self.bytes - size, span=slice(cut + 1)),
            replace(self, bytes=size, span=slice(cut, None)),
        )


@lru_cache(maxsize=128)  # Each mapping holds a file descriptor.
def _mapped(path: Path, sha256: str, dtype: str) -> np.ndarray:
    _check_once(path, sha256)
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _check(path: Path, sha256: str) -> None:
    if not path.is_file() or storage.file_sha256(path) != sha256:
        raise _damaged(path)


_check_once = cache(_check)


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged. Copy it again, or run the same lmp prepare command again."
    )

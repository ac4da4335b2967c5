"""Read one or more sources as a single stream of documents, and compute its statistics."""

import hashlib
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from pydantic_core import from_json, to_json

from lmp.data import passages
from lmp.data.cache import Metadata, cached
from lmp.data.passages import Passage
from lmp.data.readers import ReadStats, Source, open_source
from lmp.data.readers.source import counted
from lmp.errors import InputError
from lmp.settings import DataSettings
from lmp.terminal import human, log, progress

_ALPHABET_CHARACTERS = 1_000_000
_OPENING_CHARACTERS = 300
_DOWNLOAD, _BUFFER_BYTES = "download.jsonl", 2**20
_COMPARED_DOCUMENTS = 200_000
# Shorter documents, such as lines of dialogue, may well be equal without being copies.
_COPY_CHARACTERS = 100
_HTML = re.compile(
    r"\ufeff?(?>\s*(?:<\?xml.*?>|<!--.*?-->))*\s*<(?:!doctype html|html[\s>]|head>)", re.I | re.S
)


def is_html(text: str) -> bool:
    """Return whether `text` opens as a web page does."""
    return _HTML.match(text, 0, 4096) is not None


@dataclass(frozen=True)
class CorpusStats:
    documents: int
    bytes: int
    characters: int
    alphabet: int  # distinct characters near the start, a guide to the vocabulary size
    text_sha256: str
    opening: str  # the start of the first document
    remarks: list[str]
    warnings: list[str]
    used_settings: list[str] | None  # None if a limit left some files unread
    pages: int = 0  # documents that are HTML pages
    copies: int = 0  # exact copies among the first documents


class Corpus:
    def __init__(
        self, sources: Sequence[str | Source], settings: DataSettings, limited: bool = True
    ) -> None:
        self._sources = [open_source(s, settings) if isinstance(s, str) else s for s in sources]
        specs = [source if isinstance(source, str) else source.label for source in sources]
        self._limits = (settings.max_documents, settings.max_bytes) if limited else (None, None)
        self.specs = [source.spec for source in self._sources]
        self.label = specs[0] + (f" and {len(specs) - 1} more" if len(specs) > 1 else "")

    @property
    def stats(self) -> CorpusStats:
        return self._cached_stats[1]

    def describe(self) -> str:
        stats = self.stats
        documents = f"{stats.documents:,} document{'s' * (stats.documents != 1)}"
        facts = [f"{documents}, {human(stats.bytes, 'B')}", *stats.remarks]
        return f"{self.label}: {'; '.join(facts)}"

    def flaws(self) -> list[str]:
        """Return what `lmp prepare` would put right, as phrases such as "3 HTML pages"."""
        stats, unread = self.stats, [name for s in self._sources for name in s.unread_documents]
        found = [f"{counted(stats.pages, 'HTML page')}, read with the markup"] * (stats.pages > 0)
        if stats.copies >= 0.01 * min(stats.documents, _COMPARED_DOCUMENTS):
            found.append(counted(stats.copies, "repeated document"))
        if unread:
            names = ", ".join(unread[:5]) + " and more" * (len(unread) > 5)
            found.append(f"{counted(len(unread), 'file')} that only lmp prepare reads ({names})")
        return found

    def passages(self, title: str) -> Iterator[Passage]:
        """Yield the whole corpus as passages, with a progress bar called `title`."""
        total, done = self._cached_stats[1].characters, 0
        with progress(title, total) as report:
            for passage in self._read_again():
                yield passage
                done += len(passage[0])
                if done % 2**18 < len(passage[0]):
                    report(done, f"{done / total:.0%}")
        if done != total or self._key() != self._first_key:
            raise InputError(f"{self.label} changed while it was being read. Try again.")

    def sample(self, characters: int) -> Iterator[str]:
        """Yield about this many characters, sampled evenly from the corpus with a fixed seed."""
        share, draw = characters / self._cached_stats[1].characters, random.Random(0).random
        return (text for text, _ in self.passages("Sampling") if draw() < share)

    def documents(self) -> Iterator[str]:
        """Yield each document as one string. This is meant for short documents."""
        parts = []
        for text, ends in self._read_again():
            parts.append(text)
            if ends:
                yield "".join(parts)
                parts = []

    def first_documents(self, count: int, characters: int) -> list[str]:
        """Return the start of each of the first `count` documents."""
        documents = [""]
        for text, ends in self._read_again():
            documents[-1] = (documents[-1] + text)[:characters]
            if ends:
                documents.append("")
            if len(documents) > count:
                break
        return documents[:-1]

    def _read(self, read_stats: ReadStats) -> Iterator[Passage]:
        stream = passages.cut(chain.from_iterable(s.read(read_stats) for s in self._sources))
        return passages.limit(stream, *self._limits) if any(self._limits) else stream

    def _read_again(self) -> Iterator[Passage]:
        download = self._cached_stats[0] / _DOWNLOAD
        return _replay(download) if download.exists() else self._read(ReadStats())

    def _key(self) -> object:
        return [source.fingerprint() for source in self._sources], self._limits

    @cached_property
    def _first_key(self) -> object:
        return self._key()

    @cached_property
    def _cached_stats(self) -> tuple[Path, CorpusStats]:
        folder, metadata = cached("surveys", self._first_key, self._compute_stats)
        return folder, CorpusStats(**metadata)

    def _compute_stats(self, folder: Path) -> Metadata:
        read_stats, sha256, alphabet = ReadStats(), hashlib.sha256(), set[str]()
        documents = size = characters = pages = copies = 0
        seen, own_hash, own_start = set[int](), 0, 0
        opening, total = "", sum(source.size for source in self._sources)
        with ExitStack() as stack:
            stream = self._read(read_stats)
            is_remote = any(spec.startswith("hf:") for spec in self.specs)
            if is_remote and not any(self._limits):
                log.info(f"Downloading all of {self.label}. data.max_bytes sets a limit.")
            if is_remote or any(source.is_slow for source in self._sources):
                stream = _record(stream, folder / _DOWNLOAD)
            report = stack.enter_context(progress("Reading", total))
            for text, ends in stream:
                encoded = text.encode()
                # UTF-8 never uses this byte, so it tells "a", "b" from "ab".
                sha256.update(encoded + b"\xff" if ends else encoded)
                if characters < _ALPHABET_CHARACTERS:
                    alphabet.update(text)
                    opening = opening or text[:_OPENING_CHARACTERS]
                pages += characters == own_start and is_html(text)
                documents += ends
                size += len(encoded)
                characters += len(text)
                if documents <= _COMPARED_DOCUMENTS:
                    own_hash = hash((own_hash, text))
                    if ends and characters - own_start >= _COPY_CHARACTERS:
                        copies += own_hash in seen
                        seen.add(own_hash)
                if ends:
                    own_hash, own_start = 0, characters
                if size % 2**18 < len(encoded):
                    report(read_stats.position, human(size, "B"))
        if not documents:
            found = f" ({'; '.join(read_stats.remarks())})" if read_stats.remarks() else ""
            raise InputError(f"{self.label} holds no text{found}. Give at least a few lines.")
        counts = documents, size, characters, len(alphabet)
        is_cut_short = any(self._limits) and read_stats.position < total
        used = None if is_cut_short else sorted(read_stats.used)
        notes = read_stats.remarks(), read_stats.warnings, used
        return asdict(CorpusStats(*counts, sha256.hexdigest(), opening, *notes, pages, copies))


def _record(stream: Iterator[Passage], path: Path) -> Iterator[Passage]:
    """Copy the stream to `path` as it is read, so that text is downloaded only once."""
    with path.open("wb", _BUFFER_BYTES) as file:
        for passage in stream:
            file.write(to_json(passage) + b"\n")
            yield passage


def _replay(path: Path) -> Iterator[Passage]:
    with path.open("rb", _BUFFER_BYTES) as file:
        for line in file:
            text, ends = from_json(line)
            yield text, ends

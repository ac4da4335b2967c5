"""Parse the documents of one chunk, and note for each what is needed to keep or to drop it."""

import hashlib
import json
import re
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmp import storage
from lmp.child import Child, Died, Failed
from lmp.data.cache import checksums
from lmp.data.readers.secrets import PRIVATE_KEY, without_keys
from lmp.errors import InputError, MissingPackage
from lmp.preparing import chunks, filters
from lmp.preparing.chunks import BATCH, NOTE, TEXT, Note, Record
from lmp.preparing.ngrams import BINS, EMPTY, Words, groups
from lmp.preparing.parsers import PDF, is_debris, parse

# In a short text or a table of numbers, each word matters. Only an exact copy of it is dropped.
_FEWEST_WORDS, _MOST_NUMBERS = 25, 0.1
SUMMARY = np.dtype([("verdict", "u1"), ("bytes", "<u4"), ("hash", "<u8"), ("file", "<u4")])
_ARRAYS = ["summary.npy", "signatures.npy", "facts.npy"]
_HEADER = re.compile(rb'(?s)(?:\s*+(?:(?:#|//|--|;|%)[^\n]*+|/\*.*?\*/|""".*?"""|<!--.*?-->))++')
_ADDRESS_IN_CRAWL = re.compile(r"#[a-z]+:.*", re.DOTALL)


class Verdict(IntEnum):
    KEPT, NOTE, CONTAMINATION, QUALITY, REPETITION, LANGUAGE = range(6)
    EXACT_DUPLICATE, NEAR_DUPLICATE = range(6, 8)

    @property
    def reason(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Cleaning:
    level: str
    languages: tuple[str, ...]
    evaluation: Path | None
    """This file holds the n-grams of the evaluation sets, and is named by their checksum."""
    encoding: str | None
    keep_secrets: bool

    def result(self, chunk: Path) -> Path:
        """Return where the findings on `chunk` are kept."""
        return chunk.with_suffix(f".{self._key}.npz")

    @cached_property
    def _key(self) -> str:
        evaluation = self.evaluation and self.evaluation.name
        return storage.digest(self.level, self.languages, evaluation)[:12]


class Findings(NamedTuple):
    summary: np.ndarray
    signatures: np.ndarray
    notes: list[Note]
    files: list[str]
    """The summary of a record has the number of its file among these."""


def text_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def assess(chunk: Path, cleaning: Cleaning) -> None:
    records = chunks.load(chunk)
    if any(record.kind not in (TEXT, NOTE) for record in records):
        lacking = Counter[tuple[str, str]]()
        records = [parsed for record in records for parsed in _parsed(record, cleaning, lacking)]
        records += [Note(*key, number=count).record() for key, count in lacking.items()]
        with storage.staged(chunk) as aside:
            aside.write_bytes(chunks.pack(records))
    texts = [record.data if record.kind == TEXT else b"" for record in records]
    summary = np.zeros(len(texts), SUMMARY)
    summary["bytes"] = [*map(len, texts)]
    summary["hash"] = np.fromiter(map(text_hash, texts), "<u8", len(texts))
    files: dict[str, int] = {}
    names = (_ADDRESS_IN_CRAWL.sub("", record.source) for record in records)
    summary["file"] = [files.setdefault(name, len(files)) for name in names]
    signatures = np.full((len(texts), BINS * (cleaning.level != "none")), EMPTY, "<u2")
    for group in groups(texts) if cleaning.level != "none" or cleaning.evaluation else ():
        words = Words.of(texts[group])
        summary["verdict"][group] = _verdicts(texts[group], words, cleaning)
        if cleaning.level != "none":
            bodies = [*map(_without_header, texts[group])]
            words = words if bodies == texts[group] else Words.of(bodies)
            is_long = words.counts >= _FEWEST_WORDS
            is_table = words.numbers > _MOST_NUMBERS * words.counts
            signatures[group] = np.where((is_long & ~is_table)[:, None], words.signatures(), EMPTY)
    summary["verdict"][[record.kind == NOTE for record in records]] = Verdict.NOTE
    notes = [json.loads(record.data) for record in records if record.kind == NOTE]
    facts = {"notes": notes, "files": list(files), "chunk": storage.file_sha256(chunk)}
    encoded = np.frombuffer(json.dumps(facts).encode(), "u1")
    with storage.staged(cleaning.result(chunk)) as aside, aside.open("wb") as file:
        np.savez(file, summary=summary, signatures=signatures, facts=encoded)


def _without_header(text: bytes) -> bytes:
    """Leave out the comment that opens a source file, which may be most of many different ones."""
    header = _HEADER.match(text)
    return text[header.end() :] if header and b"\n" in header[0].strip() else text


def findings(chunk: Path, cleaning: Cleaning) -> Findings:
    with np.load(cleaning.result(chunk)) as stored:
        facts = json.loads(stored["facts"].tobytes())
        notes = [Note(*note) for note in facts["notes"]]
        return Findings(stored["summary"], stored["signatures"], notes, facts["files"])


def discard_damage(folder: Path, cleaning: Cleaning) -> None:
    """Delete the findings of a batch that are damaged, or all of it if a chunk is."""
    try:
        paths = chunks.chunks_in(folder)
        sums = checksums(str(folder), [str(path) for path in paths])
        for chunk, checksum in zip(paths, sums, strict=True):
            if _assessed_checksum(cleaning.result(chunk)) != checksum:
                storage.remove(cleaning.result(chunk))
                chunks.load(chunk)
    except (InputError, OSError):
        with storage.writing(folder):
            BATCH.remove(folder)


def _assessed_checksum(result: Path) -> str | None:
    """Return the checksum of the chunk that these findings are about, if they are sound."""
    try:
        with zipfile.ZipFile(result) as archive:
            if archive.testzip() or archive.namelist() != _ARRAYS:
                return None
        with np.load(result) as stored:
            return json.loads(stored["facts"].tobytes())["chunk"]
    except Exception:  # A damaged zip raises errors of many classes.
        return None


_PARSER = Child(seconds=120, memory_bytes=2 * 2**30)


def _parse_in_child(*arguments: Any) -> Any:
    # The first death may be no fault of the document: someone may have killed the process.
    for _ in range(2):
        with suppress(Died):
            return _PARSER.call(parse, *arguments)
    raise Failed(f"its parser crashed, or took more than {_PARSER.seconds} seconds")


def _parsed(record: Record, cleaning: Cleaning, lacking: Counter[tuple[str, str]]) -> list[Record]:
    """Return the text of a document, and count by its file the parts that the text lacks."""
    if record.kind in (TEXT, NOTE):
        return [record]
    source = record.source
    try:
        text, left_out = _parse_in_child(record.kind, record.data, cleaning.encoding)
    except Failed as problem:
        return [Note(source, "unreadable file", f"It cannot be parsed: {problem}.").record()]
    except ImportError as error:
        raise MissingPackage(
            f'Reading {source} failed: {error}. Install lmp\'s extra "prepare".'
        ) from error
    if not text.strip():
        detail = "It may be a scan, which needs OCR." if record.kind.startswith(PDF) else ""
        return [Note(source, "file without text", detail).record()]
    if is_debris(without_keys(text, lambda: None)):
        detail = "Its fonts name no characters, so it needs OCR." * record.kind.startswith(PDF)
        return [Note(source, "file of debris", detail or "Its text is no language.").record()]
    file = _ADDRESS_IN_CRAWL.sub("", source)
    lacking.update({(file, part): count for part, count in left_out.items()})
    found: list[Record] = []
    if not cleaning.keep_secrets:
        note = Note(source, PRIVATE_KEY, "It has a private key, which is left out.")
        text = without_keys(text, lambda: found.append(note.record()))
    if text.strip():
        found.append(Record(source, TEXT, text.encode(errors="replace")))
    return found


def _verdicts(texts: list[bytes], words: Words, cleaning: Cleaning) -> np.ndarray:
    verdicts = np.zeros(len(texts), "u1")
    if cleaning.level == "web":
        verdicts[filters.repetitive(words)] = Verdict.REPETITION
    if cleaning.evaluation:
        known = np.load(cleaning.evaluation, mmap_mode="r")
        verdicts[filters.contaminated(words, known)] = Verdict.CONTAMINATION
    for number in np.flatnonzero(verdicts == Verdict.KEPT) if cleaning.level == "web" else ():
        text = texts[number].decode()
        if filters.is_poor(text, words.counts[number]):
            verdicts[number] = Verdict.QUALITY
        elif filters.is_foreign(text, cleaning.languages):
            verdicts[number] = Verdict.LANGUAGE
    return verdicts

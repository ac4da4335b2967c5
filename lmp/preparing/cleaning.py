"""Parse the documents of one chunk, and note for each what is needed to keep or to drop it."""

import hashlib
import json
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from lmp import storage
from lmp.errors import MissingPackage
from lmp.preparing import chunks, filters
from lmp.preparing.chunks import NOTE, TEXT, Note, Record
from lmp.preparing.ngrams import BINS, EMPTY, Words, groups
from lmp.preparing.parsers import PDF, parse
from lmp.preparing.sandbox import Failed, Sandbox

# In a short text or a table of numbers, each word matters. Only an exact copy of it is dropped.
_FEWEST_WORDS, _MOST_NUMBERS = 25, 0.1
SUMMARY = np.dtype([("verdict", "u1"), ("bytes", "<u4"), ("hash", "<u8")])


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

    def result(self, chunk: Path) -> Path:
        """Return where the findings on `chunk` are kept."""
        return chunk.with_suffix(f".{self._key}.npz")

    @cached_property
    def _key(self) -> str:
        evaluation = self.evaluation and self.evaluation.name
        return storage.digest(self.level, self.languages, evaluation)[:12]


def assess(chunk: Path, cleaning: Cleaning) -> None:
    records = chunks.load(chunk)
    if any(record.kind not in (TEXT, NOTE) for record in records):
        records = [_parsed(record, cleaning.encoding) for record in records]
        with storage.staged(chunk) as aside:
            aside.write_bytes(chunks.pack(records))
    texts = [record.data if record.kind == TEXT else b"" for record in records]
    summary = np.zeros(len(texts), SUMMARY)
    summary["bytes"] = [*map(len, texts)]
    summary["hash"] = np.frombuffer(b"".join(hashlib.sha256(t).digest()[:8] for t in texts), "<u8")
    signatures = np.full((len(texts), BINS * (cleaning.level != "none")), EMPTY, "<u2")
    for group in groups(texts) if cleaning.level != "none" or cleaning.evaluation else ():
        words = Words.of(texts[group])
        summary["verdict"][group] = _verdicts(texts[group], words, cleaning)
        if cleaning.level != "none":
            is_long = words.counts >= _FEWEST_WORDS
            is_table = words.numbers > _MOST_NUMBERS * words.counts
            signatures[group] = np.where((is_long & ~is_table)[:, None], words.signatures(), EMPTY)
    summary["verdict"][[record.kind == NOTE for record in records]] = Verdict.NOTE
    notes = b"[%s]" % b",".join(record.data for record in records if record.kind == NOTE)
    with storage.staged(cleaning.result(chunk)) as aside, aside.open("wb") as file:
        np.savez(file, summary=summary, signatures=signatures, notes=np.frombuffer(notes, "u1"))


def findings(chunk: Path, cleaning: Cleaning) -> tuple[np.ndarray, np.ndarray, list[Note]]:
    """Return the summary and the signature of each record of an assessed chunk, and its notes."""
    with np.load(cleaning.result(chunk)) as stored:
        notes = [Note(*note) for note in json.loads(stored["notes"].tobytes())]
        return stored["summary"], stored["signatures"], notes


_sandbox = cache(Sandbox)


def _parsed(record: Record, encoding: str | None) -> Record:
    if record.kind in (TEXT, NOTE):
        return record
    try:
        text = _sandbox().call(parse, record.kind, record.data, encoding)
    except Failed as problem:
        return Note(record.source, "unreadable file", f"It cannot be parsed: {problem}.").record()
    except ImportError as error:
        raise MissingPackage(
            f'Reading {record.source} failed: {error}. Install lmp\'s extra "prepare".'
        ) from error
    if not text.strip():
        detail = "It may be a scan, which needs OCR." if record.kind.startswith(PDF) else ""
        return Note(record.source, "file without text", detail).record()
    return Record(record.source, TEXT, text.encode(errors="replace"))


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

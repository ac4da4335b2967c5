"""What every source of data offers, and the records and counts that its readers yield."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lmp.errors import InputError
from lmp.settings import DataSettings
from lmp.storage import digest

# A line or row number, and what it holds: a dict of fields, a bare string, or None if blank.
Record = tuple[int, Any]
# After "text" itself, the names that corpora most often give their text.
USUAL_NAMES = frozenset(
    {"text", "texts", "content", "contents", "raw_content", "body", "document", "documents"}
    | {"article", "story", "sentence", "passage", "code"}
)
_NUMBER_OR_DATE = re.compile(r"[-+$€£]?\d[\d\s.,:/+\-TZeE%]*(?:[AP]M)?")
# Raise this whenever the same files would give other documents, so that caches are rebuilt.
READER_VERSION = 1
# Some text, and whether it ends its document.
Fragment = tuple[str, bool]


class Table(NamedTuple):
    name: str
    unit: str
    """What the numbers of its records count: "line" or "row"."""
    records: Iterator[Record]


def folded(name: str) -> str:
    """`name` without what people vary when they type it: case, padding and word separators."""
    return "_".join(name.strip("\ufeff").casefold().replace("-", " ").split())


def is_number_or_date(value: str) -> bool:
    return len(value) < 40 and _NUMBER_OR_DATE.fullmatch(value.strip()) is not None


def word_count(value: str) -> float:
    """Roughly, from its start. Scripts from Thai onwards may have no spaces between words."""
    start = value[:200]
    unspaced = 0 if start.isascii() else sum(character >= "\u0e00" for character in start)
    return len(start.split()) + unspaced / 2


@dataclass
class ReadStats:
    files: int = 0
    position: int = 0
    """Stored bytes consumed, out of `Source.size`."""
    empty: int = 0
    repaired: int = 0
    """Halves of surrogate pairs, which UTF-8 cannot hold, that became U+FFFD."""
    titles: int = 0
    """Rows above the header of a table."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many files or folders of each kind, which is named in the singular."""
    fields: list[str] = field(default_factory=list)

    def skip(self, kind: str, count: int = 1) -> None:
        self.skipped[kind] = self.skipped.get(kind, 0) + count

    def remarks(self) -> list[str]:
        phrases = []
        if self.fields:
            names = ", ".join(f'"{name}"' for name in self.fields)
            phrases.append(f"field{'s' * (len(self.fields) > 1)} {names}")
        if self.empty:
            phrases.append(_counted(self.empty, "empty row"))
        if self.titles:
            phrases.append(f"{_counted(self.titles, 'row')} above the header")
        if self.repaired:
            phrases.append(f"{_counted(self.repaired, 'broken character')} replaced by U+FFFD")
        if self.skipped:
            kinds = sorted(self.skipped.items(), key=lambda item: (-item[1], item[0]))
            phrases.append("skipped " + ", ".join(_counted(n, kind) for kind, n in kinds))
        return phrases


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Source(ABC):
    spec: str
    """Opens the same data again, from any working directory."""
    size: int = 0
    """Stored bytes, or 0 if unknown."""
    settings: DataSettings

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.spec.removeprefix(f"{Path.cwd()}{os.sep}")

    def tables(self, stats: ReadStats, column: str | None) -> Iterator[Table]:
        """Its records with all their fields. The name of a `column` helps to find a header."""
        raise InputError(f"{self.label} is not a table. Give CSV, TSV, JSON Lines or Parquet.")

    @abstractmethod
    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        """Stream the documents, none of them blank, and keep `stats` up to date."""

    @abstractmethod
    def content(self) -> Any:
        """A JSON value that differs whenever the stored data does."""

    def fingerprint(self) -> str:
        """Equal fingerprints mean equal documents, wherever the data is kept."""
        reading = self.settings.field, self.settings.encoding, self.settings.document
        return digest(READER_VERSION, reading, self.content())

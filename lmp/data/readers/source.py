"""Define the interface of a data source, and the records and counts that readers produce."""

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

# A record is a line or row number with a dict of fields, a bare string, or None if it is blank.
Record = tuple[int, Any]
# These are the names that corpora most often give their text field.
USUAL_NAMES = frozenset(
    {"text", "texts", "content", "contents", "raw_content", "body", "document", "documents"}
    | {"article", "story", "sentence", "passage", "code"}
)
_NUMBER_OR_DATE = re.compile(r"[-+$€£]?\d[\d\s.,:/+\-TZeE%]*(?:[AP]M)?")
# Raise this whenever the same files would give other documents, so that caches are rebuilt.
READER_VERSION = 1
# A fragment is some text, and a flag that says whether it ends its document.
Fragment = tuple[str, bool]


class Table(NamedTuple):
    name: str
    unit: str
    """The records are numbered by this unit: "line" or "row"."""
    records: Iterator[Record]


def folded(name: str) -> str:
    """Normalise the case, padding and word separators of `name`, for loose matching."""
    return "_".join(name.strip("\ufeff").casefold().replace("-", " ").split())


def is_number_or_date(value: str) -> bool:
    return len(value) < 40 and _NUMBER_OR_DATE.fullmatch(value.strip()) is not None


def word_count(value: str) -> float:
    """Estimate the words in the first 200 characters. Scripts from Thai on may have no spaces."""
    start = value[:200]
    unspaced = 0 if start.isascii() else sum(character >= "\u0e00" for character in start)
    return len(start.split()) + unspaced / 2


@dataclass
class ReadStats:
    files: int = 0
    position: int = 0
    """This many bytes on disk have been read, out of `Source.size`."""
    empty: int = 0
    repaired: int = 0
    """This many lone surrogates, which UTF-8 cannot hold, were replaced with U+FFFD."""
    titles: int = 0
    """This many rows were skipped above the header of a table."""
    skipped: dict[str, int] = field(default_factory=dict)
    """This counts the skipped files or folders by kind, which is named in the singular."""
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
    """This DATA argument opens the same data again, from any working directory."""
    size: int = 0
    """This is the size on disk in bytes, or 0 if it is unknown."""
    settings: DataSettings

    @property
    def label(self) -> str:
        """Return the name of the source as messages show it."""
        return self.spec.removeprefix(f"{Path.cwd()}{os.sep}")

    def tables(self, stats: ReadStats, column: str | None) -> Iterator[Table]:
        """Yield the tables with all their fields. The name of a `column` helps to find a header."""
        raise InputError(f"{self.label} is not a table. Give CSV, TSV, JSON Lines or Parquet.")

    @abstractmethod
    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        """Stream the documents, none of them blank, and keep `stats` up to date."""

    @abstractmethod
    def content(self) -> Any:
        """Return a JSON value that differs whenever the stored data does."""

    def fingerprint(self) -> str:
        """Return a hash that is equal only for equal documents, wherever the data is kept."""
        reading = self.settings.field, self.settings.encoding, self.settings.document
        return digest(READER_VERSION, reading, self.content())

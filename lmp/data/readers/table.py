"""A table is the rows of one file, whatever its format. A few of them may be bad."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lmp.data.readers.secrets import mentions_key, row_without_keys
from lmp.data.readers.source import ReadStats, counted
from lmp.errors import InputError
from lmp.settings import DataSettings

# A record is a line or row number with a dict of fields, a bare string, a `BadRow`, or None if
# it is blank.
Record = tuple[int, Any]
# These are the names that corpora most often give their text field.
USUAL_NAMES = frozenset(
    {"text", "texts", "content", "contents", "raw_content", "body", "document", "documents"}
    | {"article", "story", "sentence", "passage", "code"}
)
_NUMBER_OR_DATE = re.compile(r"[-+$€£]?\d[\d\s.,:/+\-TZeE%]*(?:[AP]M)?")
_MOST_BAD_SHARE = 0.05
_NAMED_ROWS = 3


class BadRow(Exception):
    """A row cannot be used. The message says why, as in "has 3 cells"."""


@dataclass
class Table:
    name: str
    unit: str
    """The records are numbered by this unit: "line" or "row"."""
    read: Callable[[ReadStats, list[str] | None], Iterator[Record]]
    """This reads the records from the start. If it is given keys, it may leave out the others."""
    settings: DataSettings
    stats: ReadStats
    features: Callable[[], Mapping[str, Any]] = dict
    """This returns the types of the columns, if the `datasets` library has stored them."""
    whole: dict[str, Any] | None = None
    """If the file is one JSON object, this is it."""
    _bad: int = 0
    _problems: list[str] = field(default_factory=list)

    def preview(self) -> Iterator[Any]:
        """Yield the readable rows without counting anything."""
        rows = (row for _, row in self.read(ReadStats(), None))
        return (row for row in rows if row is not None and type(row) is not BadRow)

    def rows(self, keys: list[str] | None = None) -> Iterator[Record]:
        """Yield the readable rows. At the end, report the bad ones, or refuse if they are many."""
        count, drops_keys = 0, not self.settings.keep_secrets
        for number, row in self.read(self.stats, keys):
            if row is None:
                self.stats.skipped["blank line"] += 1
                continue
            count += 1
            if type(row) is BadRow:
                self.reject(number, row)
            elif drops_keys and mentions_key(row):
                yield number, row_without_keys(row, partial(self.stats.count_key, self.name))
            else:
                yield number, row
        if self._bad > _MOST_BAD_SHARE * count and not self.settings.skip_bad:
            heading = f"{self.name} has {counted(self._bad, 'bad row')} in {count:,}, too many:"
            remedy = "Repair them, or leave them out with --set data.skip_bad=true."
            raise InputError("\n  ".join([heading, *self._problems, remedy]))

    def reject(self, number: int, problem: BadRow) -> None:
        """Count a row as bad. The first few are named to the user."""
        self._bad += 1
        self.stats.skipped["bad row"] += 1
        if self._bad <= _NAMED_ROWS:
            self._problems.append(f"{self.place(number)} {problem}.")
        if self.stats.skipped["bad row"] <= _NAMED_ROWS:
            self.stats.warnings.append(f"{self._problems[-1]} It is left out.")

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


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

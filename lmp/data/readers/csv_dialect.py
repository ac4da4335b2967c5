"""Detect the delimiter, title rows and header of a CSV or TSV file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lmp.data.readers.source import USUAL_NAMES, folded, is_number_or_date, word_count

_DELIMITERS = ",\t;|"
# A table of one column has no separator. UTF-8 cannot hold this one, so no text contains it.
_NO_DELIMITER = "\ud800"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_SAMPLED_ROWS = 200
_MOST_TITLE_ROWS = 30
_MOST_NAME_WORDS = 3


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: list[str]
    """Each column has a distinct name. A column without one is named by its number."""
    width: int
    """This counts the columns up to the last one that has a name."""
    start: int
    """This many lines come before the first record."""
    titles: int = 0
    header: list[str] | None = None
    header_is_quoted: bool = False
    padded: bool = False
    """If true, a space follows each delimiter."""

    def split(self, line: str) -> list[str]:
        cells = line.split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def split_rows(lines: Iterable[str], delimiter: str, padded: bool, strict: bool) -> Any:
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=padded, strict=strict)


def find_dialect(head: list[str], usual: str, wanted: str | None) -> Dialect:
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    delimiters = [hint[1]] if hint else [usual, *_DELIMITERS.replace(usual, "")]
    tables = {d: _sample(head, d)[bool(hint) :] for d in [*delimiters, _NO_DELIMITER]}
    if not any(tables.values()):
        return Dialect(usual, ["1"], 1, 0)

    # A row that names the text column is the header. Failing that, the shape must tell.
    known = [{folded(wanted)}] if wanted and not wanted.isdigit() else [{"text"}, USUAL_NAMES]
    for names in known:
        headers = {d: row for d, rows in tables.items() if (row := _naming(rows, names))}
        if headers:
            delimiter = min(headers, key=lambda d: (headers[d].start, -len(headers[d].cells)))
            return _with_header(head, delimiter, tables[delimiter], headers[delimiter])

    delimiter = max(tables, key=lambda d: _regularity(tables[d], d, usual))
    rows = tables[delimiter]
    filled = Counter(row.filled for row in rows).most_common(1)[0][0]
    first = next(row for row in rows if row.filled + _has_index(row, rows) >= filled)
    if _could_be_header(first) and not _recurs(first, rows):
        return _with_header(head, delimiter, rows, first)
    width = _usual_width(rows)
    return Dialect(delimiter, _names([""] * width), width, bool(hint))


def _sample(head: list[str], delimiter: str) -> list[_Row]:
    """Return the first rows that are not blank."""
    reader = split_rows(head, delimiter, padded=True, strict=False)
    rows: list[_Row] = []
    start = 0
    with suppress(csv.Error):  # The full read will report it, with its line.
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(_Row(start, reader.line_num, cells))
            start = reader.line_num
            if len(rows) == _SAMPLED_ROWS:
                break
    return rows


def _naming(rows: list[_Row], names: Iterable[str]) -> _Row | None:
    """Return the first row with a cell in `names`, unless it comes after the table has begun."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if any(len(cell) < 200 and folded(cell) in names for cell in row.cells):
            if row.filled == 1 and _is_title(row, rows[index + 1 :]):
                continue
            is_first = all(above.filled < max(2, row.filled) for above in rows[:index])
            return row if is_first or ("text" in names and _could_be_header(row)) else None
    return None


def _is_title(row: _Row, below: list[_Row]) -> bool:
    """Return whether `row` is a title such as "Content", which has a wider header below it."""
    return (
        bool(below)
        and below[0].filled > 1
        and _could_be_header(below[0])
        and (all(len(other.cells) == len(below[0].cells) for other in below))
    )


def _regularity(rows: list[_Row], delimiter: str, usual: str) -> float:
    """Score `delimiter` by the fraction of rows of equal width. No delimiter scores 0.5."""
    if delimiter == _NO_DELIMITER:
        return 0.5 if rows else -1
    if not rows or (width := _usual_width(rows)) == 1:
        return 0
    alike = [row for row in rows if len(row.cells) == width]
    return len(alike) / len(rows) + 0.01 * (delimiter == usual) + 0.1 * _could_be_header(alike[0])


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _has_index(row: _Row, rows: list[_Row]) -> bool:
    """Return whether `row` starts with the unnamed index column that pandas writes."""
    return not row.cells[0].strip() and len(row.cells) == _usual_width(rows)


def _could_be_header(row: _Row) -> bool:
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    if cells == [str(number) for number in range(len(cells))]:  # pandas numbers unnamed columns.
        return True
    return not any(
        is_number_or_date(cell) or word_count(cell) > _MOST_NAME_WORDS or cell[-1] in ".!。"
        for cell in cells
    )


def _recurs(first: _Row, rows: list[_Row]) -> bool:
    """Return whether a cell of `first` recurs in its column, as labels do and names do not."""
    others = (row for row in rows if row.start > first.start and row.cells != first.cells)
    pairs = (pair for row in others for pair in zip(first.cells, row.cells, strict=False))
    # pandas numbers the columns that have no name.
    return any(above == below and above.strip() and not above.isdigit() for above, below in pairs)


def _with_header(head: list[str], delimiter: str, rows: list[_Row], header: _Row) -> Dialect:
    line = head[header.start]
    cells = header.cells
    width = max(index for index, cell in enumerate(cells, 1) if cell.strip())
    return Dialect(
        delimiter if len(cells) > 1 else _NO_DELIMITER,
        _names(cells[:width]),
        width,
        start=header.end,
        titles=rows.index(header),
        header=cells,
        header_is_quoted='"' in line,
        padded=0 < line.count(delimiter) == line.count(delimiter + " "),
    )


def _names(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, 1):
        name = cell.strip() or str(number)
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return list(names)

"""Read CSV and TSV as records. Cells stay text: no types or missing values are inferred.

The sniffers of CleverCSV and DuckDB misread a table of one column, so the dialect is found here.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple

from lmp.data.readers import limits
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import (
    USUAL_NAMES,
    BadRow,
    Record,
    folded,
    is_number_or_date,
    word_count,
)

# A table of one column has no separator. UTF-8 cannot hold this one, so no text contains it.
_NO_DELIMITER = "\ud800"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_TOTALS = re.compile(r"(grand_)?totals?:?|sum:?")
_ENCLOSED = re.compile(r'"(?:[^"]++|"")*+"')
_ROW_NAME = re.compile(r'"\d+"[,;\t|]')
_HEAD_LINES, _HEAD_CHARACTERS = 2000, 2**20
_MOST_TITLE_ROWS = 30
# The first lines settle how quotes are read if the other way leaves this many more rows ragged.
_CLEAR_MARGIN = 20


class Row(NamedTuple):
    start: int
    """This many lines come before the row."""
    end: int
    cells: list[str]
    """A row that cannot be parsed has no cells."""


class Delimited:
    """This finds the delimiter and the header of a file, and then reads its rows."""

    def __init__(self, reopen: Callable[[ReadStats], Iterator[str]], usual: str, named: list[str]):
        """`reopen` yields the lines. `usual` is the suffix's delimiter, and `named` are columns."""
        csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
        self._reopen, self._head = reopen, _head(self._lines(reopen(ReadStats())))
        hint = _EXCEL_HINT.fullmatch(self._head[0]) if self._head else None
        delimiters = [*(hint[1] if hint else f"{usual},\t;|"), _NO_DELIMITER]
        tables = {d: _sample(self._head, d)[bool(hint) :] for d in dict.fromkeys(delimiters)}
        names = {folded(name) for name in named if not name.isdigit()} or USUAL_NAMES
        if headers := {d: row for d, rows in tables.items() if (row := _naming(rows, names))}:
            self._delimiter = min(headers, key=lambda d: (headers[d].start, -len(headers[d].cells)))
        else:
            self._delimiter = max(tables, key=lambda d: _regularity(tables[d], d, usual))
        rows = tables[self._delimiter]
        header = headers.get(self._delimiter) or _first_if_header(rows)
        self._header = header.cells if header else []
        below = [row for row in rows if header and row.start > header.start]
        # R's `write.table` quotes each row's number, and leaves that column out of the header.
        is_short = all(len(row.cells) == len(self._header) + 1 and row.cells[-1] for row in below)
        is_numbered = all(_ROW_NAME.match(self._head[row.start]) for row in below)
        if self._header[1:] and below[1:] and is_short and is_numbered:
            self._header = ["", *self._header]
        self._start, self._titles = (header.end, rows.index(header)) if header else (bool(hint), 0)
        self._names = _names(self._header, _usual_width(rows))
        self._header_line = line = self._head[header.start] if header else ""
        self._delimiter = _NO_DELIMITER if len(self._header) == 1 else self._delimiter
        self._padded = 0 < line.count(self._delimiter) == line.count(f"{self._delimiter} ")

    @property
    def may_be_sentences(self) -> bool:
        """Say whether the commas may be those of prose, and not the edges of cells."""
        lines = [line for line in self._head if line.strip()]
        is_bare = not self._header and self._delimiter == ","
        return is_bare and all(line.count(",") == line.count(", ") > 0 for line in lines)

    def records(self, stats: ReadStats, _: object = None) -> Iterator[Record]:
        stats.skipped["title row"] += self._titles
        names, width, totals = self._names, len(self._names), None
        for start, end, cells in self._rows(stats):
            if totals and any(cells):  # Only the last row can be the totals.
                yield totals
                totals = None
            record = start + 1, dict(zip(names, cells, strict=False))
            if not cells:
                problem = BadRow('has a stray quote. In a quoted cell, write each quote as ""')
                yield from ((line + 1, problem) for line in range(start, end))
            elif len(cells) > width and any(map(str.strip, cells[width:])):
                advice = f"Put double quotes around text that contains {self._delimiter!r}"
                yield start + 1, BadRow(f"has {len(cells)} cells, and not {width}. {advice}")
            elif not any(cells):
                yield start + 1, None
            elif len(cells) > 1 and len(cells[0]) < 20 and _is_totals(*cells):
                totals = record
            elif width > 1 and cells[0] in self._header and sorted(cells) == sorted(self._header):
                names = _names(cells, width)  # Joined files repeat their header, in any order.
            else:
                yield record
        stats.skipped["totals row"] += bool(totals)

    def _lines(self, lines: Iterator[str]) -> Iterator[str]:
        """Leave out a Markdown code fence that was copied with the table."""
        first = next(lines, "")
        is_fenced = re.fullmatch(r"```\w* *", first)
        return chain([""], takewhile("```".__ne__, lines)) if is_fenced else chain([first], lines)

    def _body(self, stats: ReadStats) -> Iterator[str]:
        return islice(self._lines(self._reopen(stats)), self._start, None)

    def _rows(self, stats: ReadStats) -> Iterator[Row]:
        body, quotes_are_text = self._body(stats), False
        for start, line in enumerate(body, self._start):
            if '"' in line and not quotes_are_text:
                if self._quotes_enclose_cells():
                    yield from _parsed(chain([line], body), self._delimiter, self._padded, start)
                    return
                quotes_are_text = True
            yield Row(start, start + 1, self._split(line))

    def _split(self, line: str) -> list[str]:
        cells = line.split(self._delimiter)
        return [cell.lstrip(" ") for cell in cells] if self._padded else cells

    def _quotes_enclose_cells(self) -> bool:
        """Take the reading of quotes, as marks or as text, that leaves fewer rows ragged."""
        for lines in (lambda: self._head[self._start :], lambda: self._body(ReadStats())):
            quoted = (row.cells for row in _parsed(lines(), self._delimiter, self._padded))
            # In CSV, unlike in TSV, a cell that is wholly in quotes speaks for their being marks.
            plain = ([] if self._is_quoted_csv(c) else c for c in map(self._split, lines()))
            margin = self._ragged(plain) - self._ragged(quoted)
            if abs(margin) > _CLEAR_MARGIN:
                break
        if margin or self._delimiter != "\t" or '"' in self._header_line:
            return margin >= 0 or '"' in self._header_line
        # Many TSV files know no quoting, and the programs that do seldom quote without need.
        rows, enclosed, is_needed = 0, 0, False
        for cells in map(self._split, filter(None, self._body(ReadStats()))):
            rows += 1
            for cell in (cell for cell in cells if '"' in cell):
                if not _ENCLOSED.fullmatch(cell):
                    return False
                enclosed, is_needed = enclosed + 1, is_needed or '"' in cell[1:-1] or "," in cell
        return is_needed or enclosed >= rows > 1

    def _is_quoted_csv(self, cells: list[str]) -> bool:
        return self._delimiter in ",;|" and any(map(_ENCLOSED.fullmatch, cells))

    def _ragged(self, rows: Iterable[list[str]]) -> int:
        width = len(self._names)
        return sum(not c or (any(c) and (len(c) < width or any(c[width:]))) for c in rows)


def _parsed(lines: Iterable[str], delimiter: str, padded: bool, first: int = 0) -> Iterator[Row]:
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        start = first + reader.line_num
        try:
            cells = next(reader) or [""]
        except StopIteration:
            return
        except csv.Error:
            cells = []
        yield Row(start, first + reader.line_num, cells)


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    return head


def _sample(head: list[str], delimiter: str) -> list[Row]:
    """Return the first rows that are not blank. The quotes of a broken row are taken as text."""
    rows = (
        row if row.cells else Row(row.start, row.start + 1, head[row.start].split(delimiter))
        for row in _parsed(head, delimiter, padded=True)
    )
    return list(islice(filter(_filled, rows), 200))


def _naming(rows: list[Row], names: Collection[str]) -> Row | None:
    """Return the first row with a cell in `names`, unless it comes after the table has begun."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        named = [n for n, cell in enumerate(row.cells) if len(cell) < 200 and folded(cell) in names]
        above, below = rows[:index], rows[index + 1 :]
        # A title such as "Content" has a wider header below it.
        is_title = _filled(row) == 1 and below and _filled(below[0]) > 1
        is_title = (
            is_title and _could_be_header(below[0]) and len({len(r.cells) for r in below}) == 1
        )
        if not named or is_title:
            continue
        if all(_filled(title) < max(2, _filled(row)) for title in above):
            return None if _recurs(row, rows) and not _could_be_header(row) else row
        column = [other.cells[named[0]] for other in below if len(other.cells) > named[0]]
        heads_text = 2 * len(set(column)) > len(column) and _could_be_header(row)
        return row if heads_text and not any(_recurs(title, rows) for title in above) else None
    return None


def _first_if_header(rows: list[Row]) -> Row | None:
    """Return the first full row, which follows any titles, if it looks like names."""
    full = max(Counter(map(_filled, rows)).most_common(1), default=(0, 0))[0]
    for row in rows:
        # pandas leaves its index column without a name.
        has_index = not row.cells[0].strip() and len(row.cells) == _usual_width(rows)
        if _filled(row) + has_index >= full:
            return row if _could_be_header(row) and not _recurs(row, rows) else None
    return None


def _regularity(rows: list[Row], delimiter: str, usual: str) -> float:
    """Score `delimiter` by the fraction of rows of equal width. No delimiter scores 0.5."""
    if (width := _usual_width(rows)) == 1:
        return 0.5 * (delimiter == _NO_DELIMITER)
    alike = [row for row in rows if len(row.cells) == width]
    return len(alike) / len(rows) + 0.01 * (delimiter == usual) + 0.1 * _could_be_header(alike[0])


def _filled(row: Row) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _could_be_header(row: Row) -> bool:
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    if cells == [str(number) for number in range(len(cells))]:  # pandas numbers unnamed columns.
        return True
    return not any(is_number_or_date(c) or word_count(c) > 3 or c[-1] in ".!。" for c in cells)


def _recurs(first: Row, rows: list[Row]) -> bool:
    """Return whether a cell of `first` recurs in its column, as labels do and names do not."""
    others = (row for row in rows if row.start > first.start and row.cells != first.cells)
    pairs = (pair for row in others for pair in zip(first.cells, row.cells, strict=False))
    return any(above == below and above.strip() and not above.isdigit() for above, below in pairs)


def _names(header: list[str], usual_width: int) -> list[str]:
    """Give each column a distinct name. A column without one is named by its number."""
    width = max((n for n, cell in enumerate(header, 1) if cell.strip()), default=usual_width)
    names: list[str] = []
    for number, cell in enumerate(header[:width] or [""] * width, 1):
        name = cell.strip() or str(number)
        names.append(f"{name}_{number}" if name in names else name)
    return names


def _is_totals(name: str, *sums: str) -> bool:
    return bool(_TOTALS.fullmatch(folded(name))) and all(map(is_number_or_date, filter(None, sums)))

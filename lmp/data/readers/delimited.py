"""Read CSV and TSV as records. Cells stay text: no types or missing values are inferred."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from lmp.data.readers import limits
from lmp.data.readers.csv_dialect import Dialect, find_dialect, split_rows
from lmp.data.readers.decoding import lines
from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats, Record, folded, is_number_or_date
from lmp.errors import InputError

_WINDOW_LINES = 2000
_WINDOW_CHARACTERS = 2**20
_TOTALS = {"total", "totals", "grand_total", "sum"}
_ENCLOSED = re.compile(r'"(?:[^"]++|"")*+"')

# A row is the number of the line where it begins, and its cells.
Row = tuple[int, list[str]]


def records(
    chunks: Iterable[str], file: File, wanted: str | None, stats: ReadStats
) -> Iterator[Record]:
    """Yield each row as a dict by column name. The name `wanted` helps to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
    rest = lines(chunks, file)
    head = _window(rest)
    dialect = find_dialect(head, "\t" if file.format == "tsv" else ",", wanted)
    stats.titles += dialect.titles
    names, width = dialect.names, len(dialect.names)
    body = chain(islice(head, dialect.start, None), rest)
    for number, cells in _without_totals(_rows(body, dialect, file), stats):
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{file.name}, line {number} has {len(cells)} cells where the table has {width}. "
                f"Put double quotes around text that contains {dialect.delimiter!r}."
            )
        if not any(cells):
            yield number, None
        elif width == 1 or cells != dialect.header:  # Joined files repeat their header.
            yield number, dict(zip(names, cells, strict=False))


def _without_totals(rows: Iterator[Row], stats: ReadStats) -> Iterator[Row]:
    """Leave out a last row that is the word "Total" and numbers, as spreadsheets add."""
    held = None
    for row in rows:
        cells = row[1]
        if held and any(cells):
            yield held
            held = None
        if len(cells) > 1 and len(cells[0]) < 20 and _is_totals(*cells):
            held = row
        else:
            yield row
    if held:
        stats.skip("totals row")


def _is_totals(name: str, *sums: str) -> bool:
    return folded(name).rstrip(":") in _TOTALS and all(map(is_number_or_date, filter(None, sums)))


def _rows(body: Iterator[str], dialect: Dialect, file: File) -> Iterator[Row]:
    """Yield the rows. A file's first quotes decide whether quotes enclose cells or are text."""
    numbered = enumerate(body, dialect.start + 1)
    for number, line in numbered:
        if '"' in line:
            window = [line, *_window(body)]
            body = chain(window, body)
            if _encloses_cells(window, dialect):
                yield from _quoted_rows(body, number, dialect, file)
            else:
                yield from enumerate(map(dialect.split, body), number)
            return
        yield number, dialect.split(line)


def _quoted_rows(body: Iterator[str], first: int, dialect: Dialect, file: File) -> Iterator[Row]:
    reader = split_rows(body, dialect.delimiter, dialect.padded, strict=True)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.record_too_long(f"{file.name}, line {number}") from error
        raise InputError(
            f"{file.name}, line {number} has a stray quote or line end ({error}). Put double "
            'quotes around the cell, and write each quote inside it twice ("").'
        ) from error


def _encloses_cells(window: list[str], dialect: Dialect) -> bool:
    filled = [dialect.split(line) for line in window if line.strip()]
    width = len(dialect.names)
    if any(len(cells) < dialect.width or any(cells[width:]) for cells in filled):
        # Read as mere text, quotes leave the table ragged. That is fine if none begins a cell.
        return dialect.delimiter != "\t" or any(c.startswith('"') for row in filled for c in row)
    if dialect.header_is_quoted:
        return True
    if width == 1:
        return _is_well_quoted("\n".join(window), dialect.delimiter)
    if dialect.delimiter != "\t":
        return _is_valid_csv(window, dialect)
    # Each line is a whole row, so a quote that is not closed within its cell is text.
    cells = [cell for row in filled for cell in row if '"' in cell]
    enclosed = [cell for cell in cells if _ENCLOSED.fullmatch(cell)]
    # Many TSV files know no quoting, and the writers that do seldom quote without need.
    needed = len(cells) >= len(filled) > 1 or any('"' in c[1:-1] or "," in c for c in cells)
    return needed and len(enclosed) == len(cells)


def _is_valid_csv(window: list[str], dialect: Dialect) -> bool:
    reader = split_rows(window, dialect.delimiter, dialect.padded, strict=True)
    try:
        return all(len(cells) >= dialect.width for cells in reader if "".join(cells).strip())
    except csv.Error:
        return False


def _is_well_quoted(text: str, delimiter: str) -> bool:
    """Return whether, in a single column, each cell that opens with a quote ends with its match."""
    openings = re.finditer(r'^"(?:[^"]++|"")*+(?:"(.*)|\Z)', text, re.MULTILINE)
    return not any((match[1] or "").strip(delimiter) for match in openings)


def _window(source: Iterator[str]) -> list[str]:
    window, size = [], 0
    for line in source:
        window.append(line)
        size += len(line)
        if len(window) == _WINDOW_LINES or size > _WINDOW_CHARACTERS:
            break
    return window

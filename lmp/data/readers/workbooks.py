"""Read the sheets of an Excel workbook as tables, with headers and totals found as in CSV."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from functools import partial
from typing import Any

from lmp.data.readers.delimited import Delimited
from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import Record, folded
from lmp.errors import InputError

_UNZIPPED_BYTES = 2**30


def records(file: File, named: list[str], stats: ReadStats, _: object = None) -> Iterator[Record]:
    """Yield the rows of each sheet that is shown. A formula gives its last result."""
    tables = [Delimited(partial(_reopened, lines), ",", named) for lines in _sheets(file, stats)]
    for table, is_notes in zip(tables, _are_notes(tables), strict=True):
        if is_notes:
            stats.skipped["sheet without the table"] += 1
        else:
            yield from table.records(stats)


def _are_notes(tables: list[Delimited]) -> list[bool]:
    """A sheet such as "Read me" shares no column with the longest one."""
    rows = [[row for _, row in table.records(ReadStats()) if type(row) is dict] for table in tables]
    columns = [{folded(name) for row in own[:1] for name in row} for own in rows]
    main = columns[rows.index(max(rows, key=len))] if rows else set()
    return [main.isdisjoint(own) and len(tables) > 1 for own in columns]


def _reopened(lines: list[str], _: ReadStats) -> Iterator[str]:
    return iter(lines)


def _sheets(file: File, stats: ReadStats) -> Iterator[list[str]]:
    import openpyxl

    try:
        with file.open() as stored, warnings.catch_warnings(action="ignore"):
            if sum(part.file_size for part in zipfile.ZipFile(stored).infolist()) > _UNZIPPED_BYTES:
                raise ValueError("it unpacks to more than 1 GB, which is the limit")
            sheets = openpyxl.load_workbook(stored, read_only=True, data_only=True).worksheets
            shown = [_as_csv(sheet) for sheet in sheets if sheet.sheet_state == "visible"]
    except Exception as error:  # The library's errors share no narrower class.
        raise InputError(
            f"{file.name} cannot be read as a workbook ({error}). Save it again, without a "
            "password, as .xlsx or .csv."
        ) from error
    stats.skipped["hidden sheet"] += len(sheets) - len(shown)
    return filter(None, shown)


def _as_csv(sheet: Any) -> list[str]:
    sheet.reset_dimensions()  # Some programs record a wrong size.
    rows = [[*map(_shown, row)] for row in sheet.iter_rows()]
    width = max((n for row in rows for n, cell in enumerate(row, 1) if cell), default=0)
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([*row, *[""] * width][:width] for row in rows if width)
    return text.getvalue().split("\n")[:-1]


def _shown(cell: Any) -> str:
    """An error, such as #N/A, is an empty cell."""
    value, form = None if cell.data_type == "e" else cell.value, cell.number_format or ""
    if type(value) in (int, float) and (percent := re.fullmatch(r"0\.?(0*)%", form)):
        return f"{value:.{len(percent[1])}%}"
    if type(value) is int and re.fullmatch("00+", form):
        return f"{value:0{len(form)}}"
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("_x000D_", "")

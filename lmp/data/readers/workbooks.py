"""Read the sheets of an Excel workbook as tables, with headers and totals found as in CSV."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from functools import partial
from typing import Any

from lmp.data.readers.delimited import Delimited
from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import Record
from lmp.errors import InputError

_UNZIPPED_BYTES = 2**30


def records(file: File, named: list[str], stats: ReadStats, _: object = None) -> Iterator[Record]:
    """Yield the rows of each sheet that is shown. A formula gives its last result."""
    for lines in _sheets(file, stats):
        yield from Delimited(partial(_reopened, lines), ",", named).records(stats)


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
    rows = [[*map(_shown, row)] for row in sheet.iter_rows(values_only=True)]
    width = max((n for row in rows for n, cell in enumerate(row, 1) if cell), default=0)
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([*row, *[""] * width][:width] for row in rows if width)
    return text.getvalue().split("\n")[:-1]


def _shown(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("_x000D_", "")

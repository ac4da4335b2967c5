"""Print results on standard output."""

import json
import re
import sys
from typing import Any

from lmp.terminal import printable


def show(text: str, end: str = "\n") -> None:
    """Print `text`, escaping control characters if standard output is a terminal."""
    try:
        print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)
    except OSError as error:
        error.filename = "standard output"
        raise


def show_json(value: Any) -> None:
    show(json.dumps(value))


def show_key_values(values: dict[str, Any]) -> None:
    width = max(map(len, values))
    for key, value in values.items():
        show(printable(f"{key:<{width}}  {spelled(value)}"))


def spelled(value: Any) -> str:
    return {float: "{:.4f}", int: "{:,}"}.get(type(value), "{}").format(value)


def show_table(rows: list[list[str]], text_columns: int) -> None:
    """Print a table with the first `text_columns` aligned left and the rest aligned right."""
    from rich.cells import cell_len

    rows = [[printable(re.sub("[\t\n]", " ", cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        pairs = enumerate(zip(row, gaps, strict=True))
        cells = (cell + gap if i < text_columns else gap + cell for i, (cell, gap) in pairs)
        show("  ".join(cells).rstrip())

"""Read the list or the object that one cell of a CSV file spells."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_ARRAY_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++""")
_BARE_ARRAY = re.compile(rf"\[(?:\s*+(?:{_ARRAY_ITEM.pattern}))++\]")
_NESTED_ARRAY = re.compile(r"(?<=: )array\((\[.*?\])(?:,\s+dtype=[^)]+)?\)", re.DOTALL)


def parsed(cell: Any) -> Any:
    """Return the list or object that a cell of a CSV file spells, as JSON, Python or NumPy does."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # `datasets` and pandas save NumPy's arrays, which have no commas unless nested.
            if _BARE_ARRAY.fullmatch(cell):
                return [ast.literal_eval(item) for item in _ARRAY_ITEM.findall(cell)]
            plain, arrays = _NESTED_ARRAY.subn(r"\1", cell)
            if repr(value := ast.literal_eval(plain)) == cell or arrays:
                return value
    return cell

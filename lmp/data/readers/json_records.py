"""Read JSON Lines and JSON files as records. Either may have the other's suffix.

Python's `json` parses each record. Streaming parsers such as ijson are stricter than it is, and
refuse the NaN and the halves of emoji that Python itself writes.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from lmp.data.readers import limits
from lmp.data.readers.decoding import lines
from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import USUAL_NAMES, BadRow, Record, folded
from lmp.errors import InputError

# The decoder is not strict, so that it accepts a literal tab inside a string.
_decode = json.JSONDecoder(strict=False).raw_decode
# Files that were joined end to end have byte-order marks between records.
_PADDING = " \t\r\n\ufeff\x1e,"
_SKIP = re.compile(f"(?:[{_PADDING}]++|(?://|```).*+(?:\n|\\Z))*+")
_OPENS_DOCUMENT = re.compile(rf"{_SKIP.pattern}(\[\s*[{{\]\n]|\{{[ \t]*\n)")
_OPENS_OBJECT = re.compile(rf"{_SKIP.pattern}\{{")
# Comments, numbers and the captions beside an array are all shorter than this.
_SHORT = 1000


class JsonFile:
    def __init__(
        self, reopen: Callable[[ReadStats], Iterator[str]], file: File, wanted: str
    ) -> None:
        """`reopen` yields the text. Of several arrays, the field `wanted` may name one."""
        self._reopen = reopen
        self._file = file
        self._wanted = wanted
        head = next(reopen(ReadStats()), "")
        self._has_lines = file.format != "json" and not _OPENS_DOCUMENT.match(head)
        self.whole: dict[str, Any] | None = None
        """A file that is one object is held in memory. All others are read record by record."""
        if not self._has_lines and _OPENS_OBJECT.match(head):
            (_, first), *more = islice(_values(reopen(ReadStats()), file), 2)
            self.whole = None if more else first
        self.unit = "line" if self.whole is None else "record"

    def records(self, stats: ReadStats, _: object = None) -> Iterator[Record]:
        if self.whole is None:
            read = _line_records if self._has_lines else _values
            return read(self._reopen(stats), self._file)
        key = _wrapped_array(self.whole, self._file, self._wanted, stats)
        if key is None:
            return enumerate(_unwrapped(self.whole), 1)
        is_named = self._wanted.startswith(f"{key}.")
        rows = map(_with_fields, self.whole[key])
        return enumerate(({key: row} if is_named else row for row in rows), 1)


def _line_records(chunks: Iterator[str], file: File) -> Iterator[Record]:
    for number, line in enumerate(lines(chunks, file), 1):
        if not (line := line.strip(_PADDING)):
            yield number, None
        while line and not line.startswith(("//", "#", "```")):
            try:
                value, end = _decode(line)
                # Files may have been joined without a line end.
                if (line := line[end:].lstrip(_PADDING)) and line[0] != "{":
                    raise ValueError("extra data")
            except (ValueError, RecursionError) as error:
                value, line = BadRow(_problem(error)), ""
            yield number, _with_fields(value)


def _values(chunks: Iterator[str], file: File) -> Iterator[Record]:
    """Yield each value of the file with its line. An outermost array stands for its items."""
    text, line, in_array, left_over = "", 1, False, 0
    for chunk in chain(chunks, [None]):
        text += chunk or ""
        is_last = chunk is None
        # Doubling keeps the repeated attempts at one long value linear in its length.
        if not is_last and len(text) < min(2 * left_over, limits.JSON_CHARACTERS):
            continue
        done, safe_end = 0, len(text) if is_last else len(text) - _SHORT
        while (start := _SKIP.match(text, done).end()) < safe_end:  # type: ignore[union-attr]
            first_line = line + text.count("\n", done, start)
            if text[start] == ("]" if in_array else "["):
                in_array, done, line = not in_array, start + 1, first_line
                continue
            try:
                value, done = _decode(text, start)
            except (ValueError, RecursionError) as error:
                place = getattr(error, "pos", start)
                if not is_last and (place > safe_end or "Unterminated" in str(error)):
                    break
                raise _refusal(file, first_line + text.count("\n", start, place), error) from error
            yield first_line, _with_fields(value)
            line = first_line + text.count("\n", start, done)
        text = text[done:]
        if (left_over := len(text)) > limits.JSON_CHARACTERS:
            raise limits.record_too_long(f"{file.name}, line {line}", limits.JSON_CHARACTERS)
    if in_array:
        raise _refusal(file, line, ValueError("the file is cut short"))


def _refusal(file: File, line: int, error: Exception) -> InputError:
    return InputError(f"{file.name}, line {line} {_problem(error)}. Repair it.")


def _wrapped_array(whole: dict[str, Any], file: File, wanted: str, stats: ReadStats) -> str | None:
    """Return the key of the array that holds the records, or None if the object wraps none."""
    texts = {key: value for key, value in whole.items() if isinstance(value, str)}
    if any(folded(key) in USUAL_NAMES or len(text) > _SHORT for key, text in texts.items()):
        return None
    firsts = {key: value[0] for key, value in whole.items() if type(value) is list and value}
    arrays = {key: first for key, first in firsts.items() if type(first) is dict}
    keys = (
        [key for key in arrays if wanted.startswith(f"{key}.")]
        or [key for key in arrays if {wanted, *USUAL_NAMES} & {*map(folded, arrays[key])}]
        or list(arrays)
    )
    if len(keys) > 1:
        names = ", ".join(f"{key}.{name}" for key in keys for name in arrays[key])
        raise InputError(
            f"{file.name} holds several arrays of records, with the fields {names}. "
            "Choose the text with --set data.field=ARRAY.FIELD."
        )
    stats.warnings += [f'"{k}" in {file.name} is left out.' for k in arrays if k not in keys]
    return keys[0] if keys else None


def _unwrapped(whole: dict[str, Any]) -> list[Any]:
    """Return the records in a file's only object, which may be the one record itself."""
    match whole:
        case {"columns": list(names), "data": list(rows)} if all(type(r) is list for r in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]  # pandas "split"
    values = list(whole.values())
    lengths = {len(v) if type(v) is list else 0 for v in values}
    if values[1:] and len(lengths) == 1 and min(lengths) > 1 and USUAL_NAMES & {*whole}:
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(v, dict) and v and v.keys() == values[0].keys() for v in values):
        if all(key.isdigit() for key in values[0]):  # This is how pandas saves by default.
            return [{name: column[row] for name, column in whole.items()} for row in values[0]]
        if len(values) > 1:
            return values
    return [whole]


def _with_fields(value: Any) -> Any:
    """Turn a record that is an array into a dict whose keys are column numbers."""
    return {str(n): item for n, item in enumerate(value, 1)} if type(value) is list else value


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "is nested too deeply"
    reason = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
    return f"is not valid JSON ({reason[0].lower()}{reason[1:]})"

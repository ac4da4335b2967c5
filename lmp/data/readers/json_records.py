"""Stream JSON Lines and JSON files as records. Either may have the other's suffix.

Python's `json` parses each record. Streaming parsers such as ijson are stricter than it is, and
refuse the NaN and the halves of emoji that Python itself writes.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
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
# Comments, numbers and the captions beside an array are all shorter than this.
_SHORT = 1000


class JsonFile:
    def __init__(
        self, reopen: Callable[[ReadStats], Iterator[str]], file: File, wanted: str
    ) -> None:
        """`reopen` yields the text. Of several arrays, the field `wanted` may name one."""
        self._reopen, self._file, self._wanted = reopen, file, wanted

    def records(self, stats: ReadStats, _: object = None) -> Iterator[Record]:
        chunks = self._reopen(stats)
        head = next(chunks, "")
        chunks = chain([head], chunks)
        if self._file.format != "json" and not _OPENS_DOCUMENT.match(head):
            return _line_records(chunks, self._file)
        parser = _Parser(chunks, self._file)
        if parser.peek() != "{" or self._outline is None:
            return parser.records()
        if (key := _wrapped_array(self._outline, self._file, self._wanted, stats)) is None:
            return ((1, row) for row in _unwrapped(parser.value()))
        for name in parser.members():
            if name == key:
                break
            parser.abridged()
        is_named = self._wanted.startswith(f"{key}.")
        return ((line, {key: row} if is_named else row) for line, row in parser.array())

    @cached_property
    def _outline(self) -> dict[str, Any] | None:
        """This is the file's only object with its arrays abridged, or None if more follow it."""
        parser = _Parser(self._reopen(ReadStats()), self._file)
        members = {key: parser.abridged() for key in parser.members()}
        return None if parser.peek() else members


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


class _Parser:
    """This follows the outer brackets of a JSON file, and leaves what is inside to `json`."""

    def __init__(self, chunks: Iterator[str], file: File) -> None:
        self._chunks, self._file = chunks, file
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        while opening := self.peek():
            yield from self.array() if opening == "[" else [(self._line, self.value())]

    def abridged(self) -> Any:
        """Read the next value. Of an array, keep only the first item."""
        if self.peek() != "[":
            return self.value()
        items = (self.value() for _ in self._items("]"))
        first = next(items, None)
        size = sum(len(str(item)) for item in items if not isinstance(item, dict))
        # An array that is too long for one record can only be the list of the records.
        return [{"text": first} if size > limits.RECORD_CHARACTERS // 2 else first]

    def members(self) -> Iterator[str]:
        """Yield each key of an object. The caller then reads its value."""
        for _ in self._items("}"):
            key = self.value()
            if self.peek() != ":":
                raise self._refusal(ValueError("a colon is missing"))
            self._advance(self._at + 1)
            yield key

    def array(self) -> Iterator[Record]:
        return ((self._line, _with_fields(self.value())) for _ in self._items("]"))

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                length = len(self._text) - self._at
                is_cut = len(self._text) - getattr(error, "pos", 0) < 16 or "Unterm" in str(error)
                if is_cut and length > limits.RECORD_CHARACTERS:
                    raise limits.record_too_long(f"{self._file.name}, line {self._line}") from error
                # Doubling keeps the repeated attempts linear in the record's length.
                if not (is_cut and self._read(min(length, limits.RECORD_CHARACTERS - length) + 1)):
                    raise self._refusal(error) from error
            else:
                self._advance(end)
                return value

    def peek(self) -> str:
        """Skip padding and comments, and return the next character, or "" if there is none."""
        while True:
            end = _SKIP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - end > _SHORT or not self._read(end - self._at + 1):
                self._advance(end)
                return self._text[end : end + 1]

    def _items(self, closing: str) -> Iterator[None]:
        """Yield once at the start of each item between the next bracket and `closing`."""
        self.peek()
        self._advance(self._at + 1)
        while (mark := self.peek()) != closing:
            if not mark:
                raise self._refusal(ValueError("the file is cut short"))
            yield
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read(self, wanted: int) -> bool:
        """Buffer at least `wanted` more characters. Return False if the file has none left."""
        added = ""
        while len(added) < wanted and (chunk := next(self._chunks, None)) is not None:
            added += chunk
        if added:
            self._text, self._at = self._text[self._at :] + added, 0
        return bool(added)

    def _refusal(self, error: Exception) -> InputError:
        self._advance(getattr(error, "pos", self._at))
        return InputError(f"{self._file.name}, line {self._line} {_problem(error)}. Repair it.")


def _wrapped_array(
    outline: dict[str, Any], file: File, wanted: str, stats: ReadStats
) -> str | None:
    """Return the key of the array that holds the records, or None if the object wraps none."""
    texts = {key: value for key, value in outline.items() if isinstance(value, str)}
    if any(folded(key) in USUAL_NAMES or len(text) > _SHORT for key, text in texts.items()):
        return None
    arrays = {key: v[0] for key, v in outline.items() if type(v) is list and type(v[0]) is dict}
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

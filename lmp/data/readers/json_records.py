"""Stream JSON Lines and JSON files as records. Either may have the other's suffix."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lmp.data.readers import limits
from lmp.data.readers.decoding import lines
from lmp.data.readers.listing import File
from lmp.data.readers.source import USUAL_NAMES, Record, folded
from lmp.errors import InputError

# The decoder is not strict, so that it accepts a literal tab inside a string.
_decode = json.JSONDecoder(strict=False).raw_decode
# Files that were joined end to end have byte-order marks between records.
_PADDING = " \t\r\n\ufeff\x1e"
_SKIP_PADDING = re.compile(f"(?:[{_PADDING}]++|//.*+\n)*+")
_OPENS_DOCUMENT = re.compile(rf"{_SKIP_PADDING.pattern}(\[\s*[{{\]\n]|\{{[ \t]*\n)")
# An array inside the outermost object is streamed if it is longer than this.
_WRAPPED_CHARACTERS = 2**22
# A parser that stops this near the end of its input may only have met half of a word or escape.
_LONGEST_TOKEN = 16
_LONGEST_CAPTION = 1000
_TOO_LONG: Any = object()


def records(chunks: Iterator[str], file: File) -> Iterator[Record]:
    head = next(chunks, "")
    chunks = chain([head], chunks)
    if file.format == "jsonl" and not _OPENS_DOCUMENT.match(head):
        return _line_records(chunks, file)
    return _Parser(chunks, file).records()


def _line_records(chunks: Iterator[str], file: File) -> Iterator[Record]:
    for number, line in enumerate(lines(chunks, file), 1):
        line = line.strip(_PADDING)
        end = 0
        if line.startswith(("//", "#")):
            continue
        if not line:
            yield number, None
        while end < len(line):
            try:
                value, end = _decode(line, end)
            except (ValueError, RecursionError) as error:
                raise _refusal(error, f"{file.name}, line {number}") from error
            if end > 2 * limits.NESTING and _is_too_deep(value):
                raise limits.nested_too_deeply(f"{file.name}, line {number}")
            if end < len(line):  # A trailing comma, or files joined without a line end.
                line, end = line[end:].lstrip(_PADDING + ","), 0
                if line[:1] not in ("", "{"):
                    raise _refusal(ValueError("Extra data"), f"{file.name}, line {number}")
            yield number, _with_fields(value)


class _Parser:
    """This streaming parser handles the outer brackets, and leaves each record to `json`."""

    def __init__(self, chunks: Iterator[str], file: File) -> None:
        self._chunks, self._file = chunks, file
        self._text, self._at, self._line = "", 0, 1
        self._consumed = 0

    def records(self) -> Iterator[Record]:
        if self._peek() == "{":
            yield from self._first_object()
        while opening := self._peek():
            if opening == "[":
                yield from self._array()
            elif opening == ",":
                self._advance(self._at + 1)
            else:
                yield self._line, self._value()

    def _first_object(self) -> Iterator[Record]:
        """Yield the records of the first object, which is one record or a wrapper of them all."""
        line, start = self._line, self._consumed
        members: dict[str, Any] = {}
        streamed = None
        for _ in self._items("}"):
            if self._peek() != '"':
                raise self._expected("a name in double quotes")
            key = self._value()
            self._take(":")
            value = self._value(_WRAPPED_CHARACTERS if self._peek() == "[" else None)
            if value is not _TOO_LONG:
                members[key] = value
            elif streamed is None:
                streamed = key
                yield from self._array()
                start = self._consumed
            else:
                raise InputError(
                    f'{self._file.name} holds two long arrays, "{streamed}" and "{key}". '
                    "Save the one to read as a file of its own."
                )
            if self._consumed - start > limits.RECORD_CHARACTERS:
                raise limits.record_too_long(f"{self._file.name}, line {line}")
        if streamed is None:
            for value in [members] if self._peek() else _unwrapped(members):
                yield line, value

    def _array(self) -> Iterator[Record]:
        for _ in self._items("]"):
            yield self._line, _with_fields(self._value())

    def _items(self, closing: str) -> Iterator[None]:
        """Yield once at the start of each item between the current bracket and `closing`."""
        self._advance(self._at + 1)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._take(",")
        self._take(closing)

    def _value(self, max_length: int | None = None) -> Any:
        """Parse the next value. Past `max_length`, consume nothing and return `_TOO_LONG`."""
        while True:
            length = len(self._text) - self._at
            try:
                value, end = _decode(self._text, self._at)
                # A number at the end of the text may go on in the next chunk.
                if len(self._text) - end > _LONGEST_TOKEN or not self._read(1):
                    break
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos <= _LONGEST_TOKEN
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not near_end and not error.msg.startswith("Unterminated"):
                    raise _refusal(error, self._place(line)) from error
                if max_length and length > max_length:
                    return _TOO_LONG
                if length > limits.RECORD_CHARACTERS:
                    raise limits.record_too_long(self._place()) from error
                # Doubling keeps the repeated attempts linear in the record's length.
                if not self._read(min(length, limits.RECORD_CHARACTERS - length) + 1):
                    raise _refusal(error, self._place(line)) from error
            except (ValueError, RecursionError) as error:
                raise _refusal(error, self._place()) from error
        if end - self._at > 2 * limits.NESTING and _is_too_deep(value):
            raise limits.nested_too_deeply(self._place())
        self._advance(end)
        return value

    def _peek(self) -> str:
        """Skip padding and comments, and return the next character, or "" if there is none."""
        while True:
            if padding := _SKIP_PADDING.match(self._text, self._at):
                self._advance(padding.end())
            # What looks like the end of the padding may be a comment whose end has yet to come.
            if len(self._text) - self._at > _LONGEST_CAPTION or not self._read(1):
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._expected(f"'{mark}'")
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._consumed += to - self._at
        self._at = to

    def _read(self, wanted: int) -> bool:
        """Buffer at least `wanted` more characters. Return False if the file has none left."""
        parts, added = [], 0
        while added < wanted and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        if added:
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0
        return added > 0

    def _expected(self, what: str) -> InputError:
        problem = f"Expecting {what}" if self._peek() else "the file is cut short"
        return _refusal(ValueError(problem), self._place())

    def _place(self, line: int | None = None) -> str:
        return f"{self._file.name}, line {line or self._line}"


def _unwrapped(whole: dict[str, Any]) -> list[Any]:
    """Return the records in a file's only object, which may be the one record itself."""
    match whole:
        case {"columns": list(names), "data": list(rows)} if all(type(r) is list for r in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]  # pandas "split"
    values = list(whole.values())
    if values and all(isinstance(v, dict) and v and v.keys() == values[0].keys() for v in values):
        by_column = all(key.isdigit() for key in values[0])  # How pandas saves by default.
        if by_column:
            return [{name: column[row] for name, column in whole.items()} for row in values[0]]
        if len(values) > 1:
            return values
    arrays = [v for v in values if isinstance(v, list) and any(isinstance(i, dict) for i in v)]
    has_text = any(
        isinstance(value, str) and (folded(key) in USUAL_NAMES or len(value) > _LONGEST_CAPTION)
        for key, value in whole.items()
    )
    return arrays[0] if len(arrays) == 1 and not has_text else [whole]


def _with_fields(value: Any) -> Any:
    """Turn a record that is an array into a dict whose keys are column numbers."""
    if type(value) is list:
        return {str(number): item for number, item in enumerate(value, 1)}
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING + 1):
        nested = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nested:
            return False
        level = list(chain.from_iterable(nested))
    return True


def _refusal(error: Exception, place: str) -> InputError:
    if isinstance(error, RecursionError):
        return limits.nested_too_deeply(place)
    problem = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
    problem = problem.removesuffix(" at").removesuffix(" starting")
    return InputError(
        f"{place} is not valid JSON ({problem[0].lower()}{problem[1:]}). Repair or remove it."
    )

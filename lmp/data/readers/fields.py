"""Turn records into documents: find the field that holds the text, and take it from each."""

import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import chain
from statistics import fmean
from typing import Any

from lmp.data.readers import limits
from lmp.data.readers.decoding import unix_line_ends
from lmp.data.readers.plain import fragments
from lmp.data.readers.source import (
    USUAL_NAMES,
    Fragment,
    ReadStats,
    Record,
    folded,
    is_number_or_date,
    word_count,
)
from lmp.errors import InputError

# A field is the path of keys to a value. A list on the path stands for each of its items.
Field = tuple[str, ...]

_SAMPLED_RECORDS = 200
_SAMPLED_CHARACTERS = 2**22
_SAMPLED_DEPTH = 8
_PROSE_WORDS = 3
_LISTED_FIELDS = 20
NOT_TEXT = re.compile(r"(.*_)?(id|uuid|key|url|uri|link|path|file|filename|hash|label|lang|split)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoText(InputError):
    """No field of the records could be text, as in a file of measurements or settings."""


class Sample:
    """This holds the first records of a table, from which its text field is chosen."""

    def __init__(self, records: Iterator[Record]) -> None:
        self.count = 0
        self._strings: dict[Field, list[str]] = {}
        self._size = 0
        head = []
        for record in records:
            head.append(record)
            self._size += 1
            if record[1] is not None:
                self.count += 1
                self._collect(record[1], ())
            if self.count == _SAMPLED_RECORDS or self._size > _SAMPLED_CHARACTERS:
                break
        self.records = chain(head, records)

    def choose(self, wanted: str | None, name: str, by_name: bool = False) -> Field:
        """Return the text field of the table `name`. With `by_name`, only field names count."""
        fields = [field for field in self._strings if field]
        if not fields:
            return ()  # Bare strings, or no records.
        texts = [f for f in fields if not all(map(is_number_or_date, self._strings[f]))]
        texts.sort(key=lambda field: -sum(map(len, self._strings[field])))
        matches = _named(fields, wanted or "text", nested=wanted is not None)
        if not matches and wanted is None:
            matches = self._evident(texts, by_name)
        if len(matches) == 1:
            return matches[0]

        found = ", ".join(map(_dotted, fields[:_LISTED_FIELDS]))
        found += ", ..." * (len(fields) > _LISTED_FIELDS)
        problem = f'{name} has {"more than one" if matches else "no"} field "{wanted or "text"}"'
        best = shlex.quote(_dotted((matches or texts or fields)[0]))
        error = NoText if by_name or not texts else InputError
        raise error(f"{problem} (found: {found}). Choose one with --set data.field={best}.")

    def _evident(self, longest_first: list[Field], by_name: bool) -> list[Field]:
        """Return the field with the most text, if it has a usual name or is the only candidate."""
        texts = [field for field in longest_first if not NOT_TEXT.fullmatch(folded(field[-1]))]
        if texts and folded(texts[0][-1]) in USUAL_NAMES:
            return [field for field in texts if field[-1] == texts[0][-1]]
        if by_name:
            return []
        prose = [f for f in texts if fmean(map(word_count, self._strings[f])) >= _PROSE_WORDS]
        candidates = prose or texts
        return candidates if candidates == texts[:1] else []

    def _collect(self, value: Any, field: Field, depth: int = 0) -> None:
        if isinstance(value, dict) and value and depth < _SAMPLED_DEPTH:
            for key, item in value.items():
                self._collect(item, (*field, key), depth + 1)
        elif isinstance(value, list) and value and depth < _SAMPLED_DEPTH:
            for item in value[:_SAMPLED_RECORDS]:
                self._collect(item, field, depth + 1)
        else:
            strings = self._strings.setdefault(field, [])
            self._size += len(value) if isinstance(value, str | bytes) else 1
            if isinstance(value, str) and value.strip():
                strings.append(value)


def documents(
    records: Iterable[Record], field: Field, place: str, stats: ReadStats
) -> Iterator[Fragment]:
    """Yield a document for each value of `field`. Errors name `place` and the record's number."""
    if field and _dotted(field) not in stats.fields:
        stats.fields.append(_dotted(field))
    key = field[0] if len(field) == 1 else None
    for number, record in records:
        value = record.get(key) if type(record) is dict else record
        try:
            texts = (value,) if type(value) is str else list(_texts(record, field)) or [""]
        except ValueError as error:
            raise InputError(
                f'{place} {number}: "{_dotted(field) or "the record"}" holds {error}, not text. '
                "Repair it, or choose another field with --set data.field=NAME."
            ) from error
        for text in texts:
            if not text or text.isspace():
                stats.empty += 1
                continue
            if len(text) > limits.RECORD_CHARACTERS:
                raise limits.record_too_long(f"{place} {number}")
            text = unix_line_ends(text if text.isascii() else encodable(text, stats))
            if len(text) <= limits.FRAGMENT_CHARACTERS:
                yield text, True
            else:
                yield from fragments(text, True)


def _texts(value: Any, field: Field) -> Iterator[str]:
    """Yield the texts at `field`, with "" for a missing one. Raise ValueError for other values."""
    match value:
        case str():
            yield value
        case list():
            for item in value:
                yield from _texts(item, field)
        case dict() if field:
            key = field[0]
            if key not in value:
                key = next((other for other in value if folded(other) == folded(key)), key)
            yield from _texts(value.get(key), field[1:])
        case _ if value is None or value != value:  # pandas writes NaN for a missing text.
            yield ""
        case int() | float() if not field and not isinstance(value, bool):
            yield str(value)  # A spreadsheet has taken the text "1984" for a number.
        case bytes():
            try:
                yield value.decode()
            except UnicodeDecodeError as error:
                raise ValueError("binary data") from error
        case _:
            raise ValueError("an object" if isinstance(value, dict) else f"the value {value}")


def encodable(text: str, stats: ReadStats) -> str:
    """Replace lone surrogates with U+FFFD. Scraped JSON is often cut in the middle of an emoji."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        stats.repaired += count
    return text


def _named(fields: list[Field], name: str, nested: bool) -> list[Field]:
    """Return the fields called `name`: exact matches, else loose ones, else nested ones."""
    return (
        [field for field in fields if _dotted(field) == name]
        or [field for field in fields if folded(_dotted(field)) == folded(name)]
        or [field for field in fields if nested and folded(field[-1]) == folded(name)]
    )


def _dotted(field: Field) -> str:
    return ".".join(field)

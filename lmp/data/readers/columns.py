"""Choose the columns of a table, in the same way for every task and format.

What the user names rules. Otherwise the task offers lists of candidates, first by the names and
layouts that the field has agreed on, and then by content. The first list that is not empty must
have exactly one column, or the table is refused.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from lmp.data.readers.decoding import unix_line_ends
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import BadRow, Table, folded, is_number_or_date, word_count
from lmp.errors import InputError

PROSE_WORDS = 3
_FIRST_ROWS = 200
# A run that reads only the start of its data must not wait for a pass over all of it.
_ROWS_UNDER_A_LIMIT = 20_000
_COUNTED_VALUES = 5000
_MOST_CATEGORIES = 50
_SHOWN_COLUMNS = 20
_NOT_TEXT = re.compile(r"(.*_)?(id|uuid|key|url|uri|link|path|file|filename|hash|label|lang|split)")
_CODE = re.compile(r"[\w.:/#-]*\d[\w.:/#-]*", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(eq=False)
class Column:
    path: tuple[str, ...]
    """These keys lead to the column's values. A list on the way stands for each of its items."""
    counts: Counter[str] = field(default_factory=Counter)
    """This counts the first distinct values. A long one is cut short, and ends in its hash."""
    filled: int = 0
    characters: int = 0
    words: float = 0
    has_words: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def repeats(self) -> bool:
        return 0 < len(self.counts) <= min(self.filled / 2, _COUNTED_VALUES - 1)

    @property
    def is_category(self) -> bool:
        """Return whether a few short values take turns, as languages or sources do."""
        return self.repeats and len(self.counts) <= _MOST_CATEGORIES and not self.is_prose

    @property
    def is_prose(self) -> bool:
        return self.words >= PROSE_WORDS * self.filled > 0

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, bytes) or not (text := str(value).strip()):
            return
        self.filled += 1
        self.characters += len(text)
        self.words += word_count(text)
        self.has_words = self.has_words or (type(value) is str and not is_number_or_date(text))
        key = text if len(text) < 100 else f"{text[:100]}{hash(text)}"
        if len(self.counts) < _COUNTED_VALUES or key in self.counts:
            self.counts[key] += 1

    def texts(self, row: Any, stats: ReadStats) -> list[str]:
        """Return the column's values in `row` as text, with "" for a missing one."""
        return [self._text(value, stats) for value in _values(row, self.path)]

    def text(self, row: Any, stats: ReadStats) -> str:
        first, *others = self.texts(row, stats) or [""]
        if others:
            raise BadRow(f'holds a list in "{self.name}", and not one text or number')
        return first

    def _text(self, value: Any, stats: ReadStats) -> str:
        match value:
            case str():
                return cleaned(value, stats)
            case _ if value is None or value != value:  # pandas writes NaN for what is missing.
                return ""
            case int() | float():  # A spreadsheet takes the text "1984" for a number.
                return str(int(value) if type(value) is float and value.is_integer() else value)
            case bytes() if value.decode(errors="ignore").encode() == value:
                return cleaned(value.decode(), stats)
        raise BadRow(f'holds {value!r:.40} in "{self.name}", which is not text')


class Columns:
    def __init__(self, table: Table, depth: int = 8) -> None:
        """Fields that are nested up to `depth` levels deep become columns with dotted names."""
        self.table, self._settings, self._depth = table, table.settings, depth
        self.first = self._survey(_FIRST_ROWS)

    @cached_property
    def chosen(self) -> dict[str, Column]:
        """This maps each setting to its column, whether the user named it or `choose` found it."""
        keys = ("field", "pair_field", "label_field")
        named = {key: self._named(key) for key in keys if getattr(self._settings, key)}
        if len({column.path for column in named.values()}) < len(named):
            raise InputError(f"One column of {self.table.name} is chosen twice. Name another.")
        return named

    @cached_property
    def all(self) -> list[Column]:
        """These are the columns as all the rows show them, so their order cannot matter."""
        is_limited = self._settings.max_documents or self._settings.max_bytes
        return self._survey(_ROWS_UNDER_A_LIMIT if is_limited else None)

    @property
    def free(self) -> list[Column]:
        taken = {column.path for column in self.chosen.values()}
        return [column for column in self.all if column.path not in taken]

    def texts(self) -> list[Column]:
        """Return the free columns that may be text. Numbers, ids and constants never are."""
        named = (c for c in self.free if not (c.path and _NOT_TEXT.fullmatch(folded(c.path[-1]))))
        possible = [c for c in named if c.has_words and (len(c.counts) > 1 or c.filled == 1)]
        likely = [c for c in possible if not (c.is_category or all(map(_CODE.fullmatch, c.counts)))]
        return likely or [c for c in possible if not c.is_category or c.words > c.filled]

    def choose(self, key: str, role: str, candidates: Iterable[list[Column]]) -> Column:
        """Return the column that the setting `key` names, or else the only candidate."""
        if key not in self.chosen:
            found = next(filter(None, candidates), [])
            if len(found) != 1:
                names = " or ".join(f'"{column.name}"' for column in found[:_SHOWN_COLUMNS])
                problem = f"could have its {role} in {names}" if found else f"has no evident {role}"
                raise self._refusal(key, problem)
            self.chosen[key] = found[0]
        column, stats = self.chosen[key], self.table.stats
        stats.used.add(key)
        stats.fields += [column.name] if column.name not in ("", *stats.fields) else []
        return column

    def class_names(self, column: Column) -> dict[str, str]:
        """Map numbers to the names that a `ClassLabel` of the `datasets` library gives them."""
        is_numbers = not column.has_words and column.path
        feature = self.table.features().get(column.path[0]) if is_numbers else None
        names = getattr(getattr(feature, "feature", feature), "names", None) or ()
        return {str(number): name for number, name in enumerate(names)}

    def _refusal(self, key: str, problem: str) -> InputError:
        if not self.first:
            return InputError(f"{self.table.name} holds no text. Give at least a few rows.")
        lines = [f"{self.table.name} {problem}. Its columns begin with these values:"]
        for column in self.first[:_SHOWN_COLUMNS]:
            values = (json.dumps(v[:40], ensure_ascii=False) for v in islice(column.counts, 3))
            lines.append(f"  {column.name}: {', '.join(values)}")
        return InputError("\n".join([*lines, f"Choose one with --set data.{key}=NAME."]))

    def _named(self, key: str) -> Column:
        name = getattr(self._settings, key)
        found = _matching(self.first, name) or _matching(self.all, name)
        if key != "label_field" and not any(column.has_words for column in found):
            # The name may be that of a row's number, and also of a text further in.
            found = [one for one in called(self.first, [folded(name)]) if one.has_words] or found
        if len(found) != 1:
            raise self._refusal(key, f'has {"more than one" if found else "no"} column "{name}"')
        return found[0]

    def _survey(self, rows: int | None) -> list[Column]:
        columns: dict[tuple[str, ...], Column] = {}

        def collect(value: Any, path: tuple[str, ...], depth: int) -> None:
            if isinstance(value, dict) and value and depth:
                for key, item in value.items():
                    collect(item, (*path, key), depth - 1)
            elif isinstance(value, list) and value and depth:
                for item in value:
                    collect(item, path, depth - 1)
            else:
                (columns.get(path) or columns.setdefault(path, Column(path))).add(value)

        for row in islice(self.table.preview(), rows):
            collect(row, (), self._depth)
        if not columns:
            next(self.table.rows(), None)  # This raises if that is because the rows are bad.
        return list(columns.values())


def called(columns: Iterable[Column], names: Collection[str]) -> list[Column]:
    """Return the columns whose last key is among `names`. Spellings of one name count once."""
    found: dict[str, Column] = {}
    for column in columns:
        if column.path and folded(column.path[-1]) in names:
            found.setdefault(folded(column.name), column)
    return list(found.values())


def cleaned(text: str, stats: ReadStats) -> str:
    """Unify line ends, and replace the halves of emoji in scraped JSON with U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        stats.repaired["broken character"] += count
    return unix_line_ends(text)


def _matching(columns: list[Column], name: str) -> list[Column]:
    """Return the columns that `name` means: exactly, loosely, by the last key, or by position."""
    return (
        [column for column in columns if column.name == name]
        or [column for column in columns if folded(column.name) == folded(name)][:1]
        or called(columns, [folded(name)])
        or [column for number, column in enumerate(columns, 1) if str(number) == name]
    )


def _values(value: Any, path: tuple[str, ...]) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _values(item, path)
    elif isinstance(value, dict) and path:
        key = path[0]
        if key not in value:
            key = next((other for other in value if folded(other) == folded(key)), key)
        yield from _values(value.get(key), path[1:])
    else:
        yield value

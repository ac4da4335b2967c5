"""Choose the text, pair and label columns of a table, and read their cells as text."""

import shlex
from collections.abc import Iterator
from itertools import chain, islice
from statistics import fmean
from typing import Any

from lmp.data.readers.decoding import unix_line_ends
from lmp.data.readers.fields import NOT_TEXT, encodable
from lmp.data.readers.source import ReadStats, Table, folded, is_number_or_date, word_count
from lmp.errors import InputError
from lmp.settings import DataSettings

_SAMPLED_ROWS = 200
_PROSE_WORDS = 3
_LABELS = ("label", "labels", "gold_label", "class", "category", "sentiment", "target", "y")
_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
)
_SIDES = (("source", "src", "input"), ("target", "tgt", "trg", "output"))


class Columns:
    """This finds a table's columns from its first rows. Nested fields get dotted names."""

    def __init__(self, table: Table, settings: DataSettings, stats: ReadStats) -> None:
        self._table, self._settings, self._stats = table, settings, stats
        rows = ((number, _flat(row)) for number, row in table.records if row is not None)
        head = list(islice(rows, _SAMPLED_ROWS))
        self._rows = chain(head, rows)
        self._sample: dict[str, list[str]] = {}
        for _, row in head:
            for name, value in row.items():
                cells = self._sample.setdefault(name, [])
                cells += (
                    [str(value)] if isinstance(value, str | int | float) and value != "" else []
                )
        if not head:
            raise InputError(f"{table.name} holds no rows. Give at least a few.")

    def label(self) -> str:
        settings = self._settings
        if settings.label_field is not None:
            return self._named(settings.label_field, "label_field")
        if found := next(filter(None, map(self._find, _LABELS)), None):
            return found
        texts = {self._find(name) for name in (settings.field, settings.pair_field) if name}
        others = [name for name in self._sample if name not in texts]
        repeating = [n for n in others if len(set(self._sample[n])) <= len(self._sample[n]) / 2]
        if len(repeating) == 1:
            return repeating[0]
        raise self._missing("label", "label_field", (repeating or others or [""])[-1])

    def texts(self, label: str) -> list[str]:
        """Return the names of the one or two text columns that `label` labels."""
        first, second = self._given(label)
        if first:
            return list(filter(None, (first, second)))
        for names in () if second else _PAIRS:
            found = [name for name in map(self._find, names) if name and name != label]
            if len(found) == 2 and self._find("text") in (None, found[0]):
                return found
        free = self._likely_texts({second, label})
        if text := self._find("text") or (free[0] if len(free) == 1 else None):
            return list(filter(None, (text, second)))
        raise self._missing_text("field", free)

    def sides(self) -> list[str]:
        """Return the names of a translation's source and target columns."""
        source, target = self._given()
        named = [next(filter(None, map(self._find, names)), None) for names in _SIDES]
        if not (source or target):
            source, target = named
        free = self._likely_texts({source, target})
        missing = [source, target].count(None)
        if missing and len(free) != missing:
            raise self._missing_text("pair_field" if source else "field", free)
        return [source or free[0], target or free[-1]]

    def _given(self, label: str | None = None) -> tuple[str | None, str | None]:
        first, second = self._settings.field, self._settings.pair_field
        first = first and self._named(first, "field")
        second = second and self._named(second, "pair_field")
        names = [name for name in (first, second, label) if name]
        if len(set(names)) < len(names):
            raise InputError(f"One column of {self._table.name} is chosen twice. Name another.")
        return first, second

    def _missing_text(self, key: str, free: list[str]) -> InputError:
        also = " For a pair, name the second with data.pair_field." * (key == "field")
        return InputError(f"{self._missing('text', key, (free or [''])[0])}{also}")

    def cells(self, names: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each row's location and its cells in these columns. A missing cell is empty."""
        self._stats.fields += [name for name in names if name not in self._stats.fields]
        for number, row in self._rows:
            place = f"{self._table.name}, {self._table.unit} {number}"
            yield place, [self._text(row.get(name), name, place) for name in names]

    def _text(self, value: Any, name: str, place: str) -> str:
        if isinstance(value, str):
            return unix_line_ends(encodable(value, self._stats))
        if value is None or value != value:  # pandas writes NaN for what is missing.
            return ""
        if isinstance(value, int | float):
            return str(int(value) if isinstance(value, float) and value.is_integer() else value)
        raise InputError(f'{place}: "{name}" must hold one text or number. Repair or remove it.')

    def _likely_texts(self, taken: set[str | None]) -> list[str]:
        texts = [
            name
            for name, cells in self._sample.items()
            if name not in taken
            and not (NOT_TEXT.fullmatch(folded(name)) or all(map(is_number_or_date, cells)))
        ]
        prose = [n for n in texts if fmean(map(word_count, self._sample[n])) >= _PROSE_WORDS]
        return prose if prose and len(texts) > 2 else texts

    def _find(self, wanted: str) -> str | None:
        if wanted in self._sample:
            return wanted
        spellings = ((name, (name, name.rpartition(".")[2])) for name in self._sample)
        return next((name for name, own in spellings if folded(wanted) in map(folded, own)), None)

    def _named(self, wanted: str, key: str) -> str:
        if (found := self._find(wanted)) is None:
            raise self._missing(f'"{wanted}"', key, next(iter(self._sample), ""))
        return found

    def _missing(self, what: str, key: str, guess: str) -> InputError:
        return InputError(
            f"{self._table.name} has no evident {what} column (found: {', '.join(self._sample)}). "
            f"Choose one, as in --set data.{key}={shlex.quote(guess or 'NAME')}."
        )


def _flat(value: Any, name: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name or "1": value}
    parts = (_flat(item, f"{name}.{key}" if name else key) for key, item in value.items())
    return {key: item for part in parts for key, item in part.items()}

"""Read the choices of a multiple-choice question, and which one is right, from a row."""

import re
from functools import cached_property
from typing import Any

from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.table import BadRow, folded
from lmp.errors import InputError

ANSWERS = ("answer", "answerkey", "answer_key", "label", "gold", "correct", "target")
_LISTS = ("choices", "options", "endings")
_ONE_CHOICE = re.compile(r"[a-j]|(choice|option|opt?|ending|answer|sol)_?([a-j]|[0-9])")
_NUMBER = re.compile(r"([0-9]{1,9})(?:\.0+)?")


def choice_columns(columns: Columns) -> list[Column]:
    """Return the column with a list of choices, or those with one each. `columns` has depth 1."""
    each = [column for column in columns.first if _ONE_CHOICE.fullmatch(folded(column.name))]
    return called(columns.first, _LISTS)[:1] or (each if each[1:] else [])


class Quiz:
    def __init__(self, columns: Columns, choices: list[Column], answer: Column) -> None:
        self._columns, self._choices, self._answer = columns, choices, answer
        self._stats = columns.table.stats

    def choices(self, row: dict[str, Any]) -> list[str]:
        return self._labelled(row)[1]

    def answer(self, row: dict[str, Any]) -> int:
        """The row may give the choice's label, its letter, its number or its text."""
        (labels, choices), given = self._labelled(row), self._answer.text(row, self._stats).strip()
        letter, number = given.strip("().").upper(), _NUMBER.fullmatch(given)
        if given in labels:
            return labels.index(given)
        if self._answers_are_texts and given in choices:
            return choices.index(given)
        index = ord(letter) - ord("A") if len(letter) == 1 and letter.isalpha() else -1
        index = int(number[1]) - self._first_number if number else index
        if not 0 <= index < len(choices):
            name = self._answer.name
            raise BadRow(f'has {given!r:.50} as "{name}", not one of its {len(choices)} choices')
        return index

    def _labelled(self, row: dict[str, Any]) -> tuple[list[str], list[str]]:
        cells, labels = {folded(key): value for key, value in row.items()}, []
        values: Any = [cells.get(folded(column.name)) for column in self._choices]
        if values[1:]:
            while values and values[-1] in (None, ""):
                values.pop()
        else:
            match values := parsed(values[0]):
                case {"text": list(texts), "label": list(names)}:
                    labels, values = names, texts
                case [{"text": _, "label": _}, *_]:
                    labels, values = ([own.get(key) for own in values] for key in ("label", "text"))
                case dict():
                    labels, values = [*values], [*values.values()]
        if not isinstance(values, list) or len(values) < 2:
            raise BadRow(f'needs a list of two or more texts as "{self._choices[0].name}"')
        name = self._choices[0].name
        texts = [Column((name,)).text({name: value}, self._stats) for value in values]
        if not all(map(str.strip, texts)):
            raise BadRow(f'needs text in each choice of "{name}"')
        return [*map(str, labels)], texts

    @cached_property
    def _given(self) -> list[tuple[Any, list[str]]]:
        """Return the answer and the choices of each row that has no labels."""
        found = []
        for row in self._columns.table.preview():
            try:
                labels, choices = self._labelled(row)
            except (BadRow, AttributeError):
                continue
            found += [] if labels else [(row.get(self._answer.name), choices)]
        return found

    @cached_property
    def _answers_are_texts(self) -> bool:
        is_choice = [isinstance(given, str) and given.strip() in own for given, own in self._given]
        return 2 * sum(is_choice) > len(is_choice) and (all(is_choice) or self._answer.has_words)

    @cached_property
    def _first_number(self) -> int:
        """Choices are counted from 0, unless an answer shows that they are counted from 1."""
        matches = ((_NUMBER.fullmatch(str(given).strip()), own) for given, own in self._given)
        numbers = [(int(found[1]), len(own)) for found, own in matches if found]
        if not all(number for number, _ in numbers):
            return 0
        reaches_last = [number == count for number, count in numbers]
        if len(numbers) >= 20 and not any(reaches_last):
            raise InputError(
                f'In {self._columns.table.name}, "{self._answer.name}" is never 0 and never the '
                "number of choices, so it may count from 0 or from 1. Give letters instead."
            )
        return int(any(reaches_last) and len(numbers) > 1)

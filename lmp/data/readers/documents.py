"""Turn a table into documents: find the column that holds the text, and take it from each row."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from lmp.data.readers import limits
from lmp.data.readers.columns import PROSE_WORDS, Column, Columns, called, cleaned
from lmp.data.readers.plain import fragments
from lmp.data.readers.source import Fragment
from lmp.data.readers.table import USUAL_NAMES, BadRow, Table, folded, word_count
from lmp.errors import InputError

# Each of these sets of keys marks a format of conversations.
_DIALOGUES = (
    *("role content", "from value", "question answer", "prompt response", "prompt completion"),
    *("instruction output", "instruction response"),
)
_DIALOGUE = (
    "{} holds conversations. As running text they lose their roles, and all but one field. "
    "To train or score the replies, add --task chat."
)


class NoText(InputError):
    """No column could be text, as in a file of measurements or settings."""


def documents(table: Table, may_be_settings: bool) -> Iterator[Fragment]:
    """Yield a document for each text. If the file `may_be_settings`, only a usual name counts."""
    column, stats = _text_column(table, may_be_settings), table.stats
    key = column.path[0] if column.path else None
    neighbours = {name for row in islice(table.preview(), 200) if _has(row, key) for name in row}
    for number, row in table.rows(list(column.path[:1])):
        value = row.get(key) if type(row) is dict and len(column.path) == 1 else row
        try:
            texts = [cleaned(value, stats)] if type(value) is str else column.texts(row, stats)
            if not any(texts) and type(row) is dict and not _has(row, key):
                if not table.settings.field:
                    _refuse_other_text(row, neighbours, column)
                stats.skipped[f'row without "{key}"'] += 1
                continue
        except BadRow as problem:
            table.reject(number, problem)
            continue
        for text in texts or [""]:
            if not text or text.isspace():
                stats.skipped["empty row"] += 1
            elif len(text) <= limits.FRAGMENT_CHARACTERS:
                yield text, True
            elif len(text) <= limits.RECORD_CHARACTERS:
                yield from fragments(text, True)
            else:
                raise limits.record_too_long(table.place(number))


def _text_column(table: Table, by_name: bool) -> Column:
    columns = Columns(table)
    names = {folded(column.path[-1]) for column in columns.first if column.path}
    is_dialogue = "text" not in names and any(names >= {*keys.split()} for keys in _DIALOGUES)
    notice = _DIALOGUE.format(table.name) if is_dialogue else ""
    try:
        column = columns.choose("field", "text", _candidates(columns, by_name))
    except InputError as error:
        has_text = not by_name and any(column.has_words for column in columns.all)
        raise (InputError if has_text else NoText)(f"{error}\n{notice}".strip()) from error
    table.stats.warnings += [notice] if notice else []
    return column


def _candidates(columns: Columns, by_name: bool) -> Iterator[list[Column]]:
    yield [column for column in columns.first if not column.path and len(columns.first) == 1]
    named = [column for column in called(columns.first, ["text"]) if len(column.path) == 1]
    # A column of numbers that is called "text" may number the texts in another.
    is_numbers = any(column.filled and not column.has_words for column in named)
    yield named + [c for c in columns.first if is_numbers and c.has_words and c.is_prose]
    yield _longest_if_usual([column for column in columns.first if column.has_words])
    yield _longest_if_usual(texts := columns.texts())
    if not by_name:
        prose = [column for column in texts if column.is_prose]
        yield prose if any(c is max(texts, key=lambda c: c.characters) for c in prose) else texts


def _longest_if_usual(columns: list[Column]) -> list[Column]:
    longest = called(sorted(columns, key=lambda column: column.characters)[-1:], USUAL_NAMES)
    return called(columns, [folded(column.path[-1]) for column in longest])


def _has(row: Any, key: str | None) -> bool:
    return type(row) is dict and folded(key or "") in map(folded, row)


def _refuse_other_text(row: dict[str, Any], neighbours: set[str], column: Column) -> None:
    """Raise if a row has prose under a key that the rows with the chosen column do not have."""
    for key, value in row.items():
        if key not in neighbours and type(value) is str and word_count(value) >= PROSE_WORDS:
            raise BadRow(
                f'has its text in "{key}", and not in "{column.name}". '
                "To read only one of them, name it in data.field"
            )

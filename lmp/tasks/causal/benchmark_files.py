"""Read benchmark files, in their published formats, as multiple-choice questions."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lmp.data.readers import ReadStats
from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.decoding import lines, text_chunks, unix_line_ends
from lmp.data.readers.files import LocalSource
from lmp.data.readers.listing import TABLES, File, Listing
from lmp.data.readers.quiz import ANSWERS, Quiz, choice_columns
from lmp.data.readers.table import BadRow, Table, folded
from lmp.errors import InputError
from lmp.settings import DataSettings

_TABLES = ("jsonl", "json", "parquet", "arrow")
_QUESTIONS = ("question", "problem", "prompt", "instruction", "query", "input")
_REFERENCES = ("answer", "answers", "output", "completion", "response", "target", "solution")
_PASSAGES = ("context", "passage", "article", "paragraph", "story")
_GROUPS = ("group", "subject", "category")
# These are published beside their training sets or translations, which must not be mixed in.
_ONE_FILE = ("lambada", "piqa")
_LABELS = "-labels.lst"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Question(NamedTuple):
    """Each choice is scored after the context and a space."""

    context: str
    choices: list[str]
    answer: int
    group: str | None = None


class Asked(NamedTuple):
    question: str
    references: list[str]


class Entry:
    """This is one record of a benchmark file. Its errors name the file and the line or row."""

    def __init__(self, fields: Any, place: str) -> None:
        self.place = place
        if not isinstance(fields, dict):
            raise self.refusal("is not a JSON object")
        self.fields = {folded(key): value for key, value in fields.items() if value is not None}

    def get(self, key: str) -> Any:
        if key not in self.fields:
            found = ", ".join(self.fields)[:200] or "none"
            raise self.refusal(f'has no "{key}" (found: {found})')
        return self.fields[key]

    def text(self, key: str, may_be_empty: bool = False) -> str:
        return self._text(self.get(key), key, may_be_empty)

    def texts(self, key: str) -> list[str]:
        if not isinstance(values := self.get(key), list) or len(values) < 2:
            raise self.refusal(f'needs a list of two or more texts as "{key}"')
        return [self._text(value, key, False) for value in values]

    def index(self, key: str, count: int) -> int:
        value = self.get(key)
        number = re.fullmatch(r"([0-9]{1,9})(?:\.0+)?", str(value).strip())
        if not number or int(number[1]) >= count:
            raise self.refusal(f'has {value!r:.50} as "{key}", not a number from 0 to {count - 1}')
        return int(number[1])

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.place} {problem}. Check the file, and the kind of --benchmark.")

    def _text(self, value: Any, key: str, may_be_empty: bool) -> str:
        if not isinstance(value, str) or not (value.strip() or may_be_empty):
            raise self.refusal(f'needs text in "{key}", not {value!r:.50}')
        if _HALF_CHARACTER.search(value):
            raise self.refusal(f'has half of a surrogate pair in "{key}"')
        return unix_line_ends(value)


def _lambada(row: Entry) -> Question:
    context, _, word = row.text("text").rstrip().rpartition(" ")
    if not context:
        raise row.refusal('needs more than one word in "text"')
    return Question(context, [word], 0)


def _blimp(row: Entry) -> Question:
    pair = [row.text("sentence_good"), row.text("sentence_bad")]
    return Question("", pair, 0, row.text("uid").strip())


def _piqa(row: Entry) -> Question:
    context = f"Question: {row.text('goal')}\nAnswer:"
    return Question(context, [row.text("sol1"), row.text("sol2")], row.index("label", 2))


def _multiple_choice(row: Entry) -> Question:
    context, choices = row.text("context", may_be_empty=True), row.texts("choices")
    group = row.text("group").strip() if "group" in row.fields else None
    return Question(context, choices, row.index("answer", len(choices)), group)


KINDS: dict[str, Callable[[Entry], Question]] = {
    "lambada": _lambada,
    "blimp": _blimp,
    "piqa": _piqa,
    "multiple-choice": _multiple_choice,
}


def read_questions(kind: str, specs: Sequence[str], data: DataSettings | None = None) -> list[Any]:
    data = data or DataSettings()
    if kind not in (kinds := [*KINDS, "answers"]):
        raise InputError(f'There is no benchmark "{kind}". Choose from: {", ".join(kinds)}.')
    if not specs:
        raise InputError(f"Give the file or folder that holds {kind} as DATA.")
    if remote := [spec for spec in specs if spec.startswith(("hf:", "builtin:"))]:
        raise InputError(f"A benchmark is read from local files, which {remote[0]} is not.")
    data.check()
    listings, questions = [Listing(spec) for spec in specs], list[Any]()
    named = [listing.files[0] for listing in listings if listing.is_one_file]
    labels = [file for file in named if kind == "piqa" and file.path.endswith(".lst")]
    for listing in listings:
        for file in _question_files(kind, listing, labels):
            file = file if file.format in TABLES else replace(file, format="jsonl")
            table = LocalSource(file.path, data).table(file, ReadStats())
            rows = list(_rows(table))
            if kind == "piqa" and rows and "goal" in rows[0].fields:
                _add_labels(rows, file, labels, data.encoding)
            is_own = not (data.field or data.pair_field or data.label_field)
            if rows and kind == "answers":
                questions += _open_questions(table, rows)
            elif rows and kind == "multiple-choice" and not (is_own and _is_own_layout(file, rows)):
                questions += _quiz(table, rows)
            else:
                questions += map(KINDS[kind], rows)
    if not questions:
        raise InputError(f"{specs[0]} holds no questions. Give a table of them.")
    return questions


def _is_own_layout(file: File, rows: list[Entry]) -> bool:
    fields = rows[0].fields
    return file.format in _TABLES and "context" in fields and "question" not in fields


def _quiz(table: Table, rows: list[Entry]) -> Iterator[Question]:
    """Read the layouts of ARC, MMLU and HellaSwag, and those like them."""
    for row in rows:  # AI2's own files have the choices within the question.
        if isinstance(inner := row.fields.get("question"), dict) and "stem" in inner:
            row.fields |= {"question": inner["stem"], "choices": inner.get("choices")}
    flat = replace(table, read=lambda *_: enumerate((row.fields for row in rows), 1))
    columns = Columns(flat, depth=1)
    # MMLU's own files have no header.
    bare = columns.first * (len(columns.first) > 3 and all(c.name.isdigit() for c in columns.first))
    names = (called(columns.first, [name]) for name in ("question", "ctx", "context", "prompt"))
    asked = columns.choose("field", "questions", [*names, bare[:1]])
    names = (called(columns.first, [name]) for name in ANSWERS)
    answer = columns.choose("label_field", "right answers", [*names, bare[-1:]])
    choices = [] if table.settings.pair_field else choice_columns(columns) or bare[1:-1]
    quiz = Quiz(columns, choices or [columns.choose("pair_field", "choices", [])], answer)
    for row in rows:
        try:
            text = asked.text(row.fields, table.stats)
            if asked.name not in ("ctx", "context"):
                passages = (Column((name,)).text(row.fields, table.stats) for name in _PASSAGES)
                passage = "\n".join(filter(None, passages))
                text = f"{passage}\nQuestion: {text.strip()}\nAnswer:".lstrip()
            group = next((str(row.fields[key]) for key in _GROUPS if row.fields.get(key)), None)
            yield Question(text, quiz.choices(row.fields), quiz.answer(row.fields), group)
        except BadRow as problem:
            raise row.refusal(str(problem)) from None


def _open_questions(table: Table, rows: list[Entry]) -> Iterator[Asked]:
    columns, stats = Columns(table, depth=1), table.stats
    if choice_columns(columns) and not table.settings.field:
        raise InputError(
            f"The questions of {table.name} have choices. Use --benchmark multiple-choice."
        )
    names = (called(columns.first, [name]) for name in _QUESTIONS)
    question = columns.choose("field", "questions", names)
    names = (called(columns.first, [name]) for name in _REFERENCES)
    answer = columns.choose("pair_field", "answers", names)
    more = [
        own for own in called(columns.first, (*_PASSAGES, "input")) if own.path != question.path
    ]
    for row in rows:
        cell = parsed(row.get(folded(answer.name)))
        try:
            texts = Column(("text",)).texts(cell if type(cell) is dict else {"text": cell}, stats)
            parts = [own.text(row.fields, stats) for own in (question, *more)]
        except BadRow as problem:
            raise row.refusal(str(problem)) from None
        if not (parts[0].strip() and any(map(str.strip, texts))):
            raise row.refusal("lacks its question or its answer")
        yield Asked("\n\n".join(filter(None, parts)), [*filter(str.strip, texts)])


def _question_files(kind: str, listing: Listing, labels: list[File]) -> list[File]:
    if listing.is_one_file:
        return [file for file in listing.files if file not in labels]
    # A folder also holds its licence, its README and its labels.
    formats = TABLES if kind in ("answers", "multiple-choice") else _TABLES
    files = [file for file in listing.files if file.format in formats]
    if kind in _ONE_FILE and len(files) > 1:
        names = ", ".join(file.name for file in files[:5]) + ", ..." * (len(files) > 5)
        raise InputError(
            f"{kind} is scored on one file, but there are {len(files):,}: {names}. "
            "Give the one to score."
        )
    return files


def _rows(table: Table) -> Iterator[Entry]:
    """Yield every row. A bad one is refused, since a score without it would not be comparable."""
    for number, fields in table.read(table.stats, None):
        if isinstance(fields, BadRow):
            raise InputError(f"{table.place(number)} {fields}. Repair it.")
        if fields is not None:
            yield Entry(fields, table.place(number))


def _add_labels(rows: list[Entry], file: File, named: list[File], encoding: str | None) -> None:
    """Add PIQA's answers, which are in `valid-labels.lst` for the lines of `valid.jsonl`."""
    if "label" in rows[0].fields:
        return
    path = Path(file.path)
    beside = path.with_name(path.name.partition(".")[0] + _LABELS)
    if beside.is_file():
        labels = Listing(str(beside)).files[0]
    elif len(named) == 1:
        labels = named[0]
    else:
        raise InputError(
            f'{file.name} has no answers: neither a "label" in each line nor {beside.name} '
            "beside it. Give the validation set, valid.jsonl."
        )
    text = text_chunks(labels, encoding, ReadStats())
    answers = [line for line in lines(text, labels) if line.strip()]
    if len(answers) != len(rows):
        raise InputError(
            f"{file.name} has {len(rows):,} questions, but {labels.name} {len(answers):,} answers."
        )
    for number, (row, answer) in enumerate(zip(rows, answers, strict=True), 1):
        given = Entry({"label": answer}, f"{labels.name}, answer {number}")
        row.fields["label"] = given.index("label", 2)

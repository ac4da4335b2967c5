"""Read tagged sentences from CoNLL files, or from tables that have a list of words in each row."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any

from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.files import FileSource
from lmp.data.readers.listing import TABLES, File
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import BadRow, Record, Table, folded
from lmp.errors import InputError

OUTSIDE = "O"
# This is a sentence's words, its tags and its place in the data.
Tagged = tuple[list[str], list[str], str]

_ENTITY_TAG = re.compile(r"O|[BIMESLU]([-_]\S+)?", re.IGNORECASE)
_AS_BIO = {"M": "I", "E": "I", "L": "I", "S": "B", "U": "B"}
_WORDS = ("tokens", "words", "token", "word", "form")
_TAGS = (("ner_tags", "ner"), ("tags", "labels", "tag", "label"), ("upos", "pos_tags", "pos"))
_SENTENCE_NUMBERS = ("sentence_id", "sent_id", "sentence_idx", "sentence_#", "sentence")
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NUMBER = re.compile(r"\d+([-.]\d+)?")
_BREAK = re.compile(r"|-DOCSTART-.*|```\w*")
_QUOTED = re.compile(r'".*"')
_FIRST_LINES = 2000
_LONG_SENTENCE = 2000


def read_sentences(source: FileSource, scheme: str, stats: ReadStats) -> Iterator[Tagged]:
    def read_file(file: File, stats: ReadStats) -> Iterable[Tagged]:
        if file.name.lower().endswith("readme.md"):
            stats.skipped["README file"] += 1
            return ()
        if file.format not in TABLES and source.format_by_content(file) == "jsonl":
            file = replace(file, format="jsonl")
        if file.format in TABLES and file.format != "tsv":
            stored = source.table(file, stats)
            table = replace(stored, read=lambda *how: map(_with_lists, stored.read(*how)))
            _refuse_word_per_row(table)
        else:
            table = Table(file.name, "line", partial(_conll, source, file), source.settings, stats)
        return _sentences(Columns(table), scheme)

    return source.each(read_file, stats)


def _sentences(columns: Columns, scheme: str) -> Iterator[Tagged]:
    table = columns.table
    words = columns.choose("field", "words", _word_candidates(columns))
    tags = columns.choose("label_field", "tags", _tag_candidates(columns))
    names = columns.class_names(tags)
    marks_entities = _marks_entities(Counter(names.values()) or tags.counts)
    if not (names or tags.has_words):
        table.stats.warnings.append(
            f"The tags of {table.name} are numbers without names, so each is a class of its own. "
            "To find entities, give tags such as B-PER."
        )
    for number, row in table.rows():
        try:
            found, given = words.texts(row, table.stats), tags.texts(row, table.stats)
            given = [names.get(tag, tag).strip() for tag in given]
            if not any(found):
                table.stats.skipped["empty row"] += 1
            elif len(found) != len(given) or not all(given):
                raise BadRow(f"has {len(found)} words and {sum(map(bool, given))} tags")
            else:
                if len(found) > _LONG_SENTENCE:
                    table.stats.warnings.append(
                        f"{table.name} has more than {_LONG_SENTENCE:,} words in one sentence. If "
                        "those are several, put a blank line after each."
                    )
                yield (
                    found,
                    _as_bio(given, scheme) if marks_entities else given,
                    table.place(number),
                )
        except BadRow as problem:
            table.reject(number, problem)


def _word_candidates(columns: Columns) -> Iterator[list[Column]]:
    yield called(columns.free, _WORDS)
    # In CoNLL the words come first, after a column that numbers them if there is one.
    texts = [c for c in columns.free if c.has_words and not _marks_entities(c.counts)]
    yield [column for column in texts if column.name.isdecimal()][:1]
    yield texts


def _tag_candidates(columns: Columns) -> Iterator[list[Column]]:
    yield from (called(columns.free, names) for names in _TAGS)
    marked = [column for column in columns.free if _marks_entities(column.counts)]
    # CoNLL-2003 has noun phrases before its entities.
    marked = [column for column in marked if "NP" not in _types(column)] or marked
    if marked and marked[0].name.isdecimal():
        # Entities that are nested in others are of the same types, and cover fewer words.
        is_nested = not _types(marked[-1]) or _types(marked[-1]) & _types(marked[0])
        yield [min(marked, key=lambda c: c.counts[OUTSIDE]) if is_nested else marked[-1]]
    yield marked
    yield [column for column in columns.free if column.has_words]
    yield columns.free


def _marks_entities(tags: Counter[str]) -> bool:
    """Return whether the tags are in a scheme such as BIO. A few may be mistyped."""
    marked = Counter({tag: count for tag, count in tags.items() if _ENTITY_TAG.fullmatch(tag)})
    has_types = any(len(tag) > 1 for tag in marked)
    return bool(marked) and (marked == tags or (has_types and 2 * marked.total() > tags.total()))


def _types(column: Column) -> set[str]:
    return {tag[2:] for tag in column.counts if tag.upper() != OUTSIDE}


def _as_bio(tags: list[str], scheme: str) -> list[str]:
    found, inside = [], None
    for tag in tags:
        if not _ENTITY_TAG.fullmatch(tag):
            raise BadRow(f'begins a sentence with the tag "{tag}", not O, B-TYPE or I-TYPE')
        part, kind = tag[0].upper(), f"-{tag[2:]}" if tag[1:] else ""
        if _AS_BIO.get(part, part) == "I" and inside != kind:
            if scheme != "iob1":
                raise BadRow(
                    f'begins a sentence in which "{tag}" continues no entity. If this file begins '
                    "entities so, use --set task.scheme=iob1"
                )
            part = "B"
        found.append(_AS_BIO.get(part, part) + kind)
        inside = kind if part in "BIM" else None
    return found


def _refuse_word_per_row(table: Table) -> None:
    rows = [row for row in islice(table.preview(), _FIRST_LINES) if isinstance(row, dict)]
    lengths = [sorted(len(v) if type(v) is list else 1 for v in row.values()) for row in rows]
    # A sentence has at least two columns that hold several items.
    if rows[1:] and not any(own[-2] > 1 for own in lengths if own[1:]):
        raise InputError(
            f"{table.name} has no row with a list of words and a list of tags. If each row is one "
            "word, save it as .conll, with tabs between columns and a blank line after a sentence."
        )


def _with_lists(record: Record) -> Record:
    """Turn the cells that spell a list, or have spaces between their items, into lists."""

    def listed(cell: Any) -> Any:
        return value.split() if isinstance(value := parsed(cell), str) else value

    number, row = record
    return (number, {k: listed(v) for k, v in row.items()}) if isinstance(row, dict) else record


def _conll(source: FileSource, file: File, stats: ReadStats, _: object) -> Iterator[Record]:
    """Yield each sentence as a row that has a list for each column, with its first line."""
    first = [_cells(line) for line in islice(source.lines(file, ReadStats()), _FIRST_LINES)]
    first = [cells for cells in first if cells and not cells[0].startswith("#")]
    is_quoted = all(_QUOTED.fullmatch(cell) for cells in first for cell in cells)
    cells_of = _unquoted_cells if is_quoted else _cells
    if is_quoted:
        first = [bare for cells in first if (bare := _unquoted_cells("\t".join(cells)))]
    widths = Counter(len(cells) for cells in first if len(cells) > 1)
    width = max(widths, key=widths.__getitem__, default=2)
    names, header = [str(number + 1) for number in range(width)], None
    if width == len(_CONLL_U) and all(_NUMBER.fullmatch(cells[0]) for cells in first):
        names = _CONLL_U
    elif first and len(first[0]) == width and _is_header(first[0]):
        names = header = first[0]
    last_cells = {cells[-1] for cells in first}

    lines = ((n, line, cells_of(line)) for n, line in enumerate(source.lines(file, stats), 1))
    # A column of sentence numbers may take the place of blank lines.
    is_numbered = bool(header) and folded(names[0]) in _SENTENCE_NUMBERS
    if is_numbered and any(len(cells) != width for cells in first):
        raise InputError(
            f'{file.name} has rows with empty cells. Fill in "{names[0]}" on every row, or remove '
            "that column and put a blank line after each sentence."
        )
    sentences = groupby(lines, key=lambda found: found[2][:1] if is_numbered else bool(found[2]))
    for is_sentence, own in sentences:
        rows: list[list[str]] = []
        start, problem = 0, None
        for number, line, cells in own if is_sentence else ():
            # CoNLL-U also has lines for contractions, such as 1-2, and for implied words.
            is_extra = names is _CONLL_U and not cells[0].isdecimal()
            if is_extra or cells == header or (not rows and _is_comment(line, cells, last_cells)):
                continue
            if len(cells) < 2:
                problem = problem or (number, BadRow("is not a word and a tag"))
            # Whatever a line has too many or too few of, its tag is last.
            rows.append([*(cells[:-1] + [""] * width)[: width - 1], cells[-1]])
            start = start or number
        if rows:
            yield problem or (
                start,
                dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)),
            )


def _cells(line: str) -> list[str]:
    """Return the columns of a line, or none if it is a break between sentences or documents."""
    if _BREAK.fullmatch(line.strip()):
        return []
    inner = line.strip(" \t")
    cells = [cell.strip(" ") or " " for cell in re.split("\t+" if "\t" in inner else " +", inner)]
    # A space can be a word too.
    return [" ", *cells] if len(cells) == 1 and line[0] in " \t" else cells


def _unquoted_cells(line: str) -> list[str]:
    """Return the columns of a line from a program that puts every cell in quotation marks."""
    inner = (cell[1:-1] if _QUOTED.fullmatch(cell) else cell for cell in _cells(line))
    cells = [cell.replace('""', '"').replace('\\"', '"') for cell in inner]
    return cells if any(cells) else []


def _is_header(cells: list[str]) -> bool:
    names = set(map(folded, cells))
    return bool(names.intersection(_WORDS)) and any(map(names.intersection, _TAGS))


def _is_comment(line: str, cells: list[str], tags: set[str]) -> bool:
    """Return whether a line is a comment. A hashtag is a word, and so is a lone # with a tag."""
    has_tag = cells[-1] in tags or _ENTITY_TAG.fullmatch(cells[-1])
    is_lone = line.startswith(("# ", "#\t")) or (line.startswith("#") and len(cells) == 1)
    return is_lone and ("=" in line or not has_tag)

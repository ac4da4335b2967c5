"""Read pairs of texts from two aligned files or one table. Each side is a `Source` of its own."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from lmp.data.readers import open_source
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.readers.listing import TABLES, File
from lmp.data.readers.plain import fragments
from lmp.data.readers.source import Fragment, ReadStats, Source
from lmp.data.readers.table import BadRow, Table
from lmp.errors import InputError
from lmp.settings import DataSettings

_SIDES = {
    "field": ("source", "src", "input", "source_text", "src_text", "input_text"),
    "pair_field": ("target", "tgt", "trg", "output", "target_text", "tgt_text", "output_text"),
}
# Each format is known by an element at the start of one of its first lines.
_MARKUP = {
    "TMX": re.compile(r"(<\?xml.*)?<tmx\b"),
    "XLIFF": re.compile(r"(<\?xml.*)?<xliff\b"),
    "the SGML or XML of WMT and IWSLT": re.compile(r"<(seg|srcset|refset|tstset|talkid)\b"),
}


class Side(Source):
    """A side gives one document for each pair that has text on both sides."""

    number: int
    """This is 0 for the source and 1 for the target."""

    def pairs(self, stats: ReadStats) -> Iterator[Sequence[str]]:
        raise NotImplementedError

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        for pair in self.pairs(stats):
            if all(texts := [text.strip() for text in pair]):
                yield from fragments(texts[self.number], True)
            else:
                stats.skipped["blank pair"] += 1


class FileSide(Side):
    def __init__(self, both: Sequence[FileSource], number: int) -> None:
        self._both, self.number, own = both, number, both[number]
        self.spec, self.size, self.settings = own.spec, own.size, own.settings

    def content(self) -> Any:
        return "aligned", self.number, [side.content() for side in self._both]

    def pairs(self, stats: ReadStats) -> Iterator[Sequence[str]]:
        sources, targets = self._both
        if len(sources.files) != len(targets.files):
            raise InputError(
                f"{sources.spec} is {len(sources.files)} files, and {targets.spec} is "
                f"{len(targets.files)}. Give a target file for each source file."
            )
        partners = dict(zip(sources.files, targets.files, strict=True))
        return sources.each(lambda file, stats: self._aligned(file, partners[file], stats), stats)

    def _aligned(self, source: File, target: File, stats: ReadStats) -> Iterator[Sequence[str]]:
        lines = self._both[0].lines
        pairs = zip_longest(lines(source, stats), lines(target, ReadStats()))
        for done, pair in enumerate(pairs):
            if None not in pair:
                yield pair
                continue
            # Blank lines at the end of one file do not mean that the two are misaligned.
            filled = [any(map(str.strip, filter(None, rest))) for rest in chain([pair], pairs)]
            if any(filled):
                first, second = (done + len(filled) * (line is not None) for line in pair)
                raise InputError(
                    f"{source.name} has {first:,} lines, and {target.name} has {second:,}. "
                    "Each line of one must translate the same line of the other."
                )


class TableSide(Side):
    def __init__(self, table: FileSource, number: int) -> None:
        self._table, self.number, self.settings = table, number, table.settings
        self.spec, self.size = table.spec, table.size

    def columns(self) -> list[str]:
        """Return the names of the source and target columns of the first table."""
        if self.settings.field and self.settings.pair_field:
            return [self.settings.field, self.settings.pair_field]
        sides = next(self._table.each_table(lambda table: [_sides(table)], ReadStats()))
        return [column.name for column in sides]

    def content(self) -> Any:
        return "columns", self.number, self._table.content()

    def pairs(self, stats: ReadStats) -> Iterator[Sequence[str]]:
        return self._table.each_table(self._pairs_of, stats)

    def _pairs_of(self, table: Table) -> Iterator[Sequence[str]]:
        sides = _sides(table)
        for number, row in table.rows():
            try:
                yield [column.text(row, table.stats) for column in sides]
            except BadRow as problem:
                table.reject(number, problem)


def _sides(table: Table) -> list[Column]:
    """Return the source and the target column. Without names, the source is the first of two."""
    columns = Columns(table)
    missing = [key for key in _SIDES if key not in columns.chosen]
    # Tatoeba's pairs come with a third column that credits their authors.
    texts = [
        column
        for column in (columns.texts() if missing else [])
        if not all(value.startswith("CC-BY") for value in column.counts)
    ]
    sources, targets = (called(texts, _SIDES[key]) if key in missing else [] for key in _SIDES)
    others = [column for column in texts if column not in sources + targets]
    in_order = others[:1] if len(texts) == len(missing) else others
    source = columns.choose("field", "source text", [sources, in_order])
    others = [column for column in others if column is not source]
    return [source, columns.choose("pair_field", "target text", [targets, others])]


def open_side(spec: str, settings: DataSettings) -> FileSource:
    """Open some DATA, whose files may have the code of a language for a suffix."""
    is_local = not spec.startswith(("hf:", "builtin:"))
    return LocalSource(spec, settings, True) if is_local else open_source(spec, settings)


def paired(sources: Sequence[FileSource]) -> list[tuple[Side, Side]]:
    """Return each set's two sides. A table holds both, and other files alternate source, target."""
    sides: list[tuple[Side, Side]] = []
    waiting: list[FileSource] = []
    for source in sources:
        if not isinstance(source, LocalSource) or _is_table(source):
            if waiting:
                break
            sides.append((TableSide(source, 0), TableSide(source, 1)))
        elif waiting:
            both = [waiting.pop(), source]
            sides.append((FileSide(both, 0), FileSide(both, 1)))
        else:
            waiting.append(source)
    if waiting:
        raise InputError(
            f"{waiting[0].spec} has no partner. Translation takes two aligned files, the source "
            "and then the target (so --valid twice), or one .tsv, .csv or .jsonl with both."
        )
    return sides


def _is_table(source: FileSource) -> bool:
    """Return whether the source holds both sides. Markup around the sentences is refused."""
    if any(file.format in TABLES for file in source.files):
        return True
    file = source.files[0]
    for line in islice(source.lines(file, ReadStats()), 20):
        for name, element in _MARKUP.items():
            if element.match(line.lstrip()):
                raise InputError(
                    f"{file.name} is in {name}, whose markup lmp does not read. Export the "
                    "sentences as two aligned text files, or as a table with a column for each."
                )
    return source.format_by_content(file) is not None

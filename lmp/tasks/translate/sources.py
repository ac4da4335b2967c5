"""Read pairs of texts from two aligned files or one table. Each side is a `Source` of its own."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

from lmp.data.cache import checksums
from lmp.data.readers import open_source
from lmp.data.readers.columns import Columns
from lmp.data.readers.decoding import file_lines
from lmp.data.readers.listing import Listing, is_table
from lmp.data.readers.plain import fragments
from lmp.data.readers.source import Fragment, ReadStats, Source
from lmp.errors import InputError
from lmp.settings import DataSettings


class Side(Source):
    """A side gives one document for each pair that has text on both sides."""

    number: int
    """This is 0 for the source and 1 for the target."""

    def pairs(self, stats: ReadStats) -> Iterator[Sequence[str]]:
        raise NotImplementedError

    def specs_with(self, target: "Side") -> list[str]:
        """Return the specs that reopen both sides."""
        return [self.spec, target.spec]

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        for pair in self.pairs(stats):
            if all(texts := [text.strip() for text in pair]):
                yield from fragments(texts[self.number], True)
            else:
                stats.skip("blank pair")


class FileSide(Side):
    def __init__(self, listings: Sequence[Listing], number: int, settings: DataSettings) -> None:
        self._listings, self.number, self.settings = listings, number, settings
        self.spec = listings[number].spec
        self.size = sum(file.size for file in listings[number].files)

    def content(self) -> Any:
        sums = [checksums(side.spec, [file.path for file in side.files]) for side in self._listings]
        return "aligned", self.number, sums

    def pairs(self, stats: ReadStats) -> Iterator[Sequence[str]]:
        sources, targets = (listing.files for listing in self._listings)
        if len(sources) != len(targets):
            raise InputError(
                f"{self._listings[0].spec} is {len(sources)} files, and {self._listings[1].spec} "
                f"is {len(targets)}. Give a target file for each source file."
            )
        for files in zip(sources, targets, strict=True):
            both_stats = [stats if side == self.number else ReadStats() for side in range(2)]
            sides = map(file_lines, files, [self.settings.encoding] * 2, both_stats)
            pairs = zip_longest(*sides)
            for done, pair in enumerate(pairs):
                if None not in pair:
                    yield pair
                    continue
                # Blank lines at the end of one file do not mean that the two are misaligned.
                filled = [any(map(str.strip, filter(None, rest))) for rest in chain([pair], pairs)]
                if any(filled):
                    first, second = (done + len(filled) * (line is not None) for line in pair)
                    raise InputError(
                        f"{files[0].name} has {first:,} lines, and {files[1].name} has {second:,}. "
                        "Each line of one must translate the same line of the other."
                    )


class TableSide(Side):
    def __init__(self, table: Source, number: int) -> None:
        self._table, self.number, self.settings = table, number, table.settings
        self.spec, self.size = table.spec, table.size

    def columns(self) -> list[str]:
        table = next(self._table.tables(ReadStats(), self.settings.field))
        return Columns(table, self.settings, ReadStats()).sides()

    def specs_with(self, target: Side) -> list[str]:
        return [self.spec]

    def content(self) -> Any:
        return "columns", self.number, self.settings.pair_field, self._table.content()

    def pairs(self, stats: ReadStats) -> Iterator[Sequence[str]]:
        for table in self._table.tables(stats, self.settings.field):
            columns = Columns(table, self.settings, stats)
            yield from (cells for _, cells in columns.cells(columns.sides()))


def open_pairs(specs: Sequence[str], settings: DataSettings) -> list[tuple[Side, Side]]:
    """Open each set's two sides. A table holds both, and other files alternate source, target."""
    sides: list[tuple[Side, Side]] = []
    waiting: list[Listing] = []
    for spec in specs:
        listing = None if spec.startswith(("hf:", "builtin:")) else Listing(spec, any_suffix=True)
        if listing is None or any(is_table(file.format) for file in listing.files):
            if waiting:
                break
            table = open_source(spec, settings)
            sides.append((TableSide(table, 0), TableSide(table, 1)))
        elif waiting:
            both = [waiting.pop(), listing]
            sides.append((FileSide(both, 0, settings), FileSide(both, 1, settings)))
        else:
            waiting.append(listing)
    if waiting:
        raise InputError(
            f"{waiting[0].spec} has no partner. Translation takes two aligned files, the source "
            "and then the target (so --valid twice), or one .tsv, .csv or .jsonl with both."
        )
    return sides

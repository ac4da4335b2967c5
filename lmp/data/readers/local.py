"""Read local sources: the user's files, and the code of Python's standard library."""

import os
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmp.data.cache import checksums
from lmp.data.readers import columnar, delimited, fields, json_records, plain
from lmp.data.readers.decoding import NotText, byte_chunks, text_chunks, unfenced
from lmp.data.readers.listing import File, Listing, is_table
from lmp.data.readers.source import Fragment, ReadStats, Source, Table
from lmp.errors import InputError
from lmp.settings import DataSettings

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class LocalSource(Source):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        self._listing = Listing(spec)
        self.spec, self.settings = self._listing.spec, settings
        self.size = sum(file.size for file in self._listing.files)

    def content(self) -> Any:
        files = self._listing.files
        sums = checksums(self.spec, [file.path for file in files])
        return [file.format for file in files], sums, self._listing.skipped

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        for kind, count in self._listing.skipped.items():
            stats.skip(kind, count)
        refusals: list[Exception] = []
        for file in self._listing.files:
            start = stats.position
            try:
                documents = self._open(file, stats)
            except (NotText, fields.NoText) as error:
                # A name such as .txt promises text, so skipping that file would lose some.
                if isinstance(error, NotText) and file.format != "unknown":
                    raise
                stats.skip("binary file" if isinstance(error, NotText) else "textless data file")
                refusals.append(refusals[0] if refusals else error)
            else:
                stats.files += 1
                yield from documents
            stats.position = start + file.size
        if len(refusals) == len(self._listing.files):
            raise refusals[0]

    def tables(self, stats: ReadStats, column: str | None) -> Iterator[Table]:
        files = [file for file in self._listing.files if is_table(file.format)]
        if not files:
            yield from super().tables(stats, column)
        if others := len(self._listing.files) - len(files):
            stats.skip("text file", others)
        for file in files:
            yield self._table(file, stats, column)

    def _table(self, file: File, stats: ReadStats, column: str | None) -> Table:
        if file.format in ("parquet", "arrow"):
            return Table(file.name, "row", columnar.records(file, stats))
        chunks = unfenced(text_chunks(byte_chunks(file, stats), file, self.settings.encoding))
        if file.format in ("csv", "tsv"):
            return Table(file.name, "line", delimited.records(chunks, file, column, stats))
        return Table(file.name, "line", json_records.records(chunks, file))

    def _open(self, file: File, stats: ReadStats) -> Iterator[Fragment]:
        """Read enough to know that `file` holds text and where, then return its documents."""
        wanted = self.settings.field
        if file.format in ("parquet", "arrow"):
            field = fields.Sample(columnar.records(file, ReadStats())).choose(wanted, file.name)
            records = columnar.records(file, stats, columns=list(field[:1]))
            return fields.documents(records, field, f"{file.name}, row", stats)
        if not is_table(file.format):
            chunks = text_chunks(byte_chunks(file, stats), file, self.settings.encoding)
            return plain.documents(chunks, file, self.settings.document, stats)

        sample = fields.Sample(self._table(file, stats, wanted).records)
        # Among other files, a lone JSON object is more often settings than a document.
        by_name = file.format == "json" and sample.count == 1 and len(self._listing.files) > 1
        field = sample.choose(wanted, file.name, by_name)
        return fields.documents(sample.records, field, f"{file.name}, line", stats)


class PythonSource(Source):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        if spec != "builtin:python":
            raise InputError(f"There is no {spec}. The only built-in corpus is builtin:python.")
        self.spec, self.settings = spec, settings
        self._root = sysconfig.get_path("stdlib")
        paths = sorted(_modules(self._root), key=lambda path: path.parts)
        self._files = [File(str(path), path.stat().st_size, "text") for path in paths]
        if not self._files:
            raise InputError(
                f"This Python has no source files in {self._root}. Give your own text."
            )
        self.size = sum(file.size for file in self._files)

    def content(self) -> list[str]:
        return checksums(f"{self.spec}:{self._root}", [file.path for file in self._files])

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        for file in self._files:
            with tokenize.open(file.path) as module:
                text = module.read()
            stats.files += 1
            stats.position += file.size
            # Packages have an empty __init__.py, which is nothing to tell the user about.
            yield from plain.documents([text], file, self.settings.document, ReadStats())


def _modules(root: str) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _LEFT_OUT]
        paths = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from filter(Path.is_file, paths)

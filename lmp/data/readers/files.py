"""Read a source file by file, each in its own format, and report all the bad ones at once."""

import copy
import json
import os
import re
import sysconfig
import tokenize
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TypeVar

from lmp.data.cache import checksums
from lmp.data.manifest import Shard
from lmp.data.readers import columnar, plain, workbooks
from lmp.data.readers.decoding import NotText, lines, text_chunks
from lmp.data.readers.delimited import Delimited
from lmp.data.readers.documents import NoText, documents
from lmp.data.readers.json_records import JsonFile
from lmp.data.readers.listing import TABLES, File, Listing, extract_first, is_for_prepare
from lmp.data.readers.secrets import SECRET_FILE, chunks_without_keys
from lmp.data.readers.source import Fragment, ReadStats, Source, counted
from lmp.data.readers.table import USUAL_NAMES, Table
from lmp.errors import InputError
from lmp.settings import DataSettings

Item = TypeVar("Item")
Reader = Callable[[File, ReadStats], Iterable[Item]]

WIKI_DUMP = r"(?:<\?xml[^>]*>)?\s*<mediawiki\b"
MAILBOX = r"From \S+ .*\d\d:\d\d.*\n[\w-]+: "
_NAMED_FILES = 50
_END_OF_TEXT = "<|endoftext|>"
_JSON_RECORD = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class FileSource(Source):
    files: list[File]

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        return self.each(self.read_file, stats)

    def each(self, read: Reader[Item], stats: ReadStats) -> Iterator[Item]:
        """Yield what `read` finds in each file. After a bad file, the rest are only checked."""
        problems, textless, skip = list[str](), list[InputError](), self.settings.skip_bad
        for file in self.files:
            start = stats.position
            try:
                refuse_pointer(file)
                if problems or skip:  # No part of a bad file may be read.
                    deque(read(file, ReadStats()), maxlen=0)
                yield from read(file, stats) if skip or not problems else ()
            except InputError as error:
                # A name such as .txt promises text, so skipping that file would lose some.
                if type(error) is NoText or (type(error) is NotText and file.format == "unknown"):
                    stats.skipped[
                        "textless data file" if type(error) is NoText else "binary file"
                    ] += 1
                    textless.append(textless[0] if textless else error)
                else:
                    problems.append(str(error))
            stats.position = start + file.size
        if len(textless) == len(self.files):
            raise textless[0]
        if not problems:
            return
        report = "\n".join(problems[:_NAMED_FILES])
        if len(problems) + len(textless) == len(self.files):
            raise InputError(report)
        report = f"{self.label} has {counted(len(problems), 'bad file')}:\n{report}"
        if not skip:
            raise InputError(f"{report}\nTo leave them out, --set data.skip_bad=true.")
        stats.skipped["bad file"] += len(problems)
        stats.warnings.append(report)

    def each_table(
        self, read: Callable[[Table], Iterable[Item]], stats: ReadStats
    ) -> Iterator[Item]:
        """Yield what `read` finds in each table. Text files beside tables are left out."""
        has_tables = any(file.format in TABLES for file in self.files)

        def read_table(file: File, stats: ReadStats) -> Iterable[Item]:
            if file.format in TABLES:
                return read(self.table(file, stats))
            if has_tables:
                stats.skipped["text file"] += 1
                return ()
            if not (kind := self.format_by_content(file)):
                raise InputError(
                    f"{file.name} is not a table. Give CSV, TSV, JSON or Parquet, with a name that "
                    "ends in .csv, .tsv, .json or .parquet."
                )
            return read(self.table(replace(file, format=kind), stats))

        return self.each(read_table, stats)

    def format_by_content(self, file: File) -> str | None:
        """Return the format of a text file whose first lines are all JSON, or all have tabs."""
        first = list(islice(filter(None, map(str.strip, self.lines(file, ReadStats()))), 100))
        if first and all(line.startswith('{"') for line in first):
            return "jsonl"
        return "tsv" if sum("\t" in line for line in first) > 0.9 * len(first) else None

    def lines(self, file: File, stats: ReadStats) -> Iterator[str]:
        chunks = text_chunks(file, self.settings.encoding, stats)
        return lines(self._without_keys(file, chunks, stats, keep_lines=True), file)

    def _lines_of_table(self, file: File, stats: ReadStats) -> Iterator[str]:
        """A table removes private keys cell by cell, so that its rows stay whole."""
        return lines(text_chunks(file, self.settings.encoding, stats), file)

    def _without_keys(
        self, file: File, chunks: Iterator[str], stats: ReadStats, keep_lines: bool = False
    ) -> Iterator[str]:
        if self.settings.keep_secrets:
            return chunks
        return chunks_without_keys(chunks, lambda: stats.count_key(file.name), keep_lines)

    def table(self, file: File, stats: ReadStats) -> Table:
        data = self.settings
        if file.format in ("parquet", "arrow"):
            features = partial(columnar.features, file)
            return Table(file.name, "row", partial(columnar.records, file), data, stats, features)
        named = list(filter(None, (data.field, data.pair_field, data.label_field)))
        if file.format == "xlsx":
            return Table(file.name, "row", partial(workbooks.records, file, named), data, stats)
        if file.format in ("csv", "tsv"):
            rows = Delimited(
                partial(self._lines_of_table, file), "\t" if file.format == "tsv" else ",", named
            )
            if rows.may_be_sentences and not (named or data.as_stored):
                raise InputError(
                    f"{file.name} has no header, and a comma and a space in each line. If each "
                    "line is one text, end its name in .txt. If it is a table, give it a header."
                )
            return Table(file.name, "line", rows.records, data, stats)
        values = JsonFile(partial(text_chunks, file, data.encoding), file, data.field or "")
        return Table(file.name, values.unit, values.records, data, stats, whole=values.whole)

    def read_file(self, file: File, stats: ReadStats) -> Iterator[Fragment]:
        if file.format not in TABLES:
            chunks = text_chunks(file, self.settings.encoding, stats)
            head = next(chunks)
            if re.match(f"{WIKI_DUMP}|{MAILBOX}", head) and not self.settings.as_stored:
                raise InputError(f"{file.name} is mostly markup. {extract_first(file.name)}.")
            if not self._opens_json_lines(head):
                return self._plain(file, head, chain([head], chunks), stats)
            file = replace(file, format="jsonl")
        table = self.table(file, stats)
        # Among other files, a lone JSON object is more often settings than a document.
        is_among_others = file.format == "json" and len(self.files) > 1
        return documents(table, is_among_others and len([*islice(table.preview(), 2)]) == 1)

    def _opens_json_lines(self, head: str) -> bool:
        """Return whether most lines begin as JSON records do, and the first has a text field."""
        names = [self.settings.field.split(".")[0]] if self.settings.field else USUAL_NAMES
        first = [*filter(None, head.lower().split("\n", 100)[:100])] if head[:2] == '{"' else []
        are_records = 2 * sum(line.startswith("{") for line in first) > len(first)
        return are_records and any(f"{json.dumps(name.lower())}:" in first[0] for name in names)

    def _plain(
        self, file: File, head: str, chunks: Iterator[str], stats: ReadStats
    ) -> Iterator[Fragment]:
        unit, separator = self.settings.document, self.settings.separator
        stats.used.add("document")
        chunks = self._without_keys(file, chunks, stats)
        if separator:
            for section in plain.sections(chunks, separator, stats):
                yield from plain.documents(
                    section, file, "section" if unit == "file" else unit, stats
                )
            return
        if _END_OF_TEXT in head and file.format == "text":
            stats.warnings.append(
                f"{file.name} has {_END_OF_TEXT} in it, which is read as text. If it ends "
                f"documents, --set 'data.separator={_END_OF_TEXT}'."
            )
        if _JSON_RECORD.match(head) and (file.format == "text" or len(self.files) == 1):
            stats.warnings.append(
                f"{file.name} looks like JSON, but is read as plain text, with its brackets and "
                "keys. To read the text of its records, end its name in .json."
            )
        yield from plain.documents(chunks, file, unit, stats)


class LocalSource(FileSource):
    def __init__(
        self, spec: str | Listing, settings: DataSettings, any_suffix: bool = False
    ) -> None:
        listing = spec
        if isinstance(listing, str):
            options = {"keep_secrets": settings.keep_secrets, "as_stored": settings.as_stored}
            listing = Listing(listing, any_suffix, **options)
        self._secret_files = [file.name for file in listing.left_out if file.format == SECRET_FILE]
        self.spec, self.settings, self.files = listing.spec, settings, listing.files
        self.size, self._skipped = sum(file.size for file in self.files), listing.skipped
        self.unread_documents = [
            file.name for file in listing.left_out if is_for_prepare(file.path)
        ]

    def content(self) -> Any:
        sums = checksums(self.spec, [file.path for file in self.files])
        left_out = self._skipped, self._secret_files
        return [file.format for file in self.files], sums, left_out

    def each(self, read: Reader[Item], stats: ReadStats) -> Iterator[Item]:
        stats.skipped += self._skipped
        if names := self._secret_files:
            more = " and more" * (len(names) > _NAMED_FILES)
            stats.warnings.append(
                f"Files of keys and passwords are left out: {', '.join(names[:_NAMED_FILES])}{more}"
            )
        return super().each(read, stats)

    def part(self, files: list[File], split: str = "") -> Self:
        """Return a source of only these `files`. One for a `split` gets a name of its own."""
        part = copy.copy(self)
        part.files, part.size = files, sum(file.size for file in files)
        if split:
            part.spec, part._skipped = f"{self.spec} ({split})", Counter()
        return part


class PythonSource(FileSource):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        if spec != "builtin:python":
            raise InputError(f"There is no {spec}. The only built-in corpus is builtin:python.")
        self.spec, self.settings, self._root = spec, settings, sysconfig.get_path("stdlib")
        paths = sorted(_modules(self._root), key=lambda path: path.parts)
        self.files = [File(str(path), path.stat().st_size, "text") for path in paths]
        if not self.files:
            raise InputError(f"This Python has no source in {self._root}. Give your own text.")
        self.size = sum(file.size for file in self.files)

    def content(self) -> list[str]:
        return checksums(f"{self.spec}:{self._root}", [file.path for file in self.files])

    def read_file(self, file: File, stats: ReadStats) -> Iterator[Fragment]:
        with tokenize.open(file.path) as module:
            text = module.read()
        # Packages have an empty __init__.py, which is nothing to tell the user about.
        return self._plain(file, "", iter([text]), stats) if text.strip() else iter(())


class PreparedSource(FileSource):
    """This is the text of some shards in a folder that `lmp prepare` wrote."""

    def __init__(self, folder: Path, shards: list[Shard]) -> None:
        self.spec, self._shards = str(folder), shards
        # The text must stay as it was prepared, which is what the shards' tokens spell.
        self.settings = DataSettings(field="text", keep_secrets=True)

    @cached_property
    def files(self) -> list[File]:  # type: ignore[override]
        paths = [shard.path(Path(self.spec), "text") for shard in self._shards]
        if not all(path.is_file() for path in paths):
            raise InputError(
                f"{self.label} lacks its text, so only its tokens can be used: whole, with its own "
                "tokenizer, and beside unprepared DATA only with data.weights. Copy its text "
                "folder here, or prepare it with the run's tokenizer (lmp prepare --tokenizer)."
            )
        return [File(str(path), path.stat().st_size, "jsonl") for path in paths]

    @property
    def size(self) -> int:  # type: ignore[override]
        return sum(file.size for file in self.files)

    def content(self) -> list[str]:
        return checksums(f"{self.spec}:{self._shards[0].name}", [file.path for file in self.files])


def refuse_pointer(file: File) -> None:
    if 40 < file.size < 200 and os.access(file.path, os.R_OK):
        with file.open() as stored:
            if stored.read().startswith(b"version https://git-lfs"):
                raise InputError(f"{file.name} is a Git LFS pointer. Fetch it with git lfs pull.")


def _modules(root: str) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _LEFT_OUT]
        paths = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from filter(Path.is_file, paths)

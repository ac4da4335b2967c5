"""Files on this machine as a source: each goes to the reader of its format."""

from collections.abc import Iterator
from typing import Any

from lmp.config.schema import DataSettings
from lmp.data.readers import columnar, delimited, fields, json_records, plain
from lmp.data.readers.checksums import checksums
from lmp.data.readers.decoding import NotText, text_chunks, unfenced
from lmp.data.readers.formats import is_table
from lmp.data.readers.listing import File, Listing
from lmp.data.readers.records import Table
from lmp.data.readers.source import Fragment, Source
from lmp.data.readers.streams import byte_chunks
from lmp.data.readers.tally import Tally


class LocalSource(Source):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        self._listing = Listing(spec)
        self.spec, self.settings = self._listing.spec, settings
        self.size = sum(file.size for file in self._listing.files)

    def content(self) -> Any:
        files = self._listing.files
        sums = checksums(self.spec, [file.path for file in files])
        return [file.format for file in files], sums, self._listing.skipped

    def read(self, tally: Tally) -> Iterator[Fragment]:
        for kind, count in self._listing.skipped.items():
            tally.skip(kind, count)
        refusals: list[Exception] = []
        for file in self._listing.files:
            start = tally.position
            try:
                documents = self._open(file, tally)
            except (NotText, fields.NoText) as error:
                # A name such as .txt promises text, so skipping that file would lose some.
                if isinstance(error, NotText) and file.format != "unknown":
                    raise
                tally.skip("binary file" if isinstance(error, NotText) else "textless data file")
                refusals.append(refusals[0] if refusals else error)
            else:
                tally.files += 1
                yield from documents
            tally.position = start + file.size
        if len(refusals) == len(self._listing.files):
            raise refusals[0]

    def tables(self, tally: Tally, column: str | None) -> Iterator[Table]:
        files = [file for file in self._listing.files if is_table(file.format)]
        if not files:
            yield from super().tables(tally, column)
        if others := len(self._listing.files) - len(files):
            tally.skip("text file", others)
        for file in files:
            yield self._table(file, tally, column)

    def _table(self, file: File, tally: Tally, column: str | None) -> Table:
        if file.format in ("parquet", "arrow"):
            return Table(file.name, "row", columnar.records(file, tally))
        chunks = unfenced(text_chunks(byte_chunks(file, tally), file, self.settings.encoding))
        if file.format in ("csv", "tsv"):
            return Table(file.name, "line", delimited.records(chunks, file, column, tally))
        return Table(file.name, "line", json_records.records(chunks, file))

    def _open(self, file: File, tally: Tally) -> Iterator[Fragment]:
        """Read enough to know that `file` holds text and where, then return its documents."""
        wanted = self.settings.field
        if file.format in ("parquet", "arrow"):
            field = fields.Sample(columnar.records(file, Tally())).choose(wanted, file.name)
            records = columnar.records(file, tally, columns=list(field[:1]))
            return fields.documents(records, field, f"{file.name}, row", tally)
        if not is_table(file.format):
            chunks = text_chunks(byte_chunks(file, tally), file, self.settings.encoding)
            return plain.documents(chunks, file, self.settings.document, tally)

        sample = fields.Sample(self._table(file, tally, wanted).records)
        # Among other files, a lone JSON object is more often settings than a document.
        by_name = file.format == "json" and sample.count == 1 and len(self._listing.files) > 1
        field = sample.choose(wanted, file.name, by_name)
        return fields.documents(sample.records, field, f"{file.name}, line", tally)

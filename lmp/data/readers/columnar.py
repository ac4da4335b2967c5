"""Read Parquet and Arrow files as records, a few rows at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import Record
from lmp.errors import InputError

# Rows may be whole books, so a batch is sized in bytes.
_BATCH_BYTES = 2**22
_BATCH_ROWS = 1024


def records(file: File, stats: ReadStats, columns: list[str] | None = None) -> Iterator[Record]:
    """Yield every row, with only `columns` if they are given."""
    import pyarrow

    start, number = stats.position, 0
    try:
        with file.open() as stored:
            for batch in _batches(stored, file.format, columns):
                stats.position = start + stored.tell()
                batch.validate(full=True)  # Arrow trusts the offsets in a file unless asked.
                yield from enumerate(batch.to_pylist(), number + 1)
                number += batch.num_rows
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{file.name} cannot be read as {file.format.title()} ({reason}). "
            "Download or save it again, and do not compress it as a whole."
        ) from error


def features(file: File) -> Mapping[str, Any]:
    from datasets import Features

    with file.open() as stored:
        return Features.from_arrow_schema(next(_batches(stored, file.format, None)).schema)


def _batches(stored: Any, format: str, columns: list[str] | None) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if format == "parquet":
        # With a buffer, a row group is read page by page however large it is.
        table = parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            rows = _batch_rows(group.num_rows, group.total_byte_size)
            yield from table.iter_batches(rows, [index], columns, use_threads=False)
        return
    # Feather files have an index at the end, whereas `datasets` saves bare streams.
    if stored.peek(6).startswith(b"ARROW1"):
        table = ipc.open_file(stored)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = ipc.open_stream(stored)
    for batch in batches:
        batch = batch if columns is None else batch.select(columns)
        rows = _batch_rows(batch.num_rows, batch.nbytes)
        yield from (batch.slice(offset, rows) for offset in range(0, batch.num_rows, rows))


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, size)))

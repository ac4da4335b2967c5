"""Keep records between the steps, in chunks that are small enough to spread over all workers."""

import json
import sys
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from lmp import storage
from lmp.errors import InputError
from lmp.ownership import ANYTHING, Contents
from lmp.terminal import human

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES, CHUNK_RECORDS = 2**22, 2**15
PARSED_BYTES = 128 * 10**6
TEXT, NOTE = "text", "note"
INDEX, _INDEX_FORMAT = "index.json", 1
BATCH = Contents({r"\d{7}\.(chunk|[0-9a-f]{12}\.npz)|index\.json|(member|part)-\d": ANYTHING})
"""The folder of a batch holds its chunks, the findings on each, and an index that counts them."""
# One large file is read on one core, so its chunks are compressed as fast as can be.
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: -1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class Record(NamedTuple):
    source: str
    kind: str
    """This is `TEXT`, `NOTE`, or the media type of a document that is yet to be parsed."""
    data: bytes


class Note(NamedTuple):
    """A note says that something was skipped."""

    source: str
    reason: str
    detail: str = ""
    number: int = 1

    def record(self) -> Record:
        return Record(self.source, NOTE, json.dumps(self).encode())


def unparsed(name: str, kind: str, blocks: Iterable[bytes]) -> Record:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > PARSED_BYTES:
            detail = f"It is larger than {human(PARSED_BYTES, 'B')}."
            return Note(name, "file past a limit", detail).record()
    return Record(name, kind, bytes(data))


def pack(records: list[Record]) -> bytes:
    index = json.dumps([(source, kind, len(data)) for source, kind, data in records]).encode()
    return zstd.compress(b"".join([index, b"\n", *(r.data for r in records)]), options=_OPTIONS)


def load(path: Path) -> list[Record]:
    try:
        content = zstd.decompress(path.read_bytes())
        start = content.index(b"\n") + 1
    except (FileNotFoundError, ValueError, zstd.ZstdError) as error:
        raise InputError(f"{path} is damaged. Run the same command again.") from error
    index = json.loads(content[:start])
    starts = accumulate((size for *_, size in index), initial=start)
    return [
        Record(source, kind, content[at : at + size])
        for (source, kind, size), at in zip(index, starts, strict=False)
    ]


def chunks_in(folder: Path) -> list[Path]:
    """Return the chunks that a batch should have."""
    count = storage.read_sealed(folder / INDEX, _INDEX_FORMAT)["chunks"]
    return [_path(folder, number) for number in range(count)]


def used_settings(folder: Path) -> list[str]:
    """Return the data settings that had an effect on reading a batch."""
    return storage.read_sealed(folder / INDEX, _INDEX_FORMAT)["used"]


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:07}.chunk"


class ChunkWriter:
    """This writes records to numbered chunks, and can take back those of a file that proves bad."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0
        self._records: list[Record] = []
        self._size = 0
        self.used_settings: set[str] = set()

    def add(self, record: Record) -> None:
        self._records.append(record)
        self._size += len(record.data)
        if self._size >= CHUNK_BYTES or len(self._records) == CHUNK_RECORDS:
            self.flush()

    def flush(self) -> None:
        if self._records:
            self._path(self._written).write_bytes(pack(self._records))
            self._written, self._records, self._size = self._written + 1, [], 0

    def close(self) -> None:
        self.flush()
        index = {
            "format": _INDEX_FORMAT,
            "chunks": self._written,
            "used": sorted(self.used_settings),
        }
        storage.write_sealed(self._folder / INDEX, index)

    def position(self) -> tuple[int, int]:
        return self._written, len(self._records)

    def rewind(self, position: tuple[int, int]) -> None:
        written, count = position
        kept = (load(self._path(written)) if written < self._written else self._records)[:count]
        for number in range(written, self._written):
            self._path(number).unlink()
        self._written, self._records = written, kept
        self._size = sum(len(record.data) for record in kept)

    def _path(self, number: int) -> Path:
        return _path(self._folder, number)

"""A file's bytes in chunks, decompressed if its first bytes call for that."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from typing import Any

from lmp.data.readers.limits import CHUNK_BYTES
from lmp.data.readers.listing import File
from lmp.data.readers.tally import Tally
from lmp.errors import InputError

# zstd can expand 32,000 times and its streaming decoder has no cap on output, so input is capped.
_ZSTD_STEP = 1024
_ZSTD_WINDOW = 2**31  # What `zstd --long=31` needs, as the Reddit dumps do.


def byte_chunks(file: File, tally: Tally) -> Iterator[bytes]:
    """Chunks of about `CHUNK_BYTES`. Only the last is shorter, and none is empty."""
    start, compression = tally.position, None
    try:
        with open(file.path, "rb") as stored:  # noqa: PTH123
            if signature := _SIGNATURES.match(stored.peek(10)):
                compression = signature.lastgroup
            for chunk in _DECOMPRESSORS[compression](stored):
                tally.position = start + stored.tell()
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(
                f"Could not read {file.name}: {error.strerror}. Check the file and its permissions."
            ) from error
        problem = "cut short" if isinstance(error, EOFError) else f"damaged ({error})"
        raise InputError(
            f"{file.name}: the {compression} data is {problem}. Download or compress it again."
        ) from error


def _chunks(stream: Any) -> Iterator[bytes]:
    return iter(partial(stream.read, CHUNK_BYTES), b"")


def _opened_with(
    opener: Callable[[BufferedReader], Any], stored: BufferedReader
) -> Iterator[bytes]:
    with opener(stored) as stream:
        yield from _chunks(stream)


def _zstd(stored: BufferedReader) -> Iterator[bytes]:
    """Frame by frame, since the library's file reader takes a file cut short for a whole one."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    frame, output = decompressor.decompressobj(), bytearray()
    while data := (frame.eof and frame.unused_data) or stored.read(_ZSTD_STEP):
        if frame.eof:
            frame = decompressor.decompressobj()
        try:
            output += frame.decompress(data)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from error
        while len(output) >= CHUNK_BYTES:
            yield bytes(output[:CHUNK_BYTES])
            del output[:CHUNK_BYTES]
    if not frame.eof:
        raise EOFError
    if output:
        yield bytes(output)


_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_DECOMPRESSORS: dict[str | None, Callable[[BufferedReader], Iterator[bytes]]] = {
    None: _chunks,
    "gzip": partial(_opened_with, gzip.open),
    "bzip2": partial(_opened_with, bz2.open),
    "xz": partial(_opened_with, lzma.open),
    "zstd": _zstd,
}

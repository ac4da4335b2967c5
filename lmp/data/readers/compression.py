"""Decompress gzip, bzip2, xz and zstd files, which may be several streams joined end to end.

Python's `bz2.open` and `lzma.open` take a damaged later stream for the end of the file.
"""

import bz2
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""Reading a damaged file raises one of these. An `EOFError` means that it is cut short."""
_STORED_BYTES, _BLOCK_BYTES = 2**16, 2**18
_DICTIONARY = b"\x5d\x2a\x4d\x18"  # A .warc.zst opens with the dictionary of its records.
_PADDING = b"\0\r\n"
# The Reddit dumps were written with `zstd --long=31`.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


class Compression(NamedTuple):
    magic: re.Pattern[bytes]
    """Each stream begins with this."""
    decompressor: Callable[..., Any]


_COMPRESSIONS = [
    Compression(re.compile(rb"\x1f\x8b\x08"), partial(zlib.decompressobj, 16 + zlib.MAX_WBITS)),
    Compression(re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2.BZ2Decompressor),
    Compression(re.compile(rb"\xfd7zXZ\x00"), partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)),
    Compression(
        re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
        partial(zstd.ZstdDecompressor, options=_LONG_WINDOW),
    ),
]


def compression_of(stored: io.BufferedReader) -> Compression | None:
    head = stored.peek(10)
    kind = next((kind for kind in _COMPRESSIONS if kind.magic.match(head)), None)
    if kind and head.startswith(_DICTIONARY) and stored.seekable():
        start = stored.tell()
        content = stored.read(8 + int.from_bytes(head[4:8], "little"))[8:]
        stored.seek(start)
        shared = zstd.ZstdDict(zstd.decompress(content) if kind.magic.match(content) else content)
        return kind._replace(decompressor=partial(kind.decompressor, shared))
    return kind


def decompressed(stored: io.BufferedReader) -> io.BufferedReader:
    """Return a stream of the file's content, whether or not it is compressed."""
    if compression := compression_of(stored):
        return as_file(block for block, _ in blocks(stored, compression))
    return stored


def blocks(stored: IO[bytes], compression: Compression) -> Iterator[tuple[bytes, int | None]]:
    """Yield the content. The last block of each stream, whose checksum has then been verified,
    comes with the place in the file where that stream ends."""
    data = b""
    while data or (data := stored.read(_STORED_BYTES)):
        if not (data := data.lstrip(_PADDING)):
            continue
        decompressor = compression.decompressor()
        block = decompressor.decompress(data, _BLOCK_BYTES)
        while not decompressor.eof:
            yield block, None
            data = getattr(decompressor, "unconsumed_tail", b"")  # Only zlib hands input back.
            if not (block or data or (data := stored.read(_STORED_BYTES))):
                raise EOFError("it is cut short")
            block = decompressor.decompress(data, _BLOCK_BYTES)
        data = decompressor.unused_data
        yield block, stored.tell() - len(data)


def as_file(content: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(content))


class _Blocks(io.RawIOBase):
    def __init__(self, content: Iterator[bytes]) -> None:
        self._content = filter(None, content)
        self._block = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._block = self._block or memoryview(next(self._content, b""))
        count = min(len(buffer), len(self._block))
        buffer[:count] = self._block[:count]
        self._block = self._block[count:]
        self._position += count
        return count

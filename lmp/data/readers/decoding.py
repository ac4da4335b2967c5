"""Decompress and decode a file into text with LF line ends. No guess may garble the text."""

import bz2
import codecs
import gzip
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain
from typing import Any

from lmp.data.readers import limits
from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats
from lmp.errors import InputError

# zstd can expand 32,000 times and its streaming decoder has no cap on output, so input is capped.
_ZSTD_STEP = 1024
_ZSTD_WINDOW = 2**31  # What `zstd --long=31` needs, as the Reddit dumps do.
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_MARKS = {"\ufeff".encode(encoding): encoding for encoding in ("utf-8", *_WIDE)}
_CONTROLS = bytes(byte for byte in range(32) if byte not in b"\a\b\t\n\v\f\r\x1a\x1b")
_BINARY_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x7fELF")
_ISO_2022_JP = b"\x1b$B"
_SNIFFED_BYTES = 4096
_OPENING_FENCE = re.compile(r"```\w* *(?=\n)")
_FENCE_LOOKBACK = 100
_RETURNS = re.compile(r"(?<!\r)\r+\n")


def byte_chunks(file: File, stats: ReadStats) -> Iterator[bytes]:
    """Yield decompressed chunks of about `CHUNK_BYTES`. Only the last is shorter; none is empty."""
    start, compression = stats.position, None
    try:
        with open(file.path, "rb") as stored:  # noqa: PTH123
            if signature := _SIGNATURES.match(stored.peek(10)):
                compression = signature.lastgroup
            for chunk in _DECOMPRESSORS[compression](stored):
                stats.position = start + stored.tell()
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
    return iter(partial(stream.read, limits.CHUNK_BYTES), b"")


def _opened_with(
    opener: Callable[[BufferedReader], Any], stored: BufferedReader
) -> Iterator[bytes]:
    with opener(stored) as stream:
        yield from _chunks(stream)


def _zstd(stored: BufferedReader) -> Iterator[bytes]:
    """Decompress frame by frame, since the library's file reader does not notice truncation."""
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
        while len(output) >= limits.CHUNK_BYTES:
            yield bytes(output[: limits.CHUNK_BYTES])
            del output[: limits.CHUNK_BYTES]
    if not frame.eof:
        raise EOFError
    if output:
        yield bytes(output)


_DECOMPRESSORS: dict[str | None, Callable[[BufferedReader], Iterator[bytes]]] = {
    None: _chunks,
    "gzip": partial(_opened_with, gzip.open),
    "bzip2": partial(_opened_with, bz2.open),
    "xz": partial(_opened_with, lzma.open),
    "zstd": _zstd,
}


class NotText(InputError):
    """The file holds binary data."""


def codec_name(encoding: str) -> str:
    """Return the canonical name of `encoding`."""
    try:
        "".encode(encoding)  # Unlike a look-up, this refuses codecs such as base64.
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError) as error:
        raise InputError(
            f'data.encoding "{encoding}" is not a known encoding. '
            "Use a name such as utf-8, cp1252, latin-1, shift_jis or gb18030."
        ) from error
    return "utf-8" if name == "utf-8-sig" else name


def text_chunks(chunks: Iterator[bytes], file: File, encoding: str | None) -> Iterator[str]:
    head = next(chunks, b"")
    encoding = _encoding_of(head[:_SNIFFED_BYTES], file, encoding)
    texts = _decode(chain([head], chunks), file, encoding)
    first = next(texts).lstrip("\ufeff")
    texts = chain([first], texts)
    if _ends_lines_with_cr(first, file):
        # These are classic Mac line ends. In any other file a lone CR is part of its line.
        return (text.replace("\r", "\n") for text in _with_unix_line_ends(texts))
    return _with_unix_line_ends(texts)


def unfenced(chunks: Iterator[str]) -> Iterator[str]:
    """Strip a Markdown code fence that was copied with the data. Lines keep their numbers."""
    held = next(chunks, "")
    if not (fence := _OPENING_FENCE.match(held)):
        yield from chain([held], chunks)
        return
    held = held[fence.end() :]
    for chunk in chunks:
        held += chunk
        yield held[:-_FENCE_LOOKBACK]
        held = held[-_FENCE_LOOKBACK:]
    yield held.rstrip().removesuffix("\n```")


def unix_line_ends(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n")
        if "\r\n" in text:  # CRLF that was converted twice.
            text = _RETURNS.sub("\n", text)
    return text


def lines(chunks: Iterable[str], file: File) -> Iterator[str]:
    """Yield whole lines without their ends. Only LF ends one, unlike with `str.splitlines`."""
    parts: list[str] = []
    length, number = 0, 1
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        length += len(whole[0] if whole else rest)
        if length > limits.RECORD_CHARACTERS:
            raise limits.record_too_long(f"{file.name}, line {number}")
        if whole:
            whole[0] = "".join([*parts, whole[0]])
            parts, length, number = [], len(rest), number + len(whole)
            yield from whole
        parts.append(rest)
    if length:
        yield "".join(parts)


def file_lines(file: File, encoding: str | None, stats: ReadStats) -> Iterator[str]:
    chunks = text_chunks(byte_chunks(file, stats), file, encoding and codec_name(encoding))
    return lines(chunks, file)


def _encoding_of(head: bytes, file: File, given: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    controls = len(head) - len(head.translate(None, _CONTROLS))
    if b"\0" in head and (wide := next((e for e in _WIDE if _is_wide_text(head, e)), None)):
        return wide
    is_binary = head.startswith(_BINARY_SIGNATURES) or controls > max(2, len(head) // 50)
    if given and given.startswith(("utf-16", "utf-32")):
        if not controls and _prefix(head, "utf-8") and (b" " in head or b"\n" in head):
            return "utf-8"
        if file.format != "unknown" or not is_binary or _prefix(head, given):
            return given if given in _WIDE else f"{given}-le"
    if is_binary:
        raise NotText(
            f"{file.name} holds binary data, not text. If it is UTF-16 or UTF-32, say so with "
            "--set data.encoding=utf-16-le or the like; otherwise leave it out."
        )
    if not given and _ISO_2022_JP in head and head.isascii():
        raise InputError(
            f"{file.name} is not UTF-8: it switches to Japanese at offset "
            f"{head.index(_ISO_2022_JP)}. Use --set data.encoding=iso2022_jp."
        )
    return given or "utf-8"


def _ends_lines_with_cr(head: str, file: File) -> bool:
    if "\n" not in head:
        return "\r" in head[:-1]
    # The cells of a table may hold LF whatever ends its rows, so there the first line decides.
    return file.format in ("csv", "tsv") and "\r" in head.partition("\n")[0].rstrip("\r")


def _is_wide_text(head: bytes, encoding: str) -> bool:
    """Return whether `head` is text in `encoding`. A wrong one loses the spaces and line ends."""
    text = _prefix(head, encoding)
    if not (" " in text or "\n" in text or (len(text) > 1 and text.isascii())):
        return False
    odd = sum(unicodedata.category(c) in ("Cc", "Cn", "Co") for c in text if c not in "\t\n\f\r")
    return odd <= len(text) // 100


def _prefix(data: bytes, encoding: str) -> str:
    """Decode `data`, which may end inside a character. Return "" if it is not in `encoding`."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError:
        return ""


def _decode(chunks: Iterable[bytes], file: File, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    # Legacy encodings accept UTF-8 too, and garble it. As other text is hardly ever valid UTF-8,
    # the first chunk beyond ASCII decides, and a folder may hold files of both kinds.
    undecided = not encoding.startswith("utf-")
    end = 0
    for chunk in chain(chunks, [b""]):
        if undecided and not chunk.isascii():
            undecided = False
            if not _prefix(chunk, "utf-8").isascii():
                encoding, decoder = "utf-8", codecs.getincrementaldecoder("utf-8")()
        end += len(chunk)
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            offset = end - len(error.object) + error.start
            example = "shift_jis" if encoding == "cp1252" else "cp1252"
            raise InputError(
                f"{file.name} is not valid {encoding.upper()}: byte "
                f"0x{error.object[error.start]:02x} at offset {offset}. Name its encoding, "
                f"as in --set data.encoding={example}, or save it as UTF-8."
            ) from error


def _with_unix_line_ends(texts: Iterable[str]) -> Iterator[str]:
    held = ""
    for text in texts:
        text, held = held + text, ""
        if text.endswith("\r"):  # Its LF may begin the next chunk.
            cut = max(len(text.rstrip("\r")), len(text) - limits.CHUNK_BYTES)
            text, held = text[:cut], text[cut:]
        yield unix_line_ends(text)
    yield held

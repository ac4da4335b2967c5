"""Decompress and decode a file into text with LF line ends."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from itertools import chain

from lmp.data.readers import limits
from lmp.data.readers.compression import DAMAGE, decompressed
from lmp.data.readers.listing import File
from lmp.data.readers.source import ReadStats
from lmp.errors import InputError

_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_RETURNS = re.compile(r"(?<!\r)\r+\n")


class NotText(InputError):
    """The file holds binary data."""


def text_chunks(file: File, encoding: str | None, stats: ReadStats) -> Iterator[str]:
    """Yield the text of `file`. The `encoding` is that of a file which is not Unicode."""
    chunks = _decoded(file, encoding and codecs.lookup(encoding).name, stats)
    head = next(chunks, "").lstrip("\ufeff")
    # The cells of a table may hold LF whatever ends its rows, so there the first line decides.
    start = head.partition("\n")[0].rstrip("\r") if file.format in ("csv", "tsv") else head[:-1]
    # Unless CR ends the lines, as on a classic Mac, a lone one is part of its line.
    is_mac = "\r" in start and "\n" not in start
    held = ""
    for chunk in chain([head], chunks):
        text = held + chunk
        cut = max(len(text.rstrip("\r")), len(held))  # The LF of a CR may begin the next chunk.
        text, held = unix_line_ends(text[:cut]), text[cut:]
        yield text.replace("\r", "\n") if is_mac else text
    yield held.replace("\r", "\n") if is_mac else held


def lines(chunks: Iterator[str], file: File) -> Iterator[str]:
    """Yield whole lines without their ends. Only LF ends one, unlike with `str.splitlines`."""
    rest, number = "", 1
    for chunk in chunks:
        first, *others = chunk.split("\n")
        rest += first
        if len(rest) > limits.RECORD_CHARACTERS:
            raise limits.record_too_long(f"{file.name}, line {number}")
        if others:
            yield from (rest, *others[:-1])
            rest, number = others[-1], number + len(others)
    if rest:
        yield rest


def unix_line_ends(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n")
        if "\r\n" in text:  # CRLF that was converted twice.
            text = _RETURNS.sub("\n", text)
    return text


def byte_chunks(file: File, stats: ReadStats) -> Generator[bytes, None, None]:
    start = stats.position
    try:
        with file.open() as stored:
            stream = decompressed(stored)
            while chunk := stream.read(limits.CHUNK_BYTES):
                stats.position = start + stored.tell()
                yield chunk
    except DAMAGE as error:
        raise InputError(
            f"Could not read {file.name}: {getattr(error, 'strerror', None) or error}. "
            "Check its permissions, or download it again."
        ) from error


def _decoded(file: File, named: str | None, stats: ReadStats) -> Iterator[str]:
    chunks = byte_chunks(file, stats)
    head = next(chunks, b"")
    encoding: str = json.detect_encoding(head)  # This knows UTF-8, UTF-16 and UTF-32.
    # ASCII is the same in UTF-8 and in the named encoding, so the first other chunk decides.
    is_open = named is not None and encoding == "utf-8"
    decoder, end = codecs.getincrementaldecoder(encoding)(), 0
    for chunk in chain([head], chunks, [b""]):
        if is_open and not _is_mostly_utf8(chunk):
            encoding = f"{named}-le" if named in ("utf-16", "utf-32") else str(named)
            decoder = codecs.getincrementaldecoder(encoding)()
        is_open = is_open and encoding == "utf-8" and chunk.isascii()
        if not end:
            _refuse_binary(file, head, encoding, is_named=named is not None)
        end += len(chunk)
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if encoding.startswith("utf-8") and _is_mostly_utf8(chunk):
                remedy = "The rest is UTF-8, so remove the stray bytes: iconv -c -f utf-8 -t utf-8"
            else:
                other = "shift_jis" if named == "cp1252" else "cp1252"
                remedy = f"Name its encoding, as in --set data.encoding={other}"
            raise InputError(
                f"{file.name} is not valid {encoding.upper()}: byte "
                f"0x{error.object[error.start]:02x} at offset "
                f"{end - len(error.object) + error.start}. {remedy}"
            ) from error


def _is_mostly_utf8(data: bytes) -> bool:
    """Return whether a legacy encoding would garble `data`, which it would do without an error."""
    text = data.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= beyond_ascii and not re.search(
        r"[ \n]\0|\0[ \n]|\x1b\$B", text
    )


def is_binary(start: bytes) -> bool:
    return _has_controls(start.decode(json.detect_encoding(start), "replace"))


def _has_controls(head: str) -> bool:
    return len(_CONTROL.findall(head)) > max(2, len(head) // 50)


def _refuse_binary(file: File, start: bytes, encoding: str, is_named: bool) -> None:
    head = start[:4096].decode(encoding, "replace")
    # Most bytes are valid UTF-16, but they then hold no white space. Chinese holds none either,
    # so a named encoding and a suffix vouch for it.
    may_be_noise = encoding.endswith(("-le", "-be")) and not (is_named and file.format != "unknown")
    is_noise = may_be_noise and not (head.isascii() or re.search(r"[ \n]", head))
    is_noise |= _has_controls(head) or "\x1b$B" in head
    if is_noise or head.startswith(("%PDF-", "PK\x03\x04")):
        raise NotText(
            f"{file.name} holds binary data, not text. If it is in an encoding such as utf-16-le "
            "or iso2022_jp, name that in data.encoding. Otherwise leave it out."
        )

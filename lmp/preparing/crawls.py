"""Read the pages and documents of a WARC file, or the texts of a WET file."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lmp import extras
from lmp.data.readers import compression
from lmp.data.readers.listing import File
from lmp.data.readers.secrets import SECRET_FILE, is_secret_name
from lmp.errors import InputError
from lmp.preparing import archives
from lmp.preparing.chunks import Note, Record, unparsed
from lmp.preparing.inputs import left_out
from lmp.preparing.parsers import HTML, PARSERS

# Under these addresses, wget and wpull store their logs and their arguments, with any password.
_CRAWLER_RECORDS = ("metadata:", "urn:x-wpull:")
_LOGIN = re.compile(r"(?<=://)[^/@]*@")


def records(name: str, file: File, keep_secrets: bool) -> Iterator[Record]:
    extras.require("warcio", f"Reading {name}")
    from warcio.archiveiterator import ArchiveIterator

    others = Counter[str]()
    with archives.opened(file) as content:
        for entry in ArchiveIterator(content):
            if entry.rec_type not in ("response", "resource", "conversion"):
                continue
            address = str(entry.rec_headers.get_header("WARC-Target-URI"))
            source = f"{name}#{_LOGIN.sub('', address)}"
            headers = entry.http_headers or entry.rec_headers
            declared = headers.get_header("Content-Type", "").lower().replace(" ;", ";")
            declared = declared.replace("application/xhtml+xml", HTML)
            is_error = entry.http_headers and entry.http_headers.get_statuscode() != "200"
            if is_error or declared.partition(";")[0] not in PARSERS:
                others["crawl record without text"] += 1
            elif entry.rec_headers.get_header("WARC-Truncated"):
                others["page that the crawler cut short"] += 1
            elif not keep_secrets and _is_secret_record(address, declared):
                yield left_out(source, SECRET_FILE).record()
            else:
                record = _payload(source, declared, entry)
                if getattr(entry.raw_stream, "limit", 0) and not entry.raw_stream.read(1):
                    raise EOFError("cut short")
                yield record
    for reason, count in others.items():
        yield Note(name, reason, number=count).record()


def _payload(source: str, media_type: str, entry: Any) -> Record:
    from warcio.bufferedreaders import ChunkedDataReader

    def header(name: str) -> str:
        return (entry.http_headers.get_header(name, "") if entry.http_headers else "").lower()

    coding, stream = header("Content-Encoding").strip(), entry.raw_stream
    if header("Transfer-Encoding"):
        entry.http_headers.replace_header("Transfer-Encoding", header("Transfer-Encoding"))
    if coding not in ("br", "zstd"):
        return unparsed(source, media_type, archives.blocks(entry.content_stream))
    stream = ChunkedDataReader(stream) if "chunked" in header("Transfer-Encoding") else stream
    stored = unparsed(source, media_type, archives.blocks(lambda: stream))
    try:
        with archives.unpacking():
            return unparsed(source, media_type, _decoded(coding, stored.data))
    except InputError as error:
        return Note(source, "unreadable file", f"Its {coding} compression fails. {error}").record()


def _decoded(coding: str, data: bytes) -> Iterator[bytes]:
    """Yield a little at a time, so that the limit on a page's size stops a bomb."""
    if coding == "zstd":
        stored = compression.as_file(iter([data]))
        yield from archives.blocks(lambda: compression.decompressed(stored))
        return
    import brotli

    decompressor = brotli.Decompressor()
    while not decompressor.is_finished():
        block, data = decompressor.process(data, output_buffer_limit=2**20), b""
        if not (block or decompressor.is_finished()):
            raise EOFError("cut short")
        yield block


def _is_secret_record(address: str, media_type: str) -> bool:
    if address.lower().startswith(_CRAWLER_RECORDS):
        return True
    # A web page called "credentials" is only about them.
    file_name = address.partition("?")[0].rpartition("/")[2]
    return is_secret_name(file_name) and not media_type.startswith(HTML)

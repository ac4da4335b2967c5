"""Extract the text of one document. These functions run in a child process, with limits."""

import codecs
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from lmp.preparing.formats import Document, cells, mail, markup, odt, pdf, rtf, wiki, word

HTML, PLAIN, PDF, EPUB = "text/html", "text/plain", "application/pdf", "application/epub+zip"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
ODT, RTF = "application/vnd.oasis.opendocument.text", "application/rtf"
MAIL, WIKI, SUBTITLES = "message/rfc822", "text/x-wiki", "text/vtt"
NOTEBOOK = "application/x-ipynb+json"
# Control characters, private ones and those that stand for a lost one; and base64 or hex.
_DEBRIS = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f\x80-\x9f\ue000-\uf8ff\ufffd]|[A-Za-z0-9+/=]{60,}")
_MOST_DEBRIS = 0.25


def parse(media_type: str, data: bytes, encoding: str | None) -> tuple[str, Counter[str]]:
    """Return the text, and a count of what it lacks.

    The `encoding` is that of a document which does not declare its own.
    """

    def decode(content: bytes) -> str:
        return _decoded(content, media_type, encoding).replace("\r\n", "\n")

    document = Document(data, decode)
    return PARSERS[media_type.partition(";")[0]].extract(document), +document.left_out


def is_debris(text: str) -> bool:
    """Say whether an extracted text is no language, as from a font that names no characters."""
    return sum(map(len, _DEBRIS.findall(text))) > _MOST_DEBRIS * len("".join(text.split()))


def _decoded(data: bytes, media_type: str, encoding: str | None) -> str:
    """Decode a page by its byte-order mark, its HTTP header or its own declaration."""
    from w3lib import encoding as web

    # Pages often declare another encoding wrongly, but no text is valid UTF-8 by chance.
    if not data.isascii():
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    declared = web.read_bom(data)[0] or web.http_content_type_encoding(media_type)
    declared = declared or web.html_body_declared_encoding(data)
    if declared and codecs.lookup(declared).name != "utf-8":
        return web.html_to_unicode(media_type, data)[1]
    text = data.decode("utf-8-sig", "replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * text.count("\ufffd") > beyond_ascii:  # These are more than a few stray bytes.
        if not encoding:
            raise ValueError(
                "it is not UTF-8, and declares no other encoding. Name its encoding, as in "
                "--set data.encoding=cp1252"
            )
        return data.decode(encoding)
    return text


class Parser(NamedTuple):
    extract: Callable[[Document], str]
    package: str


PARSERS = {
    HTML: Parser(markup.page, "trafilatura"),
    PLAIN: Parser(lambda document: document.text, "w3lib"),
    PDF: Parser(pdf.pdf, "pypdfium2"),
    DOCX: Parser(word.docx, "lxml"),
    ODT: Parser(odt.odt, "lxml"),
    RTF: Parser(rtf.rtf, "striprtf"),
    EPUB: Parser(markup.epub, "cssselect2"),
    MAIL: Parser(mail.message, "lxml"),
    WIKI: Parser(wiki.article, "mwparserfromhell"),
    SUBTITLES: Parser(cells.subtitles, "w3lib"),
    NOTEBOOK: Parser(cells.notebook, "w3lib"),
}

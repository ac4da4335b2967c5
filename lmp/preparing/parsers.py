"""Extract the text of one document. These functions run in a child process, with limits."""

import codecs
import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

HTML, PLAIN, PDF, EPUB = "text/html", "text/plain", "application/pdf", "application/epub+zip"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_UNZIPPED_BYTES = 512 * 10**6
_BLOCKS = (
    *("p", "div", "h1", "h2", "h3", "h4", "h5", "h6", "li", "dt", "dd", "tr", "pre"),
    *("blockquote", "section", "figcaption"),
)
# These stand for white space that must survive while the rest is collapsed. XML never has them.
_PARAGRAPH, _LINE, _SPACE = "\ufdd0", "\ufdd1", "\ufdd2"


Decode = Callable[[bytes], str]


def parse(media_type: str, data: bytes, encoding: str | None) -> str:
    """Return the text. The `encoding` is that of a page which does not declare its own."""

    def decode(content: bytes) -> str:
        return _decoded(content, media_type, encoding).replace("\r\n", "\n")

    return PARSERS[media_type.partition(";")[0]].extract(data, decode)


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


def _page(data: bytes, decode: Decode) -> str:
    import trafilatura

    markup = decode(data)
    if not re.search("<html", markup, re.I):  # The tag is optional, but trafilatura looks for it.
        markup = f"<html>{markup}</html>"
    return trafilatura.extract(markup, include_comments=False) or ""


def _pdf(data: bytes, _: Decode) -> str:
    import pypdfium2

    with pypdfium2.PdfDocument(data) as document:
        pages = [page.get_textpage().get_text_range().strip() for page in document]
    # PDFium marks a hyphen that only broke a word at the end of a line.
    return re.sub("[\x02\ufffe]", "", "\n\n".join(filter(None, pages))).replace("\r\n", "\n")


def _docx(data: bytes, _: Decode) -> str:
    import docx

    _unzipped(data)
    body = docx.Document(io.BytesIO(data)).element.body
    return "\n\n".join(filter(str.strip, _word_blocks(body)))


def _word_blocks(parent: Any) -> Iterator[str]:
    """Yield the paragraphs and tables. Tracked changes are read as if they were accepted."""
    for element in parent:
        if element.tag.endswith("}p"):
            runs = element.xpath(".//w:r[not(ancestor::w:del or ancestor::w:moveFrom)]")
            yield "".join(run.text for run in runs if not run.xpath("ancestor::w:txbxContent"))
        elif element.tag.endswith("}tbl"):
            yield "\n".join(_word_blocks(element))
        elif element.tag.endswith("}tr"):
            yield "\t".join(_word_blocks(element))
        elif element.tag.endswith("}tc"):
            yield " ".join(_word_blocks(element))
        else:  # Content controls may wrap any of these.
            yield from _word_blocks(element)


def _epub(data: bytes, decode: Decode) -> str:
    from lxml import etree

    book = _unzipped(data)

    def elements(path: str, tag: str) -> list[Any]:
        parser = etree.XMLParser(resolve_entities=False)
        return etree.fromstring(book.read(path), parser).findall(f".//{{*}}{tag}")

    package = elements("META-INF/container.xml", "rootfile")[0].get("full-path")
    links = {item.get("id"): unquote(item.get("href")) for item in elements(package, "item")}
    spine = (links[item.get("idref")] for item in elements(package, "itemref"))
    chapters = [posixpath.normpath(posixpath.join(package, "..", link)) for link in spine]
    if (locks := "META-INF/encryption.xml") in book.namelist():
        locked = {unquote(item.get("URI")) for item in elements(locks, "CipherReference")}
        if locked.intersection(chapters):  # Free books encrypt only their fonts.
            raise ValueError("it is encrypted")
    return "\n\n".join(filter(None, (_chapter(decode(book.read(path))) for path in chapters)))


def _chapter(markup: str) -> str:
    """Return all the text of an XHTML file. Unlike a web page, it has nothing to leave out."""
    from lxml import etree, html

    # An HTML parser would take <title/> for an opening tag, and all that follows for the title.
    markup = re.sub(r"<\?xml.*?>|<(title|script|style)\b[^>]*/>", "", markup)
    root = html.document_fromstring(markup.strip() or "<p/>")
    etree.strip_elements(root, "head", "script", "style", "rt", with_tail=False)
    for listing in root.iter("pre"):
        text, listing[:] = listing.text_content(), []
        listing.text = text.replace("\n", _LINE).replace(" ", _SPACE)
    for element in root.iter("br", "td", "th"):
        element.tail = (_LINE if element.tag == "br" else " ") + (element.tail or "")
    for element in root.iter(*_BLOCKS):
        element.text = _PARAGRAPH + (element.text or "")
        element.tail = _PARAGRAPH + (element.tail or "")
    text = re.sub(f" ?{_LINE} ?", "\n", re.sub("[ \t\r\n]+", " ", root.text_content()))
    paragraphs = (paragraph.strip() for paragraph in text.split(_PARAGRAPH))
    return "\n\n".join(filter(None, paragraphs)).replace(_SPACE, " ")


def _unzipped(data: bytes) -> zipfile.ZipFile:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is encrypted, or in an older format")
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(member.file_size for member in archive.infolist()) > _UNZIPPED_BYTES:
        raise MemoryError
    return archive


class Parser(NamedTuple):
    extract: Callable[[bytes, Decode], str]
    package: str


PARSERS = {
    HTML: Parser(_page, "trafilatura"),
    PLAIN: Parser(lambda data, decode: decode(data), "w3lib"),
    PDF: Parser(_pdf, "pypdfium2"),
    DOCX: Parser(_docx, "docx"),
    EPUB: Parser(_epub, "trafilatura"),
}

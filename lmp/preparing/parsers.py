"""Extract the text of one document. These functions run in the process of `sandbox.py`."""

import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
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


def parse(media_type: str, data: bytes) -> str:
    return PARSERS[media_type.partition(";")[0]].extract(data, media_type)


def _decoded(data: bytes, media_type: str) -> str:
    """Decode a page by its byte-order mark, its HTTP header or its own declaration."""
    from charset_normalizer import detect
    from w3lib.encoding import html_to_unicode

    def guess(data: bytes) -> str | None:
        return detect(data)["encoding"]

    return html_to_unicode(media_type, data, auto_detect_fun=guess)[1].replace("\r\n", "\n")


def _page(data: bytes, media_type: str) -> str:
    import trafilatura

    return trafilatura.extract(_decoded(data, media_type), include_comments=False) or ""


def _pdf(data: bytes, _: str) -> str:
    import pypdfium2

    with pypdfium2.PdfDocument(data) as document:
        pages = [page.get_textpage().get_text_range().strip() for page in document]
    # PDFium marks a hyphen that only broke a word at the end of a line.
    return re.sub("[\x02\ufffe]", "", "\n\n".join(filter(None, pages))).replace("\r\n", "\n")


def _docx(data: bytes, _: str) -> str:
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
            rows = ([" ".join(_word_blocks(cell)) for cell in row.tc_lst] for row in element.tr_lst)
            yield "\n".join(map("\t".join, rows))
        else:
            yield from _word_blocks(element)


def _epub(data: bytes, _: str) -> str:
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
    return "\n\n".join(filter(None, (_chapter(book.read(path)) for path in chapters)))


def _chapter(data: bytes) -> str:
    """Return all the text of an XHTML file. Unlike a web page, it has nothing to leave out."""
    from lxml import etree, html

    # An HTML parser would take <title/> for an opening tag, and all that follows for the title.
    markup = re.sub(r"<\?xml.*?>|<(title|script|style)\b[^>]*/>", "", _decoded(data, HTML))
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
    extract: Callable[[bytes, str], str]
    package: str


PARSERS = {
    HTML: Parser(_page, "trafilatura"),
    PLAIN: Parser(_decoded, "w3lib"),
    PDF: Parser(_pdf, "pypdfium2"),
    DOCX: Parser(_docx, "docx"),
    EPUB: Parser(_epub, "trafilatura"),
}

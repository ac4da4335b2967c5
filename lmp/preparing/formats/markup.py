"""Read web pages and EPUB books."""

import html
import posixpath
import re
from functools import cache
from typing import Any
from urllib.parse import unquote

from lmp.preparing.formats import Document, formulas, name_of, xml
from lmp.preparing.formats.lists import numeral
from lmp.preparing.formats.styles import Styles

_BLOCKS = (
    *("p", "div", "h1", "h2", "h3", "h4", "h5", "h6", "li", "dt", "dd", "tr", "pre"),
    *("blockquote", "section", "figcaption", "aside", "caption"),
)
# These stand for white space that must survive while the rest is collapsed. XML never has them.
_PARAGRAPH, _LINE, _SPACE = "\ufdd0", "\ufdd1", "\ufdd2"
_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.I)
_SHIFTED = re.compile(r"vertical-align\s*:\s*(sup|sub)", re.I)
_FLOATED = re.compile(r"float\s*:\s*(left|right)", re.I)
_SPACED = re.compile(r"(margin|padding)-right\s*:\s*[0.]*[1-9]", re.I)
_SET_APART = re.compile(r"display\s*:\s*block", re.I)
_NUMERALS = {"none": "", "disc": "", "decimal": "1", "lower-roman": "i", "upper-roman": "I"}
_NUMERALS |= {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A"}
_LIST_STYLE = re.compile(rf"list-style(?:-type)?\s*:[^;]*?({'|'.join(_NUMERALS)})")
_NOTE_MARK = re.compile(r"\[[^\]]{1,20}\]|[*†‡]+")
# These show a formula again, as a picture or as styled letters, beside its MathML.
_RENDERINGS = re.compile("katex-html|mwe-math-fallback|MathJax_Preview")
_NUMBERED_LINES = 5  # An edition numbers every fifth or tenth line.
_UTF8_NAME = 0x800


def page(document: Document) -> str:
    import trafilatura

    tree = _tree(document.text)
    _as_it_reads(tree)
    for item in tree.xpath("//td//li"):  # trafilatura drops a list within a table.
        item.tail = " "
    for element in tree.xpath("//td//li | //td//ul | //td//ol"):
        element.drop_tag()
    return trafilatura.extract(tree, include_comments=False) or ""


def epub(document: Document) -> str:
    book = document.unzipped()
    # Many programs write UTF-8 names without the flag that says so.
    names = {
        info.filename.encode("cp437").decode(errors="replace"): info.filename
        for info in book.infolist()
        if not info.flag_bits & _UTF8_NAME
    }

    def read(path: str) -> bytes:
        return book.read(names.get(path, path))

    def elements(path: str, tag: str) -> list[Any]:
        return xml(read(path)).findall(f".//{{*}}{tag}")

    package = elements("META-INF/container.xml", "rootfile")[0].get("full-path")
    links = {item.get("id"): unquote(item.get("href")) for item in elements(package, "item")}
    spine = (links[item.get("idref")] for item in elements(package, "itemref"))
    chapters = [posixpath.normpath(posixpath.join(package, "..", link)) for link in spine]
    if (locks := "META-INF/encryption.xml") in book.namelist():
        locked = {unquote(item.get("URI")) for item in elements(locks, "CipherReference")}
        if locked.intersection(chapters):  # Free books encrypt only their fonts.
            raise ValueError("it is encrypted")

    @cache
    def styles(*sheets: str) -> Styles:
        return Styles([*sheets])

    def chapter(path: str) -> str:
        root, sheets = _tree(document.decode(read(path))), []
        for own in root.xpath("//style | //link[@rel='stylesheet']"):
            linked = posixpath.normpath(posixpath.join(path, "..", unquote(own.get("href", ""))))
            is_stored = own.tag == "link" and names.get(linked, linked) in book.NameToInfo
            sheets.append(read(linked).decode(errors="replace") if is_stored else own.text or "")
        styles(*sheets).inline(root)
        document.left_out["line number"] += _place_numbers(root)
        return _text_under(root)

    return "\n\n".join(filter(None, map(chapter, chapters)))


def _place_numbers(root: Any) -> int:
    """Part a verse's number from its first word. Remove, and count, the numbers in the margin."""
    removed = 0
    for span in root.xpath("//span[@style and not(*)]"):
        style, text = span.get("style"), (span.text or "").strip()
        is_initial = len(text) == 1 and (span.tail or " ")[0].isdecimal()
        if not text.isdecimal() or is_initial:
            continue
        if _FLOATED.search(style) and int(text[-1]) % _NUMBERED_LINES == 0:
            span.text, removed = "", removed + 1
        elif _FLOATED.search(style) or _SPACED.search(style):
            span.text = f" {text} "
    return removed


def all_text(markup: str) -> str:
    """Return the text of a chapter or a message. Unlike a web page, it has nothing to leave out."""
    return _text_under(_tree(markup))


def _text_under(root: Any) -> str:
    from lxml import etree

    _as_it_reads(root)
    for element in [*root.iter()]:
        is_repeat = element.tag == "epub:case"  # The epub:default after it says the same.
        if is_repeat or (_is_styled_away(element) and not element.get("data-formula")):
            element.tag = "style" if element.tag not in ("html", "body") else element.tag
    etree.strip_elements(root, "head", "script", "style", with_tail=False)
    for listing in root.iter("pre"):
        text, listing[:] = listing.text_content(), []
        listing.text = text.replace("\n", _LINE).replace(" ", _SPACE)
    for element in root.iter("br", "td", "th"):
        element.tail = (_LINE if element.tag == "br" else " ") + (element.tail or "")
    for element in root.iter("span"):
        is_block = _SET_APART.search(element.get("style", ""))
        if is_block and not element.text_content().rstrip().endswith(_LINE):
            element.tail = _LINE + (element.tail or "")
    for numbered in root.iter("ol"):
        _number_items(numbered)
    for element in root.iter(*_BLOCKS):
        element.text = _PARAGRAPH + (element.text or "")
        element.tail = _PARAGRAPH + (element.tail or "")
    text = re.sub(f" ?{_LINE} ?", "\n", re.sub("[ \t\r\n]+", " ", root.text_content()))
    paragraphs = (paragraph.strip() for paragraph in text.split(_PARAGRAPH))
    return "\n\n".join(filter(None, paragraphs)).replace(_SPACE, " ")


def _number_items(numbered: Any) -> None:
    if next(numbered.iterancestors("nav"), None) is not None:  # Contents are shown without numbers.
        return
    number = numbered.get("start", "1")
    for item in numbered.iterchildren("li"):
        number = item.get("value", number)
        number = int(number) if str(number).isdecimal() else 1
        styled = _LIST_STYLE.search(f"{item.get('style', '')};{numbered.get('style', '')}")
        if one := _NUMERALS[styled[1]] if styled else numbered.get("type", "1"):
            first = item if (item.text or "").strip() or not len(item) else item[0]
            first.text = f"{numeral(number, one)}. {first.text or ''}"
        number += 1


def _tree(markup: str) -> Any:
    from lxml import html as library

    # An HTML parser would take <title/> for an opening tag, and all that follows for the title.
    # Old pages never close <font>, and the parser stops at a certain depth.
    markup = re.sub(r"(?i)<\?xml.*?>|<(title|script|style)\b[^>]*/>|</?font\b[^>]*>", "", markup)
    markup = re.sub(r"(?s)<!\[CDATA\[(.*?)\]\]>", lambda data: html.escape(data[1]), markup)
    markup = re.sub("[\0-\x08\x0b\x0e-\x1f\ufffe\uffff]", "", markup).replace("\f", "\n")
    parser = library.HTMLParser(huge_tree=True, remove_comments=True, remove_pis=True)
    root = library.document_fromstring(f"{markup.strip()}<p></p>", parser)
    if any("depth" in error.message for error in parser.error_log):
        raise ValueError("its elements are nested too deeply")
    return root


def _as_it_reads(root: Any) -> None:
    """Turn formulas and raised text into text, and remove what a reader does not see."""
    for element in reversed([*root.iter()]):  # Inner elements come before those around them.
        name, text = name_of(element), None
        shifted = name in ("span", "a") and _SHIFTED.search(element.get("style", ""))
        if shifted and not element.xpath("ancestor::sup | ancestor::sub | .//sup | .//sub"):
            element.tag = name = shifted[1].lower()
        if name == "math":
            text = formulas.from_mathml(element)
        elif name == "script" and element.get("type", "").startswith("math/tex"):
            text = f"${element.text or ''}$"
        elif name in ("rt", "rp", "rtc") or _is_note_mark(element) or _is_hidden(element):
            text = ""
        elif name in ("sup", "sub"):
            text = (formulas.raised if name == "sup" else formulas.lowered)(element.text_content())
        elif name in ("ruby", "rb") or element.get("data-formula"):
            text = element.text_content()
        if text is not None and (parent := element.getparent()) is not None:
            if text.startswith("$") and _HIDDEN.search(parent.get("style", "")):
                parent.set("data-formula", "1")  # Wikipedia hides the MathML behind a picture.
            element.text, element[:] = text, []
            element.drop_tag()


def _is_note_mark(element: Any) -> bool:
    if "noteref" in element.get("epub:type", "") + element.get("role", ""):
        return True
    if element.tag != "sup":
        return False
    links = element.xpath("@href | parent::a/@href | .//a/@href")
    return any("#" in link for link in links) or bool(_NOTE_MARK.fullmatch(element.text_content()))


def _is_hidden(element: Any) -> bool:
    if _RENDERINGS.search(element.get("class", "")):
        return True
    if element.get("data-formula") or element.tag in ("html", "body", "main", "article"):
        return False
    # A script may show a long text later, as under "Read more".
    return _is_styled_away(element) and element.find(".//p") is None


def _is_styled_away(element: Any) -> bool:
    return bool(_HIDDEN.search(element.get("style", ""))) or element.get("hidden") is not None

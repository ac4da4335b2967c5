"""Read DOCX, ODT and RTF. Tracked changes are read as if they were accepted."""

import re
from collections.abc import Iterator
from typing import Any

from lmp.preparing.formats import Document, attribute, formulas, name_of, xml

_OFF = ("0", "false", "off")
# None of these is text that a reader sees. A Fallback repeats what stands before it.
_UNSEEN_IN_WORD = {"del", "moveFrom", "instrText", "rt", "Fallback", "sdtPr", "sectPr"}
_WORD_MARKS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_LEFT_OUT_OF_WORD = {
    "object": "embedded object",
    "chart": "chart",
    "relIds": "diagram",
    "altChunk": "embedded document",
    "sym": "symbol of a special font",
}
_UNSEEN_IN_ODT = {"tracked-changes", "annotation", "ruby-text", "note-citation", "hidden-text"}
_UNSEEN_IN_ODT |= {"binary-data", "title", "desc", "index-title-template", "sequence-decls"}
_UNSEEN_IN_RTF = ("v", "deleted", "fldinst")
_RAISED, _LOWERED, _END = "\ufdd0", "\ufdd1", "\ufdd2"
# This is a control word with its number, or else text, which may be written as escapes.
_RTF_TOKEN = re.compile(
    r"\\(?!u-?\d)([a-z]+)(-?\d+)? ?|((?:\\u-?\d+ ?|\\'..|\\[\\{}]|[^\\{}])+)|\\?.", re.DOTALL
)


def docx(document: Document) -> str:
    archive = document.unzipped()
    relations = xml(archive.read("_rels/.rels")) if "_rels/.rels" in archive.namelist() else ()
    mains = (x.get("Target") for x in relations if x.get("Type").endswith("/officeDocument"))
    names = [
        next(mains, "word/document.xml").lstrip("/"),
        "word/footnotes.xml",
        "word/endnotes.xml",
    ]
    has_styles = "word/styles.xml" in archive.namelist()
    styles = xml(archive.read("word/styles.xml")).iterfind("{*}style") if has_styles else ()
    reader = _Word(document, {attribute(x, "styleId"): x.find("{*}rPr") for x in styles})
    parts = (xml(archive.read(name)) for name in names if name in archive.namelist())
    blocks = (block.rstrip() for part in parts for block in reader.blocks(part))
    return "\n\n".join(filter(None, blocks))


class _Word:
    def __init__(self, document: Document, styles: dict[str | None, Any]) -> None:
        self._left_out, self._styles = document.left_out, styles
        self._boxes: list[str] = []

    def blocks(self, parent: Any) -> Iterator[str]:
        """Yield the paragraphs and tables. A text box follows the paragraph that holds it."""
        for element in parent:
            match name_of(element):
                case "p":
                    text = self._text(element)
                    boxes, self._boxes = self._boxes, []
                    yield from (text, *boxes)
                case "tbl":
                    yield "\n".join(self.blocks(element))
                case "tr":
                    yield "\t".join(self.blocks(element))
                case "tc":
                    yield " ".join(self.blocks(element))
                case name if name in _LEFT_OUT_OF_WORD:
                    self._left_out[_LEFT_OUT_OF_WORD[name]] += 1
                case name if name not in _UNSEEN_IN_WORD:  # Content controls may wrap anything.
                    yield from self.blocks(element)

    def _text(self, element: Any) -> str:
        name = name_of(element)
        if name in _UNSEEN_IN_WORD or name.endswith("Pr"):
            return ""
        if name == "t":
            return element.text or ""
        if name == "oMath":
            return formulas.from_word(element)
        if name == "txbxContent":
            earlier, self._boxes = self._boxes, []
            self._boxes = [*earlier, *self.blocks(element)]
            return ""
        if name in _LEFT_OUT_OF_WORD:
            self._left_out[_LEFT_OUT_OF_WORD[name]] += 1
            return ""
        text = _WORD_MARKS.get(name, "") + "".join(map(self._text, element))
        return self._styled(element, text) if name == "r" and text else text

    def _styled(self, run: Any, text: str) -> str:
        own = run.find("{*}rPr")
        style = self._styles.get(attribute(run.find("{*}rPr/{*}rStyle"), "val") or "")
        given = {
            name_of(x): attribute(x, "val") for xs in (style, own) if xs is not None for x in xs
        }
        if given.get("vanish", "0") not in _OFF:
            return ""
        shift = {"superscript": formulas.raised, "subscript": formulas.lowered}
        return shift.get(given.get("vertAlign") or "", str)(text)


def odt(document: Document) -> str:
    archive = document.unzipped()
    content, notes = xml(archive.read("content.xml")), list[str]()
    styles = {
        attribute(style, "name"): style.find("{*}text-properties")
        for style in content.iterfind(".//{*}style")
    }

    def text_of(element: Any) -> str:
        name, style = name_of(element), styles.get(attribute(element, "style-name") or "")
        if name in _UNSEEN_IN_ODT or attribute(style, "display") == "none":
            return ""
        if name == "object":
            inner = f"{(attribute(element, 'href') or '').removeprefix('./')}/content.xml"
            if inner in archive.namelist() and name_of(root := xml(archive.read(inner))) == "math":
                return formulas.from_mathml(root)
            document.left_out["embedded object"] += 1
        marks = {"s": " " * int(attribute(element, "c") or 1), "tab": "\t", "line-break": "\n"}
        parts = (text_of(child) + _unindented(child.tail) for child in element)
        text = marks.get(name, "") + _unindented(element.text) + "".join(parts)
        if name == "note":
            notes.append(text)
            return ""
        position = (attribute(style, "text-position") or "0").split()[0]
        if name == "span" and position not in ("0", "0%"):
            return (
                formulas.lowered(text)
                if position[0] == "-" or position == "sub"
                else formulas.raised(text)
            )
        if name in ("table-cell", "table-row"):
            return text.strip().replace("\n\n", " ") + ("\t" if name == "table-cell" else "\n")
        return text + "\n\n" * (name in ("p", "h", "table"))

    text = text_of(content.find("{*}body")) + "".join(notes)
    return "\n\n".join(filter(None, (part.strip("\n").rstrip() for part in text.split("\n\n"))))


def _unindented(text: str | None) -> str:
    return "" if not text or ("\n" in text and text.isspace()) else re.sub(r"\s*\n\s*", " ", text)


def rtf(document: Document) -> str:
    from striprtf.striprtf import rtf_to_text

    source, notes = document.data.decode("latin-1"), list[str]()
    text = rtf_to_text(_marked(source, notes)[:-1] + "".join(notes) + "}", errors="replace")
    for mark, shift in ((_RAISED, formulas.raised), (_LOWERED, formulas.lowered)):
        parts = re.split(f"((?:{mark}[^{_END}]*{_END})+)", text)
        parts[1::2] = [shift(re.sub(f"[{mark}{_END}]", "", part)) for part in parts[1::2]]
        text = "".join(parts)
    return re.sub(f"[{_RAISED}{_LOWERED}{_END}]", "", text).strip()


def _marked(source: str, notes: list[str]) -> str:
    """striprtf ignores formatting. Remove what is hidden, mark what is raised, and move notes."""
    kept, groups, style, note_depth = list[str](), list[str](), "", 0
    for token in _RTF_TOKEN.finditer(source.rstrip("\0\r\n ")):
        word, is_off, text = token[1], token[2] == "0", token[0]
        if text == "{":
            groups.append(style)
        elif word == "footnote":
            note_depth, style, text = len(groups), "", ""
            notes.append("\\par{")
            kept[-1:] = [] if kept[-1:] == ["\\*"] else kept[-1:]
        elif word in ("v", "deleted", "super", "sub", "fldinst"):
            style = "" if is_off else word if style not in _UNSEEN_IN_RTF else style
        elif word == "plain" or (word == "nosupersub" and style not in _UNSEEN_IN_RTF):
            style = ""
        elif token[3] and style in _UNSEEN_IN_RTF:
            text = ""
        elif token[3] and style:
            mark = _RAISED if style == "super" else _LOWERED
            text = f"{{\\uc0\\u{ord(mark)} }}{text}{{\\uc0\\u{ord(_END)} }}"
        (notes if note_depth else kept).append(text)
        if text == "}" and groups:
            kept += "}" * (note_depth == len(groups))
            note_depth *= note_depth < len(groups)
            style = groups.pop()
    return "".join(kept)

"""Read DOCX, ODT and RTF. Tracked changes are read as if they were accepted."""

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
        parts = (text_of(child) + (child.tail or "") for child in element)
        text = marks.get(name, "") + (element.text or "") + "".join(parts)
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


def rtf(document: Document) -> str:
    from striprtf.striprtf import rtf_to_text

    return rtf_to_text(document.data.decode("latin-1"), errors="replace").strip()

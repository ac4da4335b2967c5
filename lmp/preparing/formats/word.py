"""Read DOCX. Tracked changes are read as if they were accepted."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lmp.preparing.formats import Document, attribute, formulas, name_of, xml
from lmp.preparing.formats.lists import BULLET, Level, Numbering

_OFF = ("0", "false", "off")
# None of these is text that a reader sees. A Fallback repeats what stands before it.
_UNSEEN = {"del", "moveFrom", "instrText", "rt", "Fallback", "sdtPr", "sectPr"}
_MARKS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_LEFT_OUT = {
    "object": "embedded object",
    "chart": "chart",
    "relIds": "diagram",
    "altChunk": "embedded document",
    "sym": "symbol of a special font",
}


def docx(document: Document) -> str:
    archive = document.unzipped()
    relations = xml(archive.read("_rels/.rels")) if "_rels/.rels" in archive.namelist() else ()
    mains = (x.get("Target") for x in relations if x.get("Type").endswith("/officeDocument"))
    names = [
        next(mains, "word/document.xml").lstrip("/"),
        "word/footnotes.xml",
        "word/endnotes.xml",
    ]

    def definitions(name: str, tag: str, key: str) -> dict[str | None, Any]:
        if name not in archive.namelist():
            return {}
        return {attribute(own, key): own for own in xml(archive.read(name)).iterfind("{*}" + tag)}

    styles = definitions("word/styles.xml", "style", "styleId")
    lists = definitions("word/numbering.xml", "num", "numId")
    schemes = definitions("word/numbering.xml", "abstractNum", "abstractNumId")
    reader = _Word(document, styles, _Lists(styles, lists, schemes))
    parts = (xml(archive.read(name)) for name in names if name in archive.namelist())
    blocks = (block.rstrip() for part in parts for block in reader.blocks(part))
    return "\n\n".join(filter(None, blocks))


def _value(element: Any, path: str) -> str | None:
    """Return what Word stores at a path below the element."""
    path = "/".join(f"{{*}}{name}" for name in path.split("/"))
    return None if element is None else attribute(element.find(path), "val")


class _Lists:
    """The lists of one scheme share their numbers, unless one of them says where it starts."""

    def __init__(self, *definitions: dict[str | None, Any]) -> None:
        self._styles, self._lists, self._schemes = definitions
        self._numberings = defaultdict[str | None, Numbering](Numbering)
        self._begun: set[tuple[str | None, int]] = set()

    def label(self, paragraph: Any) -> str:
        list_id = self._inherited(paragraph, "numId")
        depth = int(self._inherited(paragraph, "ilvl") or 0)
        if (own := self._lists.get(list_id)) is None:
            return ""
        scheme = _value(own, "abstractNumId")
        holders = (holder for holder in (self._schemes.get(scheme), own) if holder is not None)
        levels = {_depth(x): _level(x) for holder in holders for x in holder.iter("{*}lvl")}
        numbering = self._numberings[scheme]
        for override in own.iterfind("{*}lvlOverride"):
            is_due = _depth(override) == depth and (list_id, depth) not in self._begun
            if start := _value(override, "startOverride"):
                numbering.numbers.setdefault(_depth(override), int(start))
                if is_due:
                    numbering.numbers[depth] = int(start) - 1
        self._begun.add((list_id, depth))
        return numbering.next_label(levels, depth)

    def _inherited(self, paragraph: Any, name: str) -> str | None:
        holder, style = paragraph, _value(paragraph, "pPr/pStyle")
        for _ in range(len(self._styles) + 1):  # Styles may be based on each other in a circle.
            if holder is None:
                break
            if found := _value(holder, f"pPr/numPr/{name}"):
                return found
            holder = self._styles.get(style)
            style = _value(holder, "basedOn")
        return None


def _depth(level: Any) -> int:
    return int(attribute(level, "ilvl") or 0)


def _level(level: Any) -> Level:
    form = _value(level, "numFmt") or "decimal"
    pattern = {"bullet": BULLET, "none": ""}.get(form, _value(level, "lvlText") or "")
    return Level(pattern, _NUMERALS.get(form, "1"), int(_value(level, "start") or 0))


class _Word:
    def __init__(self, document: Document, styles: dict[str | None, Any], lists: _Lists) -> None:
        self._left_out, self._styles, self._lists = document.left_out, styles, lists
        self._boxes: list[str] = []

    def blocks(self, parent: Any) -> Iterator[str]:
        """Yield the paragraphs and tables. A text box follows the paragraph that holds it."""
        for element in parent:
            match name_of(element):
                case "p":
                    marks = element.iterfind("{*}pPr/{*}rPr/*")
                    is_deleted = any(name_of(mark) in _UNSEEN for mark in marks)
                    label = "" if is_deleted else self._lists.label(element)
                    text = self._text(element)
                    text = text and label + text
                    boxes, self._boxes = self._boxes, []
                    yield from (text, *boxes)
                case "tbl":
                    yield "\n".join(self.blocks(element))
                case "tr":
                    yield "\t".join(self.blocks(element))
                case "tc":
                    yield " ".join(self.blocks(element))
                case name if name in _LEFT_OUT:
                    self._left_out[_LEFT_OUT[name]] += 1
                case name if name not in _UNSEEN:  # Content controls may wrap anything.
                    yield from self.blocks(element)

    def _text(self, element: Any) -> str:
        name = name_of(element)
        if name in _UNSEEN or name.endswith("Pr"):
            return ""
        if name == "t":
            return element.text or ""
        if name == "oMath":
            return formulas.from_word(element)
        if name == "txbxContent":
            earlier, self._boxes = self._boxes, []
            self._boxes = [*earlier, *self.blocks(element)]
            return ""
        if name in _LEFT_OUT:
            self._left_out[_LEFT_OUT[name]] += 1
            return ""
        text = _MARKS.get(name, "") + "".join(map(self._text, element))
        return self._styled(element, text) if name == "r" and text else text

    def _styled(self, run: Any, text: str) -> str:
        own = run.find("{*}rPr")
        named = self._styles.get(_value(run, "rPr/rStyle") or "")
        style = None if named is None else named.find("{*}rPr")
        given = {
            name_of(x): attribute(x, "val") for xs in (style, own) if xs is not None for x in xs
        }
        if given.get("vanish", "0") not in _OFF:
            return ""
        shift = {"superscript": formulas.raised, "subscript": formulas.lowered}
        return shift.get(given.get("vertAlign") or "", str)(text)

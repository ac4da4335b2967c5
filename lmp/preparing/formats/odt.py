"""Read ODT. Tracked changes are read as if they were accepted."""

import re
from collections import defaultdict
from typing import Any

from lmp.preparing.formats import Document, attribute, formulas, name_of, xml
from lmp.preparing.formats.lists import BULLET, Level, Numbering

_UNSEEN = {"tracked-changes", "annotation", "ruby-text", "note-citation", "hidden-text"}
_UNSEEN |= {"binary-data", "title", "desc", "index-title-template", "sequence-decls"}


def odt(document: Document) -> str:
    archive = document.unzipped()
    content, notes = xml(archive.read("content.xml")), list[str]()
    styles = {
        attribute(style, "name"): style.find("{*}text-properties")
        for style in content.iterfind(".//{*}style")
    }

    shared = xml(archive.read("styles.xml")) if "styles.xml" in archive.namelist() else content
    labels = _labels(content, shared)

    def text_of(element: Any) -> str:
        name, style = name_of(element), styles.get(attribute(element, "style-name") or "")
        if name in _UNSEEN or attribute(style, "display") == "none":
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
        return labels.get(element, "") + text + "\n\n" * (name in ("p", "h", "table"))

    text = text_of(content.find("{*}body")) + "".join(notes)
    return "\n\n".join(filter(None, (part.strip("\n").rstrip() for part in text.split("\n\n"))))


def _labels(content: Any, shared: Any) -> dict[Any, str]:
    """Return what stands before each item of a list, and before each numbered heading."""
    schemes = {
        attribute(own, "name") if name_of(own) == "list-style" else "outline": dict(
            enumerate(map(_level, own))
        )
        for root in (shared, content)
        for own in root.iter("{*}list-style", "{*}outline-style")
    }
    labels, numberings = {}, defaultdict[str | None, Numbering](Numbering)
    for element in content.iter("{*}list", "{*}list-item", "{*}h"):
        is_deleted = next(element.iterancestors("{*}tracked-changes"), None) is not None
        if is_deleted or attribute(element, "is-list-header") == "true":
            continue
        around = [*element.iterancestors("{*}list")]
        named = (attribute(own, "style-name") for own in around or [element])
        scheme = next(filter(None, named), None)
        if name_of(element) == "list-item" and around:
            if start := attribute(element, "start-value"):
                numberings[scheme].numbers[len(around) - 1] = int(start) - 1
            if len(element) and name_of(element[0]) != "list":
                levels = schemes.get(scheme, {})
                labels[element] = numberings[scheme].next_label(levels, len(around) - 1)
        elif name_of(element) == "h" and not around:
            depth = int(attribute(element, "outline-level") or 1) - 1
            labels[element] = numberings["outline"].next_label(schemes.get("outline", {}), depth)
        elif not around and not _continues(element):
            numberings.pop(scheme, None)
    return labels


def _continues(numbered: Any) -> bool:
    goes_on = attribute(numbered, "continue-numbering") == "true"
    return goes_on or bool(attribute(numbered, "continue-list"))


def _level(level: Any) -> Level:
    if not (first := attribute(level, "num-format")):
        return Level(BULLET if first is None else "")
    last, shown = (int(attribute(level, name) or 1) for name in ("level", "display-levels"))
    numbers = ".".join(f"%{number}" for number in range(max(last - shown, 0) + 1, last + 1))
    before, after = (attribute(level, f"num-{name}") or "" for name in ("prefix", "suffix"))
    return Level(before + numbers + after, first, int(attribute(level, "start-value") or 1))


def _unindented(text: str | None) -> str:
    return "" if not text or ("\n" in text and text.isspace()) else re.sub(r"\s*\n\s*", " ", text)

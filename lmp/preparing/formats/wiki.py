"""Read the articles of a MediaWiki dump, such as Wikipedia's."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from lmp.preparing.formats import Document, formulas, name_of

_UNREAD_TAGS = {
    "ref",
    "references",
    "gallery",
    "imagemap",
    "timeline",
    "score",
    "graph",
    "rt",
    "rp",
}
# These templates show their parameters within a sentence, from this one on. Others make boxes.
_SHOWN = {"lang": 1, "transl": -1, "nowrap": 0, "nobr": 0, "math": 0, "mvar": 0, "small": 0}
_SHOWN |= {"nihongo": 0, "ipa": 0, "formatnum": 0, "ill": 0}
_UNITS = {"convert", "cvt"}
_SPELLED = {"ndash": "–", "mdash": "—", "snd": " – ", "spaced ndash": " – ", "nbsp": " ", "'": "'"}
_SPELLED |= {"'s": "'s", "=": "=", "!": "|", "times": "×", "minus": "−", "·": " · "}
_VERBATIM = {"code", "pre", "syntaxhighlight", "source", "nowiki"}
_OTHER_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*:|simple:")
# These stand for a verbatim passage, and for a gap that a template has left in a sentence.
_KEPT, _GAP = "\ufdd0", "\ufdd1"


def articles(dump: IO[bytes], skipped: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yield the title and the source of each article, with a first line for `article`."""
    # Links into these namespaces show a picture or file the page. A wiki has its own names too.
    unshown = ["File", "Image", "Category"]
    events = iterparse(dump, ("start", "end"))
    _, root = next(events)
    text = ""
    for event, element in events:
        name = name_of(element) if event == "end" else ""
        if name == "namespace" and element.get("key") in ("6", "14"):
            unshown.append(element.text or "")
        elif name == "revision":  # Only the last counts.
            text = element.findtext("{*}text") or ""
            element.clear()
        elif name == "page":
            title = element.findtext("{*}title") or ""
            if element.findtext("{*}ns", "0") != "0" or element.find("{*}redirect") is not None:
                skipped["wiki page that is no article"] += 1
            else:
                yield title, f"{'|'.join(unshown)}\n{title}\n{text}"
            root.clear()


def article(document: Document) -> str:
    import mwparserfromhell

    namespaces, title, source = document.data.decode().split("\n", 2)
    if source.lstrip().upper().startswith("#REDIRECT"):
        return ""
    unshown = re.compile(rf"(?i)\s*({'|'.join(map(re.escape, namespaces.split('|')))})\s*:")

    source, verbatim = re.sub(f"[{_KEPT}{_GAP}]", "", source), list[str]()

    def text_of(code: Any) -> str:
        return "".join(map(shown, code.nodes)) if code else ""

    def shown(node: Any) -> str:
        match type(node).__name__:
            case "Wikilink":
                is_picture = re.search(r"(?i)\.(jpe?g|png|svg|gif|ogg|webm)$", str(node.title))
                is_translation = not node.text and _OTHER_LANGUAGE.match(str(node.title))
                if is_picture or is_translation or unshown.match(str(node.title)):
                    return ""
                return text_of(node.text or node.title).lstrip(":")
            case "Heading":
                return f"\n\n{text_of(node.title).strip()}\n\n"
            case "Template":
                return template(node)
            case "Tag":
                return tag(str(node.tag).strip().lower(), node)
            case "ExternalLink":
                return text_of(node.title) if node.brackets else str(node.url)
        return str(node.__strip__(normalize=True) or "")

    def template(node: Any) -> str:
        name = str(node.name).strip().lower()
        values = [text_of(one.value).strip() for one in node.params if not one.showkey]
        if name in _UNITS:  # The value may be a range, or have two units.
            return " ".join(
                values[: 4 if re.match(r"\d", "".join(values[2:3])) and values[3:] else 2]
            )
        if name in _SHOWN or name.startswith("lang-"):
            return "".join(values[_SHOWN.get(name, 0) :][:1])
        if name in ("e", "sup", "sub") and values:
            return "×10" * (name == "e") + (formulas.lowered if name == "sub" else formulas.raised)(
                values[0]
            )
        if name in ("frac", "sfrac", "fraction") and values:
            return " ".join([*values[:-2], "/".join(["1", *values][-2:])])
        if name == "as of" and values:
            return f"{'as' if node.has('lc') else 'As'} of {values[0]}"
        if name in _SPELLED:
            return _SPELLED[name]
        document.left_out["wiki template"] += 1
        return _GAP

    def tag(name: str, node: Any) -> str:
        if name == "table":
            document.left_out["wiki table"] += 1
        if name == "table" or name in _UNREAD_TAGS:
            return ""
        if name in ("math", "chem", *_VERBATIM):
            content = str(node.contents).strip("\n")
            verbatim.append(content if name in _VERBATIM else f"${content.strip()}$")
            return f"{_KEPT}{len(verbatim) - 1};"
        shift = {"sup": formulas.raised, "sub": formulas.lowered}.get(name, str)
        return "\n" if name == "br" else shift(text_of(node.contents))

    text = text_of(mwparserfromhell.parse(source, skip_style_tags=True))
    text, unparsed = re.subn(r"(?ms)^\W*\{\|.*?(^\s*\|\}|\Z)|</?t[dhr]\b[^>]*>", "", text)
    document.left_out["wiki table"] += unparsed
    text = re.sub(f"(?<=\\w){_GAP}+(?=\\w)", " ", text).replace(_GAP, "")
    text = re.sub(r"'{2,5}|__[A-Z]+__| \([ ,;]*\)", "", text)
    paragraphs = [re.sub(r"(?m)^ +", "", part.strip()) for part in re.split(r"\n\s*\n", text)]
    text = "\n\n".join([title, *filter(None, paragraphs)]) if any(paragraphs) else ""
    return re.sub(f"{_KEPT}([0-9]+);", lambda number: verbatim[int(number[1])], text)

"""Read RTF. Tracked changes are read as if they were accepted."""

import re

from lmp.preparing.formats import Document, formulas

_UNSEEN = ("v", "deleted", "fldinst")
_RAISED, _LOWERED, _END = "\ufdd0", "\ufdd1", "\ufdd2"
# This is a control word with its number, or else text, which may be written as escapes.
_TOKEN = re.compile(
    r"\\(?!u-?\d)([a-z]+)(-?\d+)? ?|((?:\\u-?\d+ ?|\\'..|\\[\\{}]|[^\\{}])+)|\\?.", re.DOTALL
)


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
    for token in _TOKEN.finditer(source.rstrip("\0\r\n ")):
        word, is_off, text = token[1], token[2] == "0", token[0]
        if text == "{":
            groups.append(style)
        elif word == "footnote":
            note_depth, style, text = len(groups), "", ""
            notes.append("\\par{")
            kept[-1:] = [] if kept[-1:] == ["\\*"] else kept[-1:]
        elif word in ("v", "deleted", "super", "sub", "fldinst"):
            style = "" if is_off else word if style not in _UNSEEN else style
        elif word == "plain" or (word == "nosupersub" and style not in _UNSEEN):
            style = ""
        elif token[3] and style in _UNSEEN:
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

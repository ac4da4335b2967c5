"""Read a PDF, whose pages hold lines, and put its words and paragraphs together again."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise
from typing import Any

from lmp.data.words import is_unspaced
from lmp.preparing.formats import Document
from lmp.preparing.formats.glyphs import BREAK, text_of

# TeX's older fonts draw an accent as a character of its own, before its letter.
_ACCENTS = dict(
    zip(
        "¨´`ˆ˜¯˘˙˚˝ˇ¸",
        "\u0308\u0301\u0300\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327",
        strict=True,
    )
)
_PAGE_NUMBER = re.compile(r"(?i)[-–— ]*(page |p\. ?)?(\d{1,4}|[ivx]{1,5})( ?(of|/) ?\d+)?[-–— ]*")
_EDGE_LINES = 2
_SENTENCE_END = re.compile(r"[.!?:。！？؟।][\"'”’)\]]*$")
_ITEM = re.compile(r"[•◦▪‣∙·*–-] |\(?\d{1,2}[.)] |\[\d+\] ")
# A line that is this much of the usual width was ended by the margin, and not by its author.
_FULL_LINE = 0.75


def pdf(document: Document) -> str:
    import pypdfium2

    with pypdfium2.PdfDocument(document.data) as opened:
        pages = [_lines(page.get_textpage()) for page in opened]
    if any(pages):
        document.left_out["page without text"] += sum(not lines for lines in pages)
    kept = _without_margins(pages)
    document.left_out["running header"] += sum(map(len, pages)) - sum(map(len, kept))
    text = _paragraphs([line for lines in kept for line in lines])
    return _with_accents(_rejoined(text))


def _lines(page: Any) -> list[str]:
    # A broken word stays at the end of its own line, so that a header cannot be joined to it.
    lines = re.split(f"\r\n|\n|(?<=\\w{BREAK})", text_of(page))
    return [line.strip() for line in lines if line.strip()]


def _without_margins(pages: list[list[str]]) -> list[list[str]]:
    """Remove page numbers, and the lines that recur at the top or the foot of the pages."""

    def pattern(line: str) -> str:
        return re.sub(r"\d+", "", line).strip()

    edges = ({*map(pattern, lines[:_EDGE_LINES] + lines[-_EDGE_LINES:])} for lines in pages)
    counts = Counter(line for lines in edges for line in lines)
    outermost = Counter(line for own in pages for line in {*map(pattern, own[:1] + own[-1:])})

    def is_margin(line: str, depth: int) -> bool:
        if _PAGE_NUMBER.fullmatch(line):
            return len(pages) > 1
        if not re.search(r"[^\W\d_]{2}", line):  # Rows of numbers all look alike.
            return False
        # Beneath a header, a line is one only if it is the outermost elsewhere, or unlike prose.
        is_like_one = not depth or outermost[pattern(line)] or line != pattern(line)
        return bool(is_like_one) and counts[pattern(line)] >= min(3, max(2, len(pages)))

    kept = []
    for lines in pages:
        for _ in ("top", "foot"):
            depth = 0
            while depth < min(_EDGE_LINES, len(lines)) and is_margin(lines[depth], depth):
                depth += 1
            lines = lines[depth:][::-1]
        kept.append(lines)
    return kept


def _paragraphs(lines: list[str]) -> str:
    if not lines:
        return ""
    usual = sorted(map(len, lines))[len(lines) * 3 // 4]
    parts = [lines[0]]
    for before, line in pairwise(lines):
        is_full = len(before) >= _FULL_LINE * usual and usual > 25
        ends_sentence = _SENTENCE_END.search(before)
        if re.search(f"{BREAK}$", before):
            joint = ""
        elif _ITEM.match(line):
            joint = "\n"
        elif before.endswith("-") and before[-2:-1].isalpha():
            joint = ""
        elif is_full and (not ends_sentence or len(before) >= 0.92 * usual):
            joint = "" if is_unspaced(before[-1]) and is_unspaced(line[0]) else " "
        else:
            joint = "\n\n" if ends_sentence else "\n"
        parts += joint, line
    return "".join(parts)


def _rejoined(text: str) -> str:
    """Keep the hyphen of a broken word if the text has it so elsewhere, or a digit or a capital."""
    known = set(re.findall(r"\w+(?:-\w+)?", text.casefold()))

    def joined(word: re.Match[str]) -> str:
        first, second = word.groups()
        is_compound = f"{first}-{second}".casefold() in known
        is_compound |= first[-1].isdigit() or (first[-1].islower() and not second[0].islower())
        return f"{first}{'-' * is_compound}{second}"

    return re.sub(BREAK, "", re.sub(f"\\b(\\w+){BREAK}(\\w+)", joined, text))


def _with_accents(text: str) -> str:
    def composed(pair: re.Match[str]) -> str:
        letter = unicodedata.normalize("NFC", pair[2].replace("ı", "i") + _ACCENTS[pair[1]])
        # A grave accent before a word opens a quotation, or marks code.
        opens = pair[1] == "`" and not text[pair.start() - 1 : pair.start()].isalpha()
        return letter if len(letter) == 1 and not opens else pair[0]

    text = re.sub(f"([{''.join(_ACCENTS)}])([A-Za-zı])", composed, text)
    return re.sub("[\ufb00-\ufb06]", lambda found: unicodedata.normalize("NFKC", found[0]), text)

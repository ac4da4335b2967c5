"""Read a page of a PDF by where its characters stand: which are raised, lowered, or one glyph."""

import ctypes
import math
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from lmp.preparing.formats import formulas

BREAK = "\ufffe"
"""This stands for a hyphen at the end of a line, where PDFium joins the two lines."""
_RIGHT_TO_LEFT = re.compile("[\u0590-\u06ff]{2,}")
# Unicode's own ligatures are in order. They have at most four letters, and none is alef and lam.
_REVERSED = re.compile("[اأإآ]ل|.{5,}")
_UNPRINTED = re.compile("[\0\x02\x03\x93\x94\x96-\x98]")
# A script has this share of the size of its line, and stands this many sizes above the baseline.
_SCRIPT_SIZE, _RAISED, _LOWERED = (0.4, 0.9), (0.2, 0.75), (-0.45, -0.07)
_LONGEST_SCRIPT = 12


class _Place(NamedTuple):
    x: float
    baseline: float
    size: float


def text_of(page: Any) -> str:
    # The page's own text skips some characters, and so could not be matched with their places.
    text = "".join(_characters(page))

    def in_order(word: re.Match[str]) -> str:
        """The letters of a ligature share one box, and PDFium has reversed them with the line."""
        boxes = groupby(range(*word.span()), page.get_charbox)
        glyphs = ("".join(text[at] for at in letters) for _, letters in boxes)
        return "".join(glyph[::-1] if _REVERSED.fullmatch(glyph) else glyph for glyph in glyphs)

    text = _UNPRINTED.sub("", _with_scripts(_RIGHT_TO_LEFT.sub(in_order, text), page))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _characters(page: Any) -> Iterator[str]:
    from pypdfium2 import raw

    for at in range(page.count_chars()):
        code = raw.FPDFText_GetUnicode(page.raw, at)
        is_break = code == 2 and raw.FPDFText_IsHyphen(page.raw, at) == 1
        yield BREAK if is_break else chr(min(code, sys.maxunicode))


def _with_scripts(text: str, page: Any) -> str:
    drawn = [at for at, character in enumerate(text) if not character.isspace()]
    places = _places(page, drawn)
    parts, copied, number = [], 0, 1
    while number < len(drawn):
        base, end = places[number - 1], number
        while end < len(drawn) and _shift(base, places[end]):
            end += 1
        is_script = 0 < end - number <= _LONGEST_SCRIPT
        if is_script and _follows(page, drawn[number - 1], places[number]):
            parts.append(text[copied : drawn[number - 1] + 1])
            parts.append(" " * _is_apart(page, drawn[number - 1], places[number]))
            shifted = [(_shift(base, places[at]), text[drawn[at]]) for at in range(number, end)]
            for write, run in groupby(shifted, itemgetter(0)):
                parts.append(write("".join(character for _, character in run)))
            copied = drawn[end - 1] + 1
            # PDFium may take the way back to the baseline for a new line.
            if end < len(drawn) and abs(places[end].baseline - base.baseline) < 0.05 * base.size:
                parts.append(" " * _is_apart(page, drawn[end - 1], places[end]))
                copied = drawn[end]
        number = end + 1
    return "".join(parts) + text[copied:]


def _places(page: Any, characters: list[int]) -> list[_Place]:
    from pypdfium2 import raw

    x, y, matrix, places = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX(), []
    for at in characters:
        raw.FPDFText_GetCharOrigin(page.raw, at, x, y)
        raw.FPDFText_GetMatrix(page.raw, at, matrix)
        size = raw.FPDFText_GetFontSize(page.raw, at) * math.hypot(matrix.c, matrix.d)
        places.append(_Place(x.value, y.value, size))
    return places


def _shift(base: _Place, place: _Place) -> Any:
    """Return the function that writes this script, or None if it stands on a line."""
    if not _SCRIPT_SIZE[0] * base.size < place.size < _SCRIPT_SIZE[1] * base.size:
        return None
    height = (place.baseline - base.baseline) / base.size
    if _RAISED[0] < height < _RAISED[1]:
        return formulas.raised
    return formulas.lowered if _LOWERED[0] < height < _LOWERED[1] else None


def _follows(page: Any, base: int, script: _Place) -> bool:
    """The small A in the logo of LaTeX stands within its L, and is no script."""
    left, _, right, _ = page.get_charbox(base, loose=True)
    return bool(left + 0.55 * (right - left) < script.x < right + 0.5 * script.size)


def _is_apart(page: Any, before: int, following: _Place) -> bool:
    return bool(following.x - page.get_charbox(before, loose=True)[2] > 0.2 * following.size)

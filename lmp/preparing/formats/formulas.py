"""Write superscripts, subscripts and formulas as text: in Unicode where it can, or else as TeX."""

import re
from typing import Any

from lmp.preparing.formats import attribute, name_of

_RAISED = str.maketrans("0123456789+-−=()", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans("0123456789+-−=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎")
_NUMBER = re.compile(r"[-+−=()0-9]+")
# These are read as if they stood on the line: 1st, Mme, and marks that are raised anyway.
_ON_THE_LINE = re.compile(r"st|nd|rd|th|er|re|ère|ème|me|lle|[oa]s|[ºª]s?|TM|\W*")
# Each of these may end an ordinal or be a power, and so stays as it looks.
_RAISED_LETTERS = {"a": "ᵃ", "e": "ᵉ", "o": "ᵒ"}

# Each of these elements of MathML arranges its children, and of Word's formulas its named parts.
_MATHML = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "msup": "{0}^{{{1}}}",
    "mover": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "munder": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
}
_WORD = {
    "f": r"\frac{{{num}}}{{{den}}}",
    "sSup": "{e}^{{{sup}}}",
    "sSub": "{e}_{{{sub}}}",
    "sSubSup": "{e}_{{{sub}}}^{{{sup}}}",
    "sPre": "{{}}_{{{sub}}}^{{{sup}}}{e}",
    "limLow": "{e}_{{{lim}}}",
    "limUpp": "{e}^{{{lim}}}",
    "rad": r"\sqrt[{deg}]{{{e}}}",
    "nary": "{sign}_{{{sub}}}^{{{sup}}} {e}",
    "func": "{fName} {e}",
    "bar": r"\overline{{{e}}}",
    "acc": "{e}{sign}",
}
_USUAL_SIGNS = {"nary": "∫", "acc": "\u0302"}
_SEPARATORS = {"mtable": r" \\ ", "mtr": " & ", "m": r" \\ ", "mr": " & ", "eqArr": r" \\ "}


def raised(text: str) -> str:
    if _NUMBER.fullmatch(text.strip()):
        return text.translate(_RAISED)
    if text.strip() in _RAISED_LETTERS:
        return text.translate(str.maketrans(_RAISED_LETTERS))
    return text if _ON_THE_LINE.fullmatch(text.strip()) else f"^{_grouped(text)}"


def lowered(text: str) -> str:
    if _NUMBER.fullmatch(text.strip()) or not text.strip():
        return text.translate(_LOWERED)
    return f"_{_grouped(text)}"


def _grouped(text: str) -> str:
    return text if len(text) == 1 else f"{{{text}}}"


def from_mathml(math: Any) -> str:
    sources = (x.text for x in math.iter() if "tex" in (x.get("encoding") or "").lower())
    tex = next(filter(None, sources), None) or math.get("alttext") or _mathml(math)
    return f"${re.sub(r'^{.displaystyle (.*)}$', lambda found: found[1], tex.strip())}$"


def _mathml(element: Any) -> str:
    name = name_of(element)
    parts = [_mathml(child) for child in element if not name_of(child).startswith("annotation")]
    if name in _MATHML:
        return _MATHML[name].format(*parts, "", "", "")
    if name == "mfenced":
        return element.get("open", "(") + ",".join(parts) + element.get("close", ")")
    text = (element.text or "").strip() + _SEPARATORS.get(name, "").join(parts)
    return rf"\sqrt{{{text}}}" if name == "msqrt" else re.sub("[\u2061-\u2064]", "", text)


def from_word(math: Any) -> str:
    return "$" + re.sub(r"[_^]\{\}|(?<=sqrt)\[\]", "", _word(math)) + "$"


def _word(element: Any) -> str:
    name = name_of(element)
    if name == "t":
        return element.text or ""
    children = [x for x in element if not name_of(x).endswith("Pr") and name_of(x) != "del"]

    def option(key: str, usual: str) -> str:
        found = attribute(element.find(f"{{*}}{name}Pr/{{*}}{key}"), "val")
        return usual if found is None else found

    if name in _WORD:
        parts = dict.fromkeys(("e", "num", "den", "sub", "sup", "lim", "deg", "fName"), "")
        parts |= {name_of(child): _word(child) for child in children}
        return _WORD[name].format(sign=option("chr", _USUAL_SIGNS.get(name, "")), **parts)
    if name == "d":
        inner = option("sepChr", "|").join(map(_word, children))
        return option("begChr", "(") + inner + option("endChr", ")")
    return _SEPARATORS.get(name, "").join(map(_word, children))

"""Give the items of a list the numbers that a program draws before them and does not store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

BULLET = "-"
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_LAST_ROMAN = 3999


class Level(NamedTuple):
    pattern: str
    """In this, %1 stands for the number at the outermost level, %2 for the next, and so on."""
    first: str = "1"
    """This is how one is written: 1, a, A, i or I."""
    start: int = 1


@dataclass
class Numbering:
    numbers: dict[int, int] = field(default_factory=dict)
    """These are the latest numbers, by depth."""

    def next_label(self, levels: Mapping[int, Level], depth: int) -> str:
        """Count an item, and return what stands before its text."""
        if depth not in levels:
            return ""
        number = self.numbers.get(depth, levels[depth].start - 1) + 1
        self.numbers = {at: own for at, own in self.numbers.items() if at < depth} | {depth: number}
        label = levels[depth].pattern
        for at, level in levels.items():
            written = numeral(self.numbers.get(at, level.start), level.first)
            label = label.replace(f"%{at + 1}", written)
        return f"{label} " if label else ""


def numeral(number: int, first: str) -> str:
    writers: dict[str, Callable[[int], str]] = {"a": _letters, "i": _roman}
    write = writers.get(first.lower(), str) if 0 < number <= _LAST_ROMAN else str
    return write(number).upper() if first.isupper() else write(number)


def _letters(number: int) -> str:
    repeats, letter = divmod(number - 1, 26)
    return chr(ord("a") + letter) * (repeats + 1)


def _roman(number: int) -> str:
    written = ""
    for letters, value in _ROMAN.items():
        repeats, number = divmod(number, value)
        written += letters * repeats
    return written

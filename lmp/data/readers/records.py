"""What the readers of tables yield, and how its fields are named."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# A line or row number, and what it holds: a dict of fields, a bare string, or None if blank.
Record = tuple[int, Any]


class Table(NamedTuple):
    name: str
    unit: str
    """What the numbers of its records count: "line" or "row"."""
    records: Iterator[Record]


# After "text" itself, the names that corpora most often give their text.
USUAL_NAMES = frozenset(
    {"text", "texts", "content", "contents", "raw_content", "body", "document", "documents"}
    | {"article", "story", "sentence", "passage", "code"}
)

_NUMBER_OR_DATE = re.compile(r"[-+$€£]?\d[\d\s.,:/+\-TZeE%]*(?:[AP]M)?")


def folded(name: str) -> str:
    """`name` without what people vary when they type it: case, padding and word separators."""
    return "_".join(name.strip("\ufeff").casefold().replace("-", " ").split())


def is_number_or_date(value: str) -> bool:
    return len(value) < 40 and _NUMBER_OR_DATE.fullmatch(value.strip()) is not None


def word_count(value: str) -> float:
    """Roughly, from its start. Scripts from Thai onwards may have no spaces between words."""
    start = value[:200]
    unspaced = 0 if start.isascii() else sum(character >= "\u0e00" for character in start)
    return len(start.split()) + unspaced / 2

"""Split documents of any size into passages of bounded size, at token boundaries.

The cuts depend on the text alone, so the same text in any file format gives the same passages.
"""

import re
from collections.abc import Iterable, Iterator

# A passage is some text, and a flag that says whether it ends its document.
Passage = tuple[str, bool]

PASSAGE_CHARACTERS = 2048
_LOOKAHEAD = 2048
_WORD_END = re.compile(r"\S(?= )")


def cut(fragments: Iterable[Passage], size: int = PASSAGE_CHARACTERS) -> Iterator[Passage]:
    """Cut at the first word end after every `size` characters; failing that, at a line end."""
    rest = ""
    for fragment, ends in fragments:
        text, start = rest + fragment, 0
        # In an unfinished document, wait until all the places where a cut could fall have come.
        while len(text) - start > (size if ends else size + _LOOKAHEAD):
            end = _next_cut(text, start + size)
            if end >= len(text):
                break
            yield text[start:end], False
            start = end
        rest = text[start:]
        if ends:
            yield rest, True
            rest = ""


def _next_cut(text: str, earliest: int) -> int:
    latest = earliest + _LOOKAHEAD
    if word_end := _WORD_END.search(text, earliest, latest):
        return word_end.end()
    return text.find("\n", earliest, latest) + 1 or latest


def limit(
    passages: Iterable[Passage], max_documents: int | None, max_bytes: int | None
) -> Iterator[Passage]:
    """Stop with the passage that reaches either limit."""
    documents = size = 0
    for text, ends in passages:
        documents += ends
        size += len(text.encode())
        if documents == max_documents or (max_bytes and size >= max_bytes):
            yield text, True
            return
        yield text, ends


def held_out_size(characters: int) -> int:
    """Return how many characters to hold out: 5%, but no more than a stable score needs."""
    return max(1, min(characters // 20, max(250_000, characters // 1000), 16_000_000))


def keeps_cuts(characters: int) -> bool:
    """Return whether a corpus is large enough for `hold_out` to leave its passages whole."""
    return held_out_size(characters) >= 2 * PASSAGE_CHARACTERS


def hold_out(passages: Iterable[Passage], characters: int) -> Iterator[tuple[bool, Passage]]:
    """Mark evenly spaced stretches as validation text, the same ones for every tokenizer."""
    wanted = held_out_size(characters)
    stretches = max(1, min(32, wanted // (2 * PASSAGE_CHARACTERS)))
    period, length = characters / stretches, wanted / stretches
    if not keeps_cuts(characters):
        passages = cut(passages, max(1, int(length) // 2))
    position = taken = 0
    for text, ends in passages:
        # One stretch ends each period. If one runs long, the next is shorter by as much.
        due = length * int((position + len(text) + length - 1) / period)
        held = taken < min(due, wanted) and position > 0
        yield held, (text, ends)
        position += len(text)
        taken += held * len(text)

"""Split plain text into documents: one for the file, for each paragraph or for each line."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from lmp.data.readers import limits
from lmp.data.readers.listing import File
from lmp.data.readers.source import Fragment, ReadStats
from lmp.errors import InputError

_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "file": lambda text: [text],
    "section": lambda text: [text],
    "paragraph": re.compile(r"\n\s*\n").split,
    "line": lambda text: text.split("\n"),
}


def documents(chunks: Iterable[str], file: File, unit: str, stats: ReadStats) -> Iterator[Fragment]:
    """Yield the documents. A file is unchanged, and smaller units lose their last line end."""
    is_open = False
    # White space waits for the text after it, which shows whether it is a separator, a blank
    # document or part of one. So every batch ends inside a document that is not blank.
    waiting = ""
    for chunk in chunks:
        if stripped := chunk.rstrip():
            text, waiting = waiting + stripped, ""
            if unit in ("paragraph", "section") and not is_open:
                text = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
            *ended, last = _SPLITTERS[unit](text)
            for part in ended:
                if not is_open and (not part or part.isspace()):
                    stats.skipped["blank line"] += 1
                elif len(part) <= limits.FRAGMENT_CHARACTERS:
                    yield part, True
                else:
                    yield from fragments(part, True)
                is_open = False
            yield from fragments(last, False)
            is_open = True
        waiting += chunk[len(stripped) :]
        if len(waiting) > limits.RECORD_CHARACTERS:
            raise InputError(
                f"{file.name} has more than {limits.RECORD_CHARACTERS:,} characters of white "
                "space in a row, which is the limit. Remove them."
            )
    if is_open:
        yield from fragments(waiting if unit == "file" else waiting.partition("\n")[0], True)
    if unit == "line":
        stats.skipped["blank line"] += waiting.removesuffix("\n").count("\n") + (not is_open)
    elif not is_open and unit != "section":
        stats.skipped["empty file"] += 1


def sections(chunks: Iterable[str], separator: str, stats: ReadStats) -> Iterator[Iterator[str]]:
    """Yield the chunks of each stretch of text between two separators."""

    def numbered() -> Iterator[tuple[int, str]]:
        number, held = 0, ""
        for chunk in chunks:
            *ended, last = (held + chunk).split(separator)
            stats.used.update(["separator"] if ended else [])
            yield from enumerate(ended, number)
            # The end of the chunk may be the start of a separator.
            number, held = number + len(ended), last[-len(separator) :]
            yield number, last[: -len(separator)]
        yield number, held

    return ((text for _, text in own) for _, own in groupby(numbered(), lambda pair: pair[0]))


def fragments(text: str, ends_document: bool) -> Iterator[Fragment]:
    step = limits.FRAGMENT_CHARACTERS
    for start in range(0, len(text) or 1, step):
        yield text[start : start + step], ends_document and start + step >= len(text)

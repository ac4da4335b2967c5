"""Split plain text into documents: one for the file, for each paragraph or for each line."""

import re
from collections.abc import Callable, Iterable, Iterator

from lmp.data.readers import limits
from lmp.data.readers.listing import File
from lmp.data.readers.source import Fragment, ReadStats
from lmp.errors import InputError

_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "file": lambda text: [text],
    "paragraph": re.compile(r"\n\s*\n").split,
    "line": lambda text: text.split("\n"),
}


def documents(chunks: Iterable[str], file: File, unit: str, stats: ReadStats) -> Iterator[Fragment]:
    """Yield the documents. Paragraphs and lines lose their last line end; a file is unchanged."""
    split = _SPLITTERS[unit]
    is_open = False
    # White space waits for the text after it, which shows whether it is a separator, a blank
    # document or part of one. So every batch ends inside a document that is not blank.
    waiting: list[str] = []
    waiting_length = 0
    for chunk in chunks:
        if stripped := chunk.rstrip():
            text = "".join([*waiting, stripped])
            waiting, waiting_length = [], 0
            if unit == "paragraph" and not is_open:
                text = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
            *ended, last = split(text)
            for part in ended:
                if not is_open and (not part or part.isspace()):
                    stats.empty += 1
                elif len(part) <= limits.FRAGMENT_CHARACTERS:
                    yield part, True
                else:
                    yield from fragments(part, True)
                is_open = False
            yield from fragments(last, False)
            is_open = True
        waiting.append(chunk[len(stripped) :])
        waiting_length += len(waiting[-1])
        if waiting_length > limits.RECORD_CHARACTERS:
            raise InputError(
                f"{file.name} has more than {limits.RECORD_CHARACTERS:,} characters of white "
                "space in a row, which is the limit. Remove them."
            )
    tail = "".join(waiting)
    if is_open:
        yield from fragments(tail if unit == "file" else tail.partition("\n")[0], True)
    if unit == "line":
        stats.empty += tail.removesuffix("\n").count("\n") + (not is_open)
    elif not is_open:
        stats.empty += 1


def fragments(text: str, ends_document: bool) -> Iterator[Fragment]:
    step = limits.FRAGMENT_CHARACTERS
    for start in range(0, len(text) or 1, step):
        yield text[start : start + step], ends_document and start + step >= len(text)

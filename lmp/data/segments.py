"""Cutting documents into an encoder's rows: one segment, or two that may not belong together."""

import numpy as np
from numpy.random import Generator

from lmp.data.tokens import TokenStream
from lmp.data.words import Words

FOLLOWS, DOES_NOT_FOLLOW = 0, 1
_TRIES = 20

Cut = tuple[np.ndarray, np.ndarray | None, int | None]
"""The first segment, any second one, and whether that follows the first."""


def text_room(context: int, pairs: str | None) -> int:
    """What [CLS] and each [SEP] leave of a row."""
    return context - (2 if pairs in (None, "none") else 3)


def row_counts(lengths: np.ndarray, room: int) -> np.ndarray:
    """How many rows each document gives in an epoch."""
    return -(-lengths.ravel() // room)


class Segments:
    """No segment crosses the end of a document, and each begins a sentence if it can."""

    def __init__(self, stream: TokenStream, words: Words, context: int, pairs: str | None) -> None:
        self._ids, self._documents = stream.ids, stream.documents
        self._words, self._pairs, self._room = words, pairs, text_room(context, pairs)
        self._rows = np.append(0, row_counts(np.diff(self._documents), self._room).cumsum())

    def __len__(self) -> int:
        return int(self._rows[-1])

    def cut(self, number: int, draw: Generator, short_ratio: float, shift: bool) -> Cut:
        """With `shift` a row's place varies, so that over the epochs all text gets its turn."""
        room = self._room
        length = int(draw.integers(2, room + 1)) if draw.random() < short_ratio else room
        document, place = self._locate(number)
        begin, end = self._documents[document]
        if shift and end - begin > room:
            place = min(max(begin, place + int(draw.integers(-room // 2, room // 2))), end - 1)
        ids = self._text(document, place, length, sentences=True)
        if self._pairs in (None, "none"):
            return ids, None, None

        cuts = self._words.cuts(ids, sentences=True)
        sentences = len(cuts) > 0
        cuts = cuts if sentences else self._words.cuts(ids, sentences=False)
        middle = cuts[draw.integers(len(cuts))] if len(cuts) else len(ids)
        first, second = ids[:middle], ids[middle:]
        if len(second) and draw.random() < 0.5:
            return first, second, FOLLOWS
        if self._pairs == "order":
            return (second, first, DOES_NOT_FOLLOW) if len(second) else (first, None, None)
        # Neither its length nor the way it begins may give the stranger away.
        first = first[: length - 1]
        wanted = len(second) or length - len(first)
        return (
            first,
            self._text(*self._elsewhere(document, place, draw), wanted, sentences),
            DOES_NOT_FOLLOW,
        )

    def _locate(self, number: int) -> tuple[int, int]:
        document = int(self._rows.searchsorted(number, "right")) - 1
        return document, int(
            self._documents[document, 0] + (number - self._rows[document]) * self._room
        )

    def _elsewhere(self, document: int, place: int, draw: Generator) -> tuple[int, int]:
        """A place in another document; failing that, a distant one in the same."""
        first, last = self._rows[document : document + 2]
        if others := len(self) - (last - first):
            number = draw.integers(others)
            return self._locate(number if number < first else number + last - first)
        places = [self._locate(number) for number in draw.integers(len(self), size=_TRIES)]
        return next(
            (found for found in places if abs(found[1] - place) > 2 * self._room), places[0]
        )

    def _text(self, document: int, place: int, length: int, sentences: bool) -> np.ndarray:
        begin, end = self._documents[document]
        if place > begin:
            near = self._ids[place - 1 : min(end, place + self._room // 2)]
            cuts = self._words.cuts(near, sentences)
            cuts = cuts if len(cuts) else self._words.cuts(near, sentences=False)
            place += cuts[0] - 1 if len(cuts) else 0
        return self._ids[place : min(end, place + length)]

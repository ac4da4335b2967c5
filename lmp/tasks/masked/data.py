"""Cut documents into an encoder's sequences, and mask some of their tokens.

A sequence is one segment, or two that may not belong together. Only the meaning should reveal
whether the second segment follows the first. So a true and a random second segment begin and end at
the same kinds of boundary, and are about equally long.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lmp.data.encoder_inputs import EncoderInput
from lmp.data.tokens import TokenStream
from lmp.data.words import Words
from lmp.tasks.masked import sequence_counts, text_room

FOLLOWS, DOES_NOT_FOLLOW = 0, 1
_TRIES = 20


class Cut(NamedTuple):
    first: np.ndarray
    second: np.ndarray | None = None
    label: int | None = None


class Place(NamedTuple):
    """This is a position in the stream, with the bounds of its document."""

    at: int
    begin: int
    end: int


class Segments:
    """This cuts a stream into segments that stay within a document.

    A sequence starts at the start of a sentence where it can.
    """

    def __init__(self, stream: TokenStream, words: Words, context: int, pairs: str) -> None:
        self._ids, self._documents = stream.ids, stream.documents
        self._words, self._pairs, self._room = words, pairs, text_room(context, pairs)
        self._offsets = np.append(0, sequence_counts(np.diff(self._documents), self._room).cumsum())

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def cut(self, number: int, draw: Generator, short_ratio: float, shift: bool) -> Cut:
        """Return the segments of sequence `number`, and their pair label.

        With `shift` the start moves at random, so that all the text is seen over the epochs.
        """
        room, place = self._room, self._locate(number)
        length = int(draw.integers(2, room + 1)) if draw.random() < short_ratio else room
        if shift and place.end - place.begin > room:
            at = place.at + int(draw.integers(-room // 2, room // 2))
            place = place._replace(at=min(max(place.begin, at), place.end - 1))
        if self._pairs == "none":
            return Cut(self._text(self._start(place, sentence=True), length))
        pair = self._in_either_order if self._pairs == "order" else self._next_or_random
        first, second, label = pair(place, length, draw)
        if second is None:
            return Cut(first)
        first = self._words.unspaced(first)[: room - 1]
        return Cut(first, self._words.unspaced(second)[: room - len(first)], label)

    def _in_either_order(self, place: Place, length: int, draw: Generator) -> Cut:
        start = self._start(place, sentence=True)
        ids = self._text(start, length)
        cuts = self._words.cuts(ids, sentences=True)
        if start.at + len(ids) < place.end and len(cuts):  # An unfinished sentence comes last.
            ids, cuts = ids[: cuts[-1]], cuts[:-1]
        if not len(cuts):
            ids = self._text(self._start(place, sentence=False), length)
            cuts = self._words.cuts(ids, sentences=False)
        if not len(cuts):
            return Cut(ids)
        first, second = np.split(ids, [draw.choice(cuts)])
        return (
            Cut(first, second, FOLLOWS)
            if draw.random() < 0.5
            else Cut(second, first, DOES_NOT_FOLLOW)
        )

    def _next_or_random(self, place: Place, length: int, draw: Generator) -> Cut:
        start = self._start(place, sentence=True)
        ids = self._text(start, length)
        at_sentence = len(self._words.cuts(ids, sentences=True)) > 0
        cuts = self._words.cuts(ids, at_sentence)
        first, second = np.split(ids, [draw.choice(cuts) if len(cuts) else len(ids)])
        if len(second) and draw.random() < 0.5:
            return Cut(first, second, FOLLOWS)

        other, wanted = self._elsewhere(start, draw), len(second) or length
        if start.at + len(ids) == place.end:  # Like the true segment, end at a document's end.
            other = other._replace(at=other.end - wanted - self._room // 8)
        # A true second segment never begins its document.
        other = self._start(other._replace(at=max(other.at, other.begin + 1)), at_sentence)
        unrelated = self._text(other, wanted if start.at + len(ids) < place.end else self._room)
        return Cut(first, unrelated, DOES_NOT_FOLLOW)

    def _locate(self, number: int) -> Place:
        document = int(self._offsets.searchsorted(number, "right")) - 1
        begin, end = self._documents[document].tolist()
        return Place(begin + int(number - self._offsets[document]) * self._room, begin, end)

    def _elsewhere(self, place: Place, draw: Generator) -> Place:
        """Return a random place in another document, or else one far away in the same document."""
        document = bisect_left(self._documents[:, 0], place.begin)
        first, last = self._offsets[document : document + 2]
        if others := len(self) - (last - first):
            number = draw.integers(others)
            return self._locate(number if number < first else number + last - first)
        places = [self._locate(number) for number in draw.integers(len(self), size=_TRIES)]
        return max(places, key=lambda other: abs(other.at - place.at) > 2 * self._room)

    def _start(self, place: Place, sentence: bool) -> Place:
        """Move to the next start of a sentence, or else of a word, or else somewhat back."""
        if place.at == place.begin:
            return place
        near = self._ids[place.at - 1 : min(place.end, place.at + self._room // 2)]
        for sentences in (sentence, False):
            if len(cuts := self._words.cuts(near, sentences)):
                return place._replace(at=place.at + int(cuts[0]) - 1)
        return place._replace(at=max(place.begin, place.at - self._room // 2))

    def _text(self, place: Place, length: int) -> np.ndarray:
        return self._ids[place.at : min(place.end, place.at + length)]


@dataclass(frozen=True)
class Masking:
    words: Words
    mask_id: int
    ratio: float
    most: int
    whole_words: bool
    masked_share: float
    random_share: float
    """These fractions of the chosen tokens become [MASK] and random tokens. The rest are kept."""

    def count(self, length: int) -> int:
        return min(self.most, max(1, round(self.ratio * length)))

    def apply(self, sequence: EncoderInput, draw: Generator) -> None:
        """Mask a sequence's ids in place, and set its positions and targets, which may be empty."""
        sequence.positions = positions = self._choose(sequence.ids, draw)
        sequence.targets, rolls = sequence.ids[positions], draw.random(len(positions))
        sequence.ids[positions[rolls < self.masked_share]] = self.mask_id
        replaced, text_ids = positions[rolls >= 1 - self.random_share], self.words.text_ids
        sequence.ids[replaced] = text_ids[draw.integers(len(text_ids), size=len(replaced))]

    def _choose(self, ids: np.ndarray, draw: Generator) -> np.ndarray:
        candidates, left = np.flatnonzero(self.words.is_text[ids]), self.count(len(ids))
        if not self.whole_words:
            return np.sort(draw.permutation(candidates)[:left])
        word_of = self.words.word_starts(ids).cumsum()[candidates]
        sizes = np.bincount(word_of).tolist()
        taken = np.zeros(len(sizes), bool)
        for word in draw.permutation(len(sizes)).tolist():
            if sizes[word] <= left:
                taken[word], left = True, left - sizes[word]
            if not left:
                break
        return candidates[taken[word_of]]

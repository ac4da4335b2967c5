"""Choosing the tokens of a row that are to be guessed, and hiding them."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lmp.data.rows import Row
from lmp.data.words import Words


@dataclass(frozen=True)
class Masking:
    words: Words
    mask_id: int
    ratio: float
    most: int
    whole_words: bool
    masked_share: float
    random_share: float
    """Of the chosen tokens. The rest stay as they are."""

    def count(self, length: int) -> int:
        return min(self.most, max(1, round(self.ratio * length)))

    def apply(self, row: Row, draw: Generator) -> None:
        """Give `row` its positions and targets, which may be none, and change its ids."""
        row.positions = positions = self._choose(row.ids, draw)
        row.targets, fates = row.ids[positions], draw.random(len(positions))
        row.ids[positions[fates < self.masked_share]] = self.mask_id
        replaced, text_ids = positions[fates >= 1 - self.random_share], self.words.text_ids
        row.ids[replaced] = text_ids[draw.integers(len(text_ids), size=len(replaced))]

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

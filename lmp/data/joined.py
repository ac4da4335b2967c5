"""Present the ids of several files, or of several stretches of one, as a single stream."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lmp.data.tokens import TokenStream

_SAMPLED_EXCERPTS = 16


@dataclass(frozen=True, eq=False)
class JoinedIds:
    """This presents many arrays of ids as one, and opens a part only to read from it.

    As in numpy, a slice is a view. One that lies within a part is an ordinary array.
    """

    part: Callable[[int], np.ndarray]
    edges: list[int]
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray):
            return np.array([self[place] for place in index])
        found = self.span[index]
        if isinstance(found, int):
            return self._from(found)[0]
        if self._part_at(found.start) < self._part_at(found.stop - 1):
            return replace(self, span=found)
        return self._from(found.start)[: len(found)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        parts, at = [], self.span.start
        while at < self.span.stop:
            parts.append(np.asarray(self._from(at)[: self.span.stop - at]))
            at += len(parts[-1])
        return np.concatenate(parts).astype(dtype or parts[0].dtype, copy=False)

    def _from(self, place: int) -> np.ndarray:
        """Return the ids from `place` to the end of its part."""
        number = self._part_at(place)
        return self.part(number)[place - self.edges[number] :]

    def _part_at(self, place: int) -> int:
        return bisect(self.edges, place, hi=len(self.edges) - 1) - 1


class JoinedStream(TokenStream):
    """The `ids` of this stream are `JoinedIds`. Its `path` is no file, and only names it."""

    def sample(self, count: int) -> np.ndarray:
        """Return a few excerpts, since a stride would open every part."""
        length = max(1, min(count, len(self.ids)) // _SAMPLED_EXCERPTS)
        return np.concatenate(self.excerpts(_SAMPLED_EXCERPTS, length))

    def read(self, start: int, count: int) -> np.ndarray:
        return np.asarray(self.ids[start : start + count])

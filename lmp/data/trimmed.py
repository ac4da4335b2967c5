"""Leave some stretches out of a stream, in place: its files are neither changed nor copied."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmp.data.joined import JoinedIds, JoinedStream
from lmp.data.tokens import TokenStream


@dataclass(frozen=True)
class TrimmedStream(JoinedStream):
    whole: TokenStream
    gaps: np.ndarray = field(compare=False)
    """These stretches of `whole` are left out, as [stretches, 2], in order."""

    @classmethod
    def of(cls, whole: TokenStream, gaps: np.ndarray, name: Path) -> "TrimmedStream":
        share_left = 1 - np.diff(gaps).sum() / len(whole.ids)
        return cls(name, whole.dtype, round(share_left * whole.bytes), whole.end_id, whole, gaps)

    @cached_property
    def ids(self) -> Any:
        kept = np.concatenate(([0], self.gaps.ravel(), [len(self.whole.ids)])).reshape(-1, 2)
        kept = kept[kept[:, 0] < kept[:, 1]]
        edges = [0, *np.diff(kept).cumsum().tolist()]

        def part(number: int) -> np.ndarray:
            begin, end = kept[number].tolist()
            return self.whole.ids[begin:end]

        return JoinedIds(part, edges, range(edges[-1]))

    @cached_property
    def documents(self) -> np.ndarray:
        edges = self.whole.documents
        begins, ends = self.gaps.T
        removed = np.append(0, (ends - begins).cumsum())
        begun = begins.searchsorted(edges)
        still_to_come = np.where(begun > 0, ends[begun - 1] - edges, 0).clip(0)
        edges = edges - removed[begun] + still_to_come
        return edges[edges[:, 0] < edges[:, 1]]


def merged(spans: np.ndarray, gap: int = 0) -> np.ndarray:
    """Join those of the spans, given as [spans, 2], that are at most `gap` apart."""
    if not len(spans):
        return spans
    spans = spans[spans[:, 0].argsort(kind="stable")]
    reached = np.maximum.accumulate(spans[:, 1])
    firsts = np.flatnonzero(np.append(True, spans[1:, 0] > reached[:-1] + gap))
    joined = spans[firsts]
    joined[:, 1] = reached[np.append(firsts[1:], len(spans)) - 1]
    return joined


def within_documents(spans: np.ndarray, stream: TokenStream) -> np.ndarray:
    """Return gaps for these spans of text. A control token goes only with its whole document."""
    documents = stream.documents
    firsts = documents[:, 1].searchsorted(spans[:, 0], "right")
    counts = documents[:, 0].searchsorted(spans[:, 1]) - firsts
    earlier = counts.cumsum() - counts
    touched = documents[np.arange(counts.sum()) + np.repeat(firsts - earlier, counts)]
    gaps = np.repeat(spans, counts, axis=0).clip(touched[:, :1], touched[:, 1:])
    has_end_token = int(stream.read(0, 1)[0] != stream.end_id)
    gaps[(gaps == touched).all(1)] += (-1, has_end_token)
    return merged(gaps.clip(max=len(stream.ids)))

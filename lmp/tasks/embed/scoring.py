"""Score vectors by how they rank all the candidates, beside BM25, or by Spearman's correlation."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np

from lmp.data.words import is_unspaced
from lmp.errors import InputError
from lmp.tasks.embed.data import Prompted, prompted
from lmp.tasks.embed.reading import Row

Vectors = Mapping[Prompted, np.ndarray]
_DISCOUNTS = 1 / np.log2(np.arange(2, 12))
_QUERIES_AT_ONCE = 256


class Search:
    """Each first text is a query against all the others. A labelled one seeks its own label."""

    def __init__(self, rows: Sequence[Row]) -> None:
        matches, labelled = defaultdict[Prompted, set[Prompted]](set), defaultdict(set)
        candidates = [text for row in rows for text in prompted(row)[row.kind != "labels" :]]
        for row in rows:
            query, *others = prompted(row)
            matches[query].update(others[:1])
            labelled[row.label].add(query)
        for row in (row for row in rows if row.kind == "labels"):
            matches[prompted(row)[0]] |= labelled[row.label] - {prompted(row)[0]}
        self._numbers = {text: number for number, text in enumerate(dict.fromkeys(candidates))}
        numbered = {
            query: sorted(map(self._numbers.__getitem__, own)) for query, own in matches.items()
        }
        self._matches = {query: own for query, own in numbered.items() if own}
        if not self._matches:
            raise InputError("No two validation texts share a label. Give more, or --valid.")

    def scores(self, vectors: Vectors, scale: float) -> dict[str, float]:
        candidates, losses = np.stack([vectors[text] for text in self._numbers]), []

        def cosines(queries: list[Prompted]) -> np.ndarray:
            return np.stack([vectors[text] for text in queries]) @ candidates.T

        rankings = []
        for found, wanted in self._rankings(cosines):
            logits = scale * found.astype(float)
            losses.append(np.logaddexp.reduce(logits) - np.logaddexp.reduce(logits[wanted]))
            rankings.append(_ranking(found, wanted))
        ndcg, firsts = zip(*rankings, strict=True)
        scores = {"loss": fmean(losses), "ndcg_at_10": fmean(ndcg), "recall_at_1": fmean(firsts)}
        counts = {"examples": len(self._matches), "candidates": len(candidates)}
        return scores | {"bm25_ndcg_at_10": self._bm25} | counts

    @cached_property
    def _bm25(self) -> float:
        import bm25s

        index = bm25s.BM25()
        index.index([_words(text) for _, text in self._numbers], show_progress=False)

        def weights(queries: list[Prompted]) -> np.ndarray:
            return np.stack([index.get_scores(_words(text)) for _, text in queries])

        return fmean(_ranking(*own)[0] for own in self._rankings(weights))

    def _rankings(
        self, similarities: Callable[[list[Prompted]], np.ndarray]
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        queries = [*self._matches]
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            batch = queries[start : start + _QUERIES_AT_ONCE]
            for query, found in zip(batch, similarities(batch), strict=True):
                if query in self._numbers:
                    found[self._numbers[query]] = -np.inf
                yield found, self._matches[query]


def _ranking(found: np.ndarray, wanted: list[int]) -> tuple[float, bool]:
    """Return nDCG@10, and whether the first is a match. In a tie, a match comes last."""
    is_match = np.zeros(len(found), bool)
    is_match[wanted] = True
    top = np.flatnonzero(found >= np.partition(found, -min(10, len(found)))[-min(10, len(found))])
    hits = is_match[top[np.lexsort((is_match[top], -found[top]))[:10]]]
    return float(_DISCOUNTS[: len(hits)] @ hits / _DISCOUNTS[: len(wanted)].sum()), bool(hits[0])


def _words(text: str) -> list[str]:
    spaced = text if text.isascii() else "".join(f" {c} " if is_unspaced(c) else c for c in text)
    return re.findall(r"[^\s!-/:-@\[-`{-~‘-”]+", spaced.casefold()) or [text]


class Correlation:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    def scores(self, vectors: Vectors, scale: float) -> dict[str, float]:
        cosines = np.array([np.dot(*(vectors[text] for text in prompted(r))) for r in self._rows])
        given = np.array([row.label for row in self._rows], float)
        found, wanted = (_ranks(values) - (len(values) - 1) / 2 for values in (cosines, given))
        spread = np.sqrt((found @ found) * (wanted @ wanted))
        logits = scale * cosines.astype(float)
        lower = (np.logaddexp.reduce(logits[given < own], initial=-np.inf) for own in given)
        loss = np.logaddexp.reduce(np.fromiter(lower, float) - logits, initial=0)
        spearman = float(found @ wanted / spread) if spread else 0.0
        return {"loss": float(loss), "spearman": spearman, "examples": len(given)}


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts + 1) / 2)[inverse]

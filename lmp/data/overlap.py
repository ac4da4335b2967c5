"""Estimate from a few excerpts how much validation text is also in the training text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmp.data.cache import Metadata, cached
from lmp.data.tokens import TokenStream

_EXCERPTS = 12
# An excerpt is longer than the licence headers and other boilerplate that documents share.
_EXCERPT_BYTES = 2000
# A document shorter than this may occur inside another by chance.
_CHANCE_BYTES = 100
_WINDOW_TOKENS = 2**21


def shared_share(valid: TokenStream, train: TokenStream) -> float:
    """Return the fraction of evenly spaced excerpts of `valid` that also occur in `train`."""

    def search(_: Path) -> Metadata:
        middles = np.linspace(0, valid.tokens, 2 * _EXCERPTS + 1, dtype=int)[1::2]
        missing = [_excerpt(valid, middle) for middle in middles]
        for window in _windows(train, overlap=max(map(len, missing))):
            missing = _absent(missing, window)
        return {"share": 1 - len(missing) / _EXCERPTS}

    key = [stream.path.parts[-2:] for stream in (valid, train)]
    return cached("overlaps", key, search)[1]["share"]


def _windows(stream: TokenStream, overlap: int) -> Iterator[np.ndarray]:
    for start in range(0, len(stream.ids), _WINDOW_TOKENS):
        yield stream.read(start, _WINDOW_TOKENS + overlap)


def _absent(excerpts: list[np.ndarray], ids: np.ndarray) -> list[np.ndarray]:
    # High bytes are mostly alike, which slows a search, so the low bytes are tried first.
    low_bytes = ids.astype(np.uint8).tobytes()
    return [
        excerpt
        for excerpt in excerpts
        if excerpt.astype(np.uint8).tobytes() not in low_bytes
        or excerpt.tobytes() not in ids.tobytes()
    ]


def _excerpt(stream: TokenStream, middle: int) -> np.ndarray:
    """Return tokens around `middle` from one document, as its neighbours may differ elsewhere."""
    ids, tokens_per_byte = stream.ids, stream.tokens / stream.bytes
    size = max(1, int(_EXCERPT_BYTES * tokens_per_byte))
    first, last = max(0, middle - size), min(stream.tokens, middle + size)
    starts = first + np.flatnonzero(stream.read(first, last + 1 - first) == ids[0])
    first = max(starts[starts <= middle], default=first)
    last = min(starts[starts > middle], default=last)
    if last - first < _CHANCE_BYTES * tokens_per_byte:
        # With its delimiters, it matches only a whole document.
        return stream.read(first, last + 1 - first)
    # Inside a longer text the words at the edges may be cut into other tokens.
    margin = min(8, (last - first) // 4)
    inner = stream.read(first + margin, last - first - 2 * margin)
    start = max(0, min(middle - first - size // 2, len(inner) - size))
    return inner[start : start + size]

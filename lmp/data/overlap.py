"""Whether validation text is also training text, judged by a few excerpts."""

from pathlib import Path

import numpy as np

from lmp.data.cache import Facts, cached
from lmp.data.tokens import TokenStream

_EXCERPTS = 12
# Longer than the licence headers and other boilerplate that different documents share.
_EXCERPT_BYTES = 2000
# A document shorter than this may occur inside another by chance.
_CHANCE_BYTES = 100
_CHUNK_BYTES = 2**22


def shared_share(valid: TokenStream, train: TokenStream) -> float:
    """The share of evenly spaced excerpts of `valid` that stand in `train` too."""

    def search(_: Path) -> Facts:
        middles = np.linspace(0, valid.tokens, 2 * _EXCERPTS + 1, dtype=int)[1::2]
        missing = [_excerpt(valid, middle).tobytes() for middle in middles]
        longest, window = max(map(len, missing)), b""
        with train.path.open("rb") as file:
            while missing and (chunk := file.read(_CHUNK_BYTES)):
                window = window[-longest:] + chunk
                missing = [excerpt for excerpt in missing if excerpt not in window]
        return {"share": 1 - len(missing) / _EXCERPTS}

    key = [stream.path.parts[-2:] for stream in (valid, train)]
    return cached("overlaps", key, search)[1]["share"]


def _excerpt(stream: TokenStream, middle: int) -> np.ndarray:
    """Tokens around `middle` that stay within its document, which may stand anywhere in others."""
    ids, tokens_per_byte = stream.ids, stream.tokens / stream.bytes
    reach = max(1, int(_EXCERPT_BYTES * tokens_per_byte))
    first, last = max(0, middle - reach), min(stream.tokens, middle + reach)
    starts = first + np.flatnonzero(ids[first : last + 1] == ids[0])
    first = max(starts[starts <= middle], default=first)
    last = min(starts[starts > middle], default=last)
    if last - first < _CHANCE_BYTES * tokens_per_byte:
        return ids[first : last + 1]  # With its edges, it matches only a whole document.
    # Inside a longer text the words at the edges may be cut into other tokens.
    margin = min(8, (last - first) // 4)
    inner = ids[first + margin : last - margin]
    start = max(0, min(middle - first - reach // 2, len(inner) - reach))
    return inner[start : start + reach]

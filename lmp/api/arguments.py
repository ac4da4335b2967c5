"""Arguments that may be one value or several."""

import os
from collections.abc import Sequence

Place = str | os.PathLike[str]
Data = Place | Sequence[Place]


def sources(data: Data) -> list[str]:
    return [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]


def strings(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)

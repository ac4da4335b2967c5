"""Arguments that may be one value or several."""

import os
from collections.abc import Sequence
from pathlib import Path

Place = str | os.PathLike[str]
Data = Place | Sequence[Place]


def sources(data: Data) -> list[str]:
    return [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]


def model_source(source: Place) -> str:
    """A path always means a folder, even one whose name could be that of a run."""
    return source if isinstance(source, str) else str(Path(source).absolute())


def strings(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)

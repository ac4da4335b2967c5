"""Check the arguments of the public functions, and convert them to the forms used inside."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass

Place = str | os.PathLike[str]
Data = Place | Sequence[Place]


def model_source(source: Place, checkpoint: str | int | None) -> tuple[str, str | None]:
    """Return both as strings. A path object always means a folder, never the name of a run."""
    spelled = source if isinstance(source, str) else str(Path(source).absolute())
    return spelled, None if checkpoint is None else str(checkpoint)


def sources(data: Data) -> list[str]:
    return [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]


def strings(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)

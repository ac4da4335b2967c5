"""Results of preparing data, each kept in a folder named after everything that it depends on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.errors import InputError

# Part of every key: raise it when the same input would be prepared differently.
FORMAT = 2
_ENTRY = "entry.json"

Metadata = dict[str, Any]


def cached(kind: str, key: object, build: Callable[[Path], Metadata]) -> tuple[Path, Metadata]:
    """The folder that `build` fills for `key`, and the facts that it returns; built only once."""
    folder = storage.cache_root() / kind / storage.digest(FORMAT, key)[:32]
    if (metadata := _read(folder)) is not None:
        return folder, metadata
    with storage.lock(folder, wait=True):
        if (metadata := _read(folder)) is not None:
            return folder, metadata
        with storage.writing(folder):
            for remains in (*folder.parent.glob(f"{storage.PARTIAL}*{folder.name}"), folder):
                storage.remove(remains)
        with storage.staged(folder) as aside:
            aside.mkdir()
            metadata = build(aside)
            entry = {"format": FORMAT, "facts": metadata, "sizes": _sizes(aside)}
            storage.write_json(aside / _ENTRY, entry)
    return folder, metadata


def _read(folder: Path) -> Metadata | None:
    try:
        entry = storage.read_versioned(folder / _ENTRY, FORMAT)
    except InputError:
        return None
    return entry.get("facts") if entry.get("sizes") == _sizes(folder) else None


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _ENTRY}

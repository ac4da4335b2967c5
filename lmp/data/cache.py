"""Cache the results of preprocessing, and the checksums of files, on disk.

Each result is kept in a folder that is named by a hash of everything that it depends on.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.errors import InputError, RunError

# This is part of every key. Raise it when the same input would be preprocessed differently.
FORMAT = 2
_ENTRY = "entry.json"

Metadata = dict[str, Any]
# File times are coarse: a second edit this soon after the first may leave them as they were.
SETTLING_NS = 2 * 10**9


def cached(kind: str, key: object, build: Callable[[Path], Metadata]) -> tuple[Path, Metadata]:
    """Return the cache folder for `key` and its metadata. On a miss, `build` makes both."""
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


def checksums(spec: str, paths: list[str]) -> list[str]:
    """Return the SHA-256 of each file, without reading one that has not changed.

    Each source keeps all its checksums in one memo file, so 100,000 files cost a single read.
    """
    memo_path = storage.cache_root() / "checksums" / f"{storage.digest(spec)[:32]}.json"
    known = _read_memo(memo_path)
    memo, sums = {}, []
    for path in paths:
        try:
            now, status = time.time_ns(), os.stat(path)  # noqa: PTH116
            # No program can set ctime back. On Windows it is the time of creation, and no use.
            key = (
                f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {path}"
            )
            sums.append(known.get(key) or storage.file_sha256(Path(path)))
        except OSError as error:
            raise InputError(
                f"Could not read {path}: {error.strerror}. Check the file and its permissions."
            ) from error
        if os.name != "nt" and now - status.st_ctime_ns >= SETTLING_NS:
            memo[key] = sums[-1]
    if memo != known:
        with suppress(RunError):
            storage.write_json(memo_path, {"files": memo, "check": storage.digest(memo)})
    return sums


def _read_memo(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(path.read_bytes())
        if stored["check"] == storage.digest(stored["files"]):
            return dict(stored["files"])
    return {}

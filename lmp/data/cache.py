"""Cache the results of preprocessing, and the checksums of files, on disk.

Each result is kept in a folder that is named by a hash of everything that it depends on.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.errors import InputError, RunError
from lmp.hardware.host import cores
from lmp.terminal import log

# This is part of every key. Raise it when the same input would be preprocessed differently.
FORMAT = 3
_ENTRY = "entry.json"
_ALWAYS_CHECKED_BYTES = 2**22
_thorough = ContextVar("thorough", default=False)

Metadata = dict[str, Any]
# File times are coarse: a second edit this soon after the first may leave them as they were.
SETTLING_NS = 2 * 10**9


def cached(kind: str, key: object, build: Callable[[Path], Metadata]) -> tuple[Path, Metadata]:
    """Return the cache folder for `key` and its metadata. `build` makes both if they are missing
    or damaged."""
    if found := look_up(kind, key):
        return found
    folder = _folder(kind, key)
    with storage.lock(folder, wait=True):
        if (metadata := _read(folder)) is not None:
            return folder, metadata
        if folder.exists():
            log.warning(f"{folder} is damaged, so it is made again.")
        with storage.writing(folder):
            for remains in (*folder.parent.glob(f"{storage.PARTIAL}*{folder.name}"), folder):
                storage.remove(remains)
        with storage.staged(folder) as aside:
            aside.mkdir()
            metadata = build(aside)
            files = {p.name: [_stamp(p), storage.file_sha256(p)] for p in aside.iterdir()}
            entry = {"format": FORMAT, "facts": metadata, "files": files}
            storage.write_sealed(aside / _ENTRY, entry)
    return folder, metadata


def look_up(kind: str, key: object) -> tuple[Path, Metadata] | None:
    """Return what `cached` would, if it is there already."""
    metadata = _read(folder := _folder(kind, key))
    return None if metadata is None else (folder, metadata)


def _folder(kind: str, key: object) -> Path:
    return storage.cache_root() / kind / storage.digest(FORMAT, key)[:32]


def is_checking_everything() -> bool:
    return _thorough.get()


@contextmanager
def checking_everything() -> Iterator[None]:
    """Compare every cached file that is used with its checksum, however large it is."""
    token = _thorough.set(True)
    try:
        yield
    finally:
        _thorough.reset(token)


def _read(folder: Path) -> Metadata | None:
    try:
        entry = storage.read_sealed(folder / _ENTRY, FORMAT)
        is_intact = all(_is_intact(folder / name, *own) for name, own in entry["files"].items())
    except (InputError, OSError):
        return None
    return entry["facts"] if is_intact else None


def _is_intact(path: Path, stamp: str, sha256: str) -> bool:
    """Check a file. A large one is read only after a write, so that a run starts at once."""
    if _thorough.get() or path.stat().st_size <= _ALWAYS_CHECKED_BYTES:
        return storage.file_sha256(path) == sha256
    return _stamp(path) == stamp or checksums(str(path), [str(path)]) == [sha256]


def _stamp(path: Path) -> str:
    """Return a text that any write to the file changes, since no program can set ctime back."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def checksums(spec: str, paths: list[str]) -> list[str]:
    """Return the SHA-256 of each file, without reading one that has not changed.

    Each source keeps all its checksums in one memo file, so 100,000 files cost a single read.
    """
    memo_path = storage.cache_root() / "checksums" / f"{storage.digest(spec)[:32]}.json"
    known = _read_memo(memo_path)
    memo = {}

    def checksum(path: str) -> str:
        age = time.time_ns() - Path(path).stat().st_ctime_ns
        key = f"{_stamp(Path(path))} {path}"
        found = known.get(key) or storage.file_sha256(Path(path))
        # On Windows, ctime is the time of creation, and no use.
        if os.name != "nt" and age >= SETTLING_NS:
            memo[key] = found
        return found

    try:
        large = [path for path in paths if Path(path).stat().st_size > _ALWAYS_CHECKED_BYTES]
        with ThreadPoolExecutor(cores()) as pool:
            ready = dict(zip(large, pool.map(checksum, large), strict=True))
        sums = [ready.get(path) or checksum(path) for path in paths]
    except OSError as error:
        raise InputError(
            f"Could not read {error.filename or spec}: {error.strerror}. "
            "Check the file and its permissions."
        ) from error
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

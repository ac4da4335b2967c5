"""Cache the results of preprocessing, and the checksums of files, on disk.

Each result is kept in a folder that is named by a hash of everything that it depends on.
"""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lmp import ownership, storage
from lmp.errors import InputError, RunError
from lmp.hardware.host import cores
from lmp.terminal import log

# This is part of every key. Raise it when the same input would be preprocessed differently.
FORMAT = 3
_ENTRY = "entry.json"
_ALWAYS_CHECKED_BYTES = 2**22
_thorough = ContextVar("thorough", default=False)
_used: ContextVar[set[Path] | None] = ContextVar("used", default=None)

Metadata = dict[str, Any]
# File times are coarse: a second edit this soon after the first may leave them as they were.
SETTLING_NS = 2 * 10**9


def cached(kind: str, key: object, build: Callable[[Path], Metadata]) -> tuple[Path, Metadata]:
    """Return the cache folder for `key` and its metadata. `build` makes both if they are missing
    or damaged."""
    if found := look_up(kind, key):
        return found
    folder = _folder(kind, key)
    if _used.get() is not None:
        raise InputError(f"{folder} is not in the cache.")
    with storage.lock(folder, wait=True):
        if (metadata := _read(folder)) is not None:
            return folder, metadata
        if (folder / _ENTRY).exists():
            log.warning(f"{folder} is damaged, so it is made again.")
        with storage.writing(folder):
            for remains in folder.parent.glob(f"{storage.PARTIAL}*-{folder.name}"):
                storage.remove(remains)
        with storage.staged(folder, storage.move_into) as aside:
            aside.mkdir()
            metadata = build(aside)
            files = {p.name: [_stamp(p), storage.file_sha256(p)] for p in aside.iterdir()}
            entry = {"format": FORMAT, "facts": metadata, "files": files}
            storage.write_sealed(aside / _ENTRY, entry)
    return folder, metadata


def look_up(kind: str, key: object) -> tuple[Path, Metadata] | None:
    """Return what `cached` would, if it is there already."""
    metadata = _read(folder := _folder(kind, key))
    if (used := _used.get()) is not None:
        used.add(folder)
    return None if metadata is None else (folder, metadata)


@contextmanager
def noting_use(used: set[Path]) -> Iterator[None]:
    """Add each entry that is asked for to `used`. Nothing is written: a missing one is an error."""
    token = _used.set(used)
    try:
        yield
    finally:
        _used.reset(token)


def entries() -> dict[Path, list[Path]]:
    """Return the folder of each entry, whole or half written, with the files that lmp put there.

    The file that lists the others comes last, so that a deletion that is cut short can go on.
    """
    found = {}
    for folder in sorted(storage.cache_root().glob("*/*")):
        is_entry = re.fullmatch("[0-9a-f]{32}", ownership.final_name(folder))
        if not is_entry or not folder.is_dir() or folder.is_symlink():
            continue
        files = [path for path in folder.iterdir() if path.is_file()]
        if ownership.is_temporary(folder):
            found[folder] = files
            continue
        with suppress(InputError, KeyError):
            entry = storage.read_versioned(folder / _ENTRY, FORMAT)
            listed = entry["files"] if "files" in entry else entry["sizes"]  # in the first release
            found[folder] = [*(path for path in files if path.name in listed), folder / _ENTRY]
    return found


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
    if memo != known and _used.get() is None:
        with suppress(RunError):
            storage.write_json(memo_path, {"files": memo, "check": storage.digest(memo)})
    return sums


def _read_memo(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(path.read_bytes())
        if stored["check"] == storage.digest(stored["files"]):
            return dict(stored["files"])
    return {}

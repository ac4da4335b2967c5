"""Write files atomically (temporary file, fsync, rename), and locate the runs and the cache."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmp.errors import InputError, NewerFormat, RunError

PARTIAL = ".partial-"


def experiments_root() -> Path:
    return Path(os.environ.get("LMP_EXP_DIR") or "exp")


def cache_root() -> Path:
    return Path(os.environ.get("LMP_CACHE_DIR") or "data/cache")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. "
            "Check the free space and permissions there, then run the same command again."
        ) from error


@contextmanager
def staged(path: Path, publish: Callable[[Path, Path], object] = Path.replace) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and rename it to `path` once it is complete."""
    temporary = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(temporary)
            yield temporary
            for part in (*temporary.rglob("*"), temporary) if temporary.is_dir() else (temporary,):
                flush(part)
            publish(temporary, path)
            flush(path.parent)
    finally:
        with suppress(OSError):
            remove(temporary)


def move_into(source: Path, folder: Path) -> None:
    """Rename the folder `source`, or if `folder` is there, move its files in beside the others."""
    if not folder.exists():
        source.replace(folder)
        return
    for path in list(source.iterdir()):
        path.replace(folder / path.name)


def remove(path: Path) -> None:
    """Delete a temporary file or folder. For any that a user may have added to, see `ownership`.

    A folder is renamed first, so it is never found half deleted.
    """
    if path.is_dir() and not path.is_symlink():
        if not path.name.startswith(PARTIAL):
            path = path.replace(path.with_name(f"{PARTIAL}{os.getpid()}-old-{path.name}"))
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_abandoned(path: Path) -> None:
    """Delete the temporary copies of `path` that killed processes have left."""
    import psutil

    for remains in path.parent.glob(f"{PARTIAL}*"):
        writer, _, name = remains.name.removeprefix(PARTIAL).partition("-")
        if name == path.name and writer.isdecimal() and not psutil.pid_exists(int(writer)):
            with suppress(OSError):
                remove(remains)


def write_text(path: Path, text: str) -> None:
    with staged(path) as temporary:
        temporary.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object whose `format` must be a version that this release knows."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged ({error}).") from error
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{path} is damaged: it has no format version.")
    if stored["format"] > newest:
        raise NewerFormat(
            f"{path} has format version {stored['format']}, and this lmp reads up to {newest}. "
            "Upgrade lmp to open it."
        )
    return stored


def write_sealed(path: Path, value: dict[str, Any]) -> None:
    """Write a JSON object with a checksum of itself, so that any later change is noticed."""
    write_json(path, value | {"seal": digest(value)})


def read_sealed(path: Path, newest: int) -> dict[str, Any]:
    stored = read_versioned(path, newest)
    if stored.pop("seal", None) != digest(stored):
        raise InputError(f"{path} is damaged or was edited: it does not match its checksum.")
    return stored


@contextmanager
def lock(path: Path, wait: bool) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The operating system releases it if the holder dies."""
    from filelock import FileLock, Timeout

    held = FileLock(_lock_file(path), timeout=-1 if wait else 0)
    with writing(path):
        try:
            Path(held.lock_file).parent.mkdir(parents=True, exist_ok=True)
            held.acquire()
        except Timeout:
            raise InputError(
                f"{path} is in use by another lmp process. Wait for it, or choose another name."
            ) from None
    try:
        yield
    finally:
        held.release()


def _lock_file(path: Path) -> Path:
    return path.parent / ".locks" / path.name


def is_locked(path: Path) -> bool:
    if not os.path.exists(_lock_file(path)):  # noqa: PTH110
        return False
    try:
        with lock(path, wait=False):
            return False
    except InputError:
        return True
    except RunError:  # Nobody is writing in a folder that cannot be written.
        return False


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: Any) -> str:
    """Return a SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
            import fcntl

            with suppress(OSError):  # A network drive may not know this.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)

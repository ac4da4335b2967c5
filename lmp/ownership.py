"""The one rule for deleting and overwriting: lmp does so only to files that it wrote.

Each kind of folder declares its `Contents`. Whatever else lies in such a folder is the user's, and
stays where it is. A single file, such as a plot, is known by a signature in it.
"""

import gzip
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from lmp import storage
from lmp.errors import InputError

ANYTHING = b""
SEALED = rb'\{\s+"format": \d+,.*"seal": "[0-9a-f]{64}"\s+\}\s*\Z'
"""This is the signature of what `storage.write_sealed` writes."""
_INCOMPLETE = ".lmp-incomplete"
"""While a folder holds this file, lmp's files there are half written or half deleted, and count as
gone. It lists the entries that are whole all the same."""
_TEMPORARY = re.compile(rf"{re.escape(storage.PARTIAL)}\d+-(old-)?")
_SIGNED_BYTES = 2**26


@dataclass(frozen=True)
class Contents:
    files: Mapping[str, bytes]
    """This maps a pattern of names to a pattern that the start of such a file must match."""
    folders: Mapping[str, "Contents"] = field(default_factory=dict)

    def own_files(self, folder: Path) -> list[Path]:
        """Return the files that lmp wrote in `folder`, at any depth."""
        found = []
        for path in _entries(folder):
            if inner := self._subfolder(path):
                found += inner.own_files(path)
            elif self._owns(path):
                found.append(path)
        return found

    def are_in(self, folder: Path) -> bool:
        """Say whether `folder` holds any of these, and not only remains or the user's files."""
        lasting = (path for path in _entries(folder) if not is_temporary(path))
        return not is_incomplete(folder) and any(map(self._owns, lasting))

    def has_name(self, path: Path) -> bool:
        """Say whether lmp writes a file of this name, whoever wrote the one that is there."""
        return any(re.fullmatch(pattern, path.name) for pattern in self.files)

    def may_write(self, path: Path) -> bool:
        return not os.path.lexists(path) or self._owns(path)

    def remove(self, folder: Path, spared: Collection[str] = ()) -> None:
        """Delete lmp's files but the `spared` entries. After a kill, all are there or none."""
        if is_temporary(folder):
            self._delete(folder)
        elif spared or self._is_shared(folder):
            with self.incomplete(folder, spared):
                self._delete(folder, {*spared, _INCOMPLETE})
            _remove_if_empty(folder)
        else:
            aside = folder.with_name(f"{storage.PARTIAL}{os.getpid()}-old-{folder.name}")
            self._delete(folder.replace(aside))

    def move(self, folder: Path, target: Path) -> None:
        """Move lmp's files to the new folder `target`."""
        if not self._is_shared(folder):
            folder.rename(target)
            return
        target.mkdir()
        files = self.own_files(folder)
        with self.incomplete(folder):
            for path in files:
                path.rename(target / path.name)

    def staged(self, folder: Path) -> AbstractContextManager[Path]:
        """Stage `folder` as `storage.staged` does, though the user's files may be in it."""

        def publish(aside: Path, _: Path) -> None:
            if not _entries(folder):
                aside.replace(folder)
                return
            with self.incomplete(folder):
                storage.move_into(aside, folder)

        return storage.staged(folder, publish)

    @contextmanager
    def incomplete(self, folder: Path, spared: Collection[str] = ()) -> Iterator[None]:
        """Unless the block ends well, `tidy` will delete lmp's files but the `spared` entries."""
        storage.write_text(folder / _INCOMPLETE, "\n".join(spared))
        yield
        storage.flush(folder)
        (folder / _INCOMPLETE).unlink()
        storage.flush(folder)

    def remains(self, folder: Path) -> list[Path]:
        """Return the files that a killed process left half written or half deleted."""
        found = []
        for path in _entries(folder):
            inner = self._subfolder(path)
            if is_temporary(path) or _is_given_up(path):
                found += inner.own_files(path) if inner else [path] * self._owns(path)
            elif inner:
                found += inner.remains(path)
        return found

    def tidy(self, folder: Path) -> None:
        """Delete the `remains`. The caller holds the lock of `folder`."""
        if is_incomplete(folder):
            self._delete(folder, {*_spared(folder), _INCOMPLETE})
            (folder / _INCOMPLETE).unlink()
            _remove_if_empty(folder)
        for path in _entries(folder):
            inner = self._subfolder(path)
            if inner and is_temporary(path):
                inner._delete(path)
            elif inner:
                inner.tidy(path)
            elif is_temporary(path) and self._owns(path):
                path.unlink()

    def _delete(self, folder: Path, spared: Collection[str] = ()) -> None:
        for path in _entries(folder):
            if path.name in spared:
                continue
            if inner := self._subfolder(path):
                inner._delete(path)
            elif self._owns(path):
                path.unlink()
        _remove_if_empty(folder)

    def _is_shared(self, folder: Path) -> bool:
        """Say whether anything of the user's is in `folder`. A link to it is the user's too."""
        return folder.is_symlink() or any(
            inner._is_shared(path) if (inner := self._subfolder(path)) else not self._owns(path)
            for path in _entries(folder)
        )

    def _subfolder(self, path: Path) -> "Contents | None":
        for pattern, contents in self.folders.items():
            if re.fullmatch(pattern, final_name(path)) and path.is_dir():
                return contents
        return None

    def _owns(self, path: Path) -> bool:
        for pattern, signature in {re.escape(_INCOMPLETE): ANYTHING, **self.files}.items():
            if re.fullmatch(pattern, final_name(path)):
                return is_signed(path, ANYTHING if is_temporary(path) else signature)
        return False


def refuse_foreign(path: Path, signature: bytes, what: str) -> None:
    """Raise if writing `path` would replace anything but an earlier `what` with this signature."""
    if os.path.lexists(path) and not is_signed(path, signature):
        raise InputError(f"{path} exists, and is not an earlier {what}. Choose another name.")


def is_temporary(path: Path) -> bool:
    return _TEMPORARY.match(path.name) is not None


def final_name(path: Path) -> str:
    """Return the name that a temporary file was to get, or that a half deleted folder had."""
    return _TEMPORARY.sub("", path.name, count=1) if is_temporary(path) else path.name


def is_incomplete(folder: Path) -> bool:
    return os.path.lexists(folder / _INCOMPLETE)


def _is_given_up(path: Path) -> bool:
    return is_incomplete(path.parent) and path.name not in _spared(path.parent)


def _spared(folder: Path) -> list[str]:
    return (folder / _INCOMPLETE).read_text(errors="replace").splitlines()


def is_signed(path: Path, signature: bytes) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if signature == ANYTHING:
        return True
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as file:
            return re.match(signature, file.read(_SIGNED_BYTES), re.DOTALL) is not None
    except (OSError, EOFError):
        return False


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

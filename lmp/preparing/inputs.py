"""List and name the input files, and note what they hold when the job begins."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import NamedTuple

from wcmatch import glob

from lmp.data.cache import checksums
from lmp.data.manifest import prepared_folder
from lmp.data.readers import limits, open_source
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.readers.hub import HubSource
from lmp.data.readers.listing import UNREADABLE, File, Listing, is_for_prepare
from lmp.data.readers.secrets import SECRET_FILE
from lmp.data.readers.table import is_number_or_date
from lmp.data.splits import Split, splits_across
from lmp.errors import InputError
from lmp.preparing.chunks import Note
from lmp.settings import DataSettings

SLICE_BYTES = 2**25
_LINE_BYTES = 4 * limits.RECORD_CHARACTERS
OTHER_FORMAT = "file of another format"
_ADVICE = {
    "archive": "Only zip and tar archives are read. Unpack it.",
    "PDF or office file": "Its format is not read. Save it as DOCX, PDF, XLSX or plain text.",
}


@dataclass(frozen=True)
class Slice(File):
    """These are the lines of a file that begin within `size` bytes from `start`."""

    start: int

    def open(self) -> BufferedReader:
        with Path(self.path).open("rb") as file:
            if self.start:
                file.seek(self.start - 1)
                file.readline(_LINE_BYTES)
            lines = file.read(max(0, self.start + self.size - file.tell()))
            rest = file.readline(_LINE_BYTES) if lines[-1:] not in (b"", b"\n") else b""
        return BufferedReader(BytesIO(lines + rest))


class Input(NamedTuple):
    name: str
    """The corpus calls the file by this name, which does not depend on where DATA is kept."""
    file: File
    checksum: str
    reader: FileSource
    stamp: str | None
    """This is the file's `stamp` from before its checksum was taken, or None if it is remote."""
    split: Split = "train"

    @property
    def key(self) -> str:
        return f"{self.name}\0{self.file.start}" if isinstance(self.file, Slice) else self.name


def stamp(file: File) -> str:
    """Return a text that any write to the file changes, even one that is then undone."""
    try:
        status = Path(file.path).stat()
    except OSError:
        return "gone"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def excluder(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of whether a pattern matches a path, at any depth, or one of its folders."""
    globs = [f"**/{p.removeprefix('./').strip('/')}{end}" for p in patterns for end in ("", "/**")]
    match = glob.compile(globs, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE).match
    return lambda name: bool(globs) and match(name.lstrip("/"))


def left_out(name: str, reason: str) -> Note:
    """Return the note on a file that is not opened. It has advice if the file may hold text."""
    if reason == SECRET_FILE:
        return Note(name, reason, "It may hold keys or passwords, so it is left out.")
    return Note(name, OTHER_FORMAT, _ADVICE[reason]) if reason in _ADVICE else Note(name, reason)


class Inputs:
    def __init__(self, settings: DataSettings, exclude: Sequence[str], out: Path) -> None:
        self.labels: list[str] = []
        self.places: list[str] = []
        """These paths lead from `out` to the local DATA."""
        self.found: list[Input] = []
        self.skipped: list[Note] = []
        self._settings, self._exclude, self._out = settings, exclude, out.resolve()
        self._seen: set[str] = set()
        self._listed: list[list[str]] = []
        for spec in settings.train:
            if spec.startswith(("hf:", "builtin:")) or prepared_folder(spec):
                self._add_whole(spec)
            else:
                self._add_files(spec)
        splits = splits_across(self._listed)
        self.found = [
            one._replace(split=splits.get(one.file.path, one.split)) for one in self.found
        ]

    def _add_whole(self, spec: str) -> None:
        self._refuse_own(Path(spec))
        source = open_source(spec, self._settings)
        folder = prepared_folder(spec)
        label = self._label(Path(spec) if folder else spec)
        paths = [file.path for file in source.files]
        is_remote = isinstance(source, HubSource)
        stamps = [None if is_remote else stamp(file) for file in source.files]
        if is_remote:
            names, sums = paths, [source.spec] * len(paths)
        else:
            root = os.path.commonpath([Path(path).parent for path in paths])
            names, sums = [f"{label}{path[len(root) :]}" for path in paths], source.content()
        reader, is_excluded = _reader(source), excluder(self._exclude)
        reader.settings = source.settings.model_copy(
            update={"keep_secrets": self._settings.keep_secrets}
        )
        for name, file, checksum, stamped in zip(names, source.files, sums, stamps, strict=True):
            if is_excluded(name):
                self.skipped.append(Note(name, "excluded file"))
            else:
                is_held_out = folder and Path(file.path).name.startswith("valid")
                split: Split = "valid" if is_held_out else "train"
                self.found.append(Input(name, file, checksum, reader, stamped, split))

    def _add_files(self, spec: str) -> None:
        listing = Listing(spec, for_prepare=True, keep_secrets=self._settings.keep_secrets)
        self._refuse_own(listing.base)
        base = Path(listing.spec) if listing.is_one_file else listing.base
        label, is_excluded = self._label(base), excluder(self._exclude)
        # A pattern may also spell the path as the user would, from DATA or from the root.
        is_spelled_out = excluder([pattern for pattern in self._exclude if "/" in pattern])

        def name_of(file: File) -> str:
            return label + file.path.removeprefix(str(base)).replace(os.sep, "/")

        wanted = []
        for file in listing.files:
            if is_excluded(name_of(file)) or is_spelled_out(file.path):
                reason = "excluded file"
            elif file.format in UNREADABLE and not is_for_prepare(file.path):
                reason = file.format
            elif not os.access(file.path, os.R_OK):
                reason = "locked file"
            else:
                wanted += [] if file.path in self._seen else [file]
                self._seen.add(file.path)
                continue
            self.skipped.append(left_out(name_of(file), reason))
        # Naming lmp's own folders would make the result depend on whether they exist yet.
        self.skipped += [
            left_out(name_of(file), file.format)
            for file in listing.left_out
            if file.format != "lmp folder"
        ]
        reader = _reader(LocalSource(listing, self._settings))
        stamps = [stamp(file) for file in wanted]
        sums = checksums(listing.spec, [file.path for file in wanted])
        self._listed.append([file.path for file in listing.files])
        for file, checksum, stamped in zip(wanted, sums, stamps, strict=True):
            self.found += _sliced(Input(name_of(file), file, checksum, reader, stamped))

    def _label(self, place: Path | str) -> str:
        """Name a DATA argument by as few of the last parts of its path as set it apart."""
        if isinstance(place, Path):
            with suppress(ValueError):  # On Windows, no path leads to another drive.
                self.places.append(os.path.relpath(place.resolve(), self._out))
        parts = place.absolute().parts[1:] if isinstance(place, Path) else (place,)
        names = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)] or [""]
        self.labels.append(next((n for n in names if n not in self.labels), names[-1]))
        return self.labels[-1]

    def _refuse_own(self, place: Path) -> None:
        if place.resolve().is_relative_to(self._out):
            raise InputError(f"{place} is both DATA and part of --out. Choose another --out.")


def _reader(source: FileSource) -> FileSource:
    """Return a copy that is cheap to send to a worker. It only asks if a file is the only one."""
    reader = copy(source)
    reader.files, reader.unread_documents = source.files[:2], ()
    return reader


def _sliced(whole: Input) -> list[Input]:
    """Cut a large file of plain JSON Lines into slices, if its text field is beyond doubt."""
    file, settings = whole.file, whole.reader.settings
    if file.format != "jsonl" or file.size <= SLICE_BYTES or settings.encoding:
        return [whole]
    field = settings.field or "text"
    try:
        with file.open() as stored:
            text = json.loads(stored.readline(SLICE_BYTES).decode("utf-8-sig"))[field]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return [whole]
    if not isinstance(text, str) or is_number_or_date(text):
        return [whole]
    reader = copy(whole.reader)
    reader.settings = settings.model_copy(update={"field": field})
    starts = range(0, file.size, SLICE_BYTES)
    slices = (Slice(file.path, min(SLICE_BYTES, file.size - at), "jsonl", at) for at in starts)
    return [whole._replace(file=part, reader=reader) for part in slices]

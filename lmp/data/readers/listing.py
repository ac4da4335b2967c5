"""List the files of a path or glob, in the same order on every file system.

A file's name decides its format.
"""

import json
import os
import unicodedata
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lmp.errors import InputError
from lmp.storage import cache_root, experiments_root

_COMPRESSION = {"gz", "gzip", "bz2", "xz", "zst", "zstd"}

_READABLE = {
    "text": "txt text md markdown rst",
    "jsonl": "jsonl ndjson jsonlines ldjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
}
_UNREADABLE = {
    "image": "png jpg jpeg gif bmp tif tiff webp ico icns heic avif svg psd",
    "media file": "mp3 wav flac ogg opus m4a aac mp4 m4v mov avi mkv webm",
    "archive": "zip tar tgz tbz2 txz 7z rar jar whl lz4 dmg iso",
    "PDF or office file": "pdf doc docx odt rtf xls xlsx ods ppt pptx odp epub mobi",
    "binary file": "pyc pyo so dll dylib exe o a class wasm bin pt pth ckpt safetensors gguf onnx "
    "npy npz pkl pickle h5 db sqlite sqlite3 ttf otf woff woff2",
}
_REMEDIES = {
    "archive": "Unpack it and give the folder.",
    "PDF or office file": "Save or export it as plain text or CSV.",
}
_FORMATS = {
    suffix: kind
    for kind, suffixes in (_READABLE | _UNREADABLE).items()
    for suffix in suffixes.split()
}
_HIDDEN = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
_TOOL_FOLDERS = {"__pycache__", "node_modules"}
# A pattern is the unmatched rest of a glob, one item per folder level. () matches everything.
Pattern = tuple[str, ...]


def format_of(name: str) -> str:
    """Return the format, a kind of non-text file, or "unknown" if the content must decide."""
    suffixes = name.lower().split(".")[1:]
    if suffixes and suffixes[-1] in _COMPRESSION:
        suffixes.pop()
    return _FORMATS.get(suffixes[-1], "unknown") if suffixes else "unknown"


def is_table(kind: str) -> bool:
    return kind in _READABLE and kind != "text"


def is_readable(kind: str) -> bool:
    return kind not in _UNREADABLE


def unreadable(name: str, kind: str) -> InputError:
    remedy = _REMEDIES.get(kind, "Give text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow files.")
    return InputError(f"{name} is {'an' if kind[0] in 'aeiou' else 'a'} {kind}, not text. {remedy}")


@dataclass(frozen=True, slots=True)
class File:
    path: str
    size: int
    format: str

    @property
    def name(self) -> str:
        """Return the path as messages show it."""
        return self.path.removeprefix(f"{Path.cwd()}{os.sep}")


class Listing:
    def __init__(self, spec: str, any_suffix: bool = False) -> None:
        """With `any_suffix`, a file given by name may end in a language's code, such as .pt."""
        self._any_suffix = any_suffix
        self.files: list[File] = []
        self.skipped: Counter[str] = Counter()
        self._seen: set[str] = set()
        self._own = {experiments_root().resolve(), cache_root().resolve()}
        if not spec:
            raise InputError("The path of the data is empty. Give a file, a folder or a glob.")
        # Unlike the functions of pathlib, these tolerate an unknown user or an overlong name.
        path = Path(spec if os.path.lexists(spec) else os.path.expanduser(spec)).absolute()  # noqa: PTH111
        self.is_one_file = os.path.isfile(path)  # noqa: PTH113
        try:
            self.spec = str(
                self._add_file(path, spec) if self.is_one_file else self._search(path, spec)
            )
        except OSError as error:
            raise InputError(
                f"Could not read {error.filename or spec}: {error.strerror}. "
                "Check the path and its permissions."
            ) from error

    def _add_file(self, path: Path, spec: str) -> Path:
        # A link keeps its own name, which tells the format where its target's may not.
        path = path.parent.resolve() / path.name
        kind = format_of(path.name)
        if not is_readable(kind):
            if not self._any_suffix:
                raise unreadable(spec, kind)
            kind = "unknown"
        self.files.append(File(str(path), path.stat().st_size, kind))
        return path

    def _search(self, path: Path, spec: str) -> Path:
        # Whatever exists is taken literally, so a folder may have brackets in its name.
        base = next(folder for folder in (path, *path.parents) if folder.is_dir())
        pattern = path.relative_to(base).parts
        if pattern and path.exists():
            raise InputError(
                f"{spec} is a pipe or device, which cannot be read twice. Save it to a file first."
            )
        if pattern and not any(mark in part for part in pattern for mark in "*?["):
            raise InputError(f"{spec} does not exist. Give a file, a folder, a glob or hf:NAME.")
        base = base.resolve()
        self._walk(base, base, {pattern})
        if not self.files:
            kinds = ", ".join(sorted(self.skipped))
            problem = "matches no file with text" if pattern else "holds no file with text"
            raise InputError(
                f"{spec} {problem}{f' (skipped: {kinds})' * bool(kinds)}. Check the path."
            )
        return base.joinpath(*pattern)

    def _walk(self, folder: Path, real: Path, patterns: set[Pattern]) -> None:
        self._seen.add(str(real))
        with os.scandir(folder) as scan:
            entries = {entry.name: entry for entry in scan}
        if () in patterns and self._add_saved_dataset(folder, set(entries)):
            return
        # macOS stores accents apart from their letters, which would change the order.
        for name in sorted(entries, key=lambda name: (unicodedata.normalize("NFC", name), name)):
            if rest := _after(patterns, name):
                asked_for = any(
                    p and p[0].startswith(".") and fnmatchcase(name, p[0]) for p in patterns
                )
                self._visit(entries[name], real, rest, name.startswith(_HIDDEN) and not asked_for)

    def _visit(
        self, entry: os.DirEntry[str], parent: Path, rest: set[Pattern], hidden: bool
    ) -> None:
        real = f"{parent}{os.sep}{entry.name}"
        if entry.is_symlink():
            real = os.path.realpath(real)
            if not os.path.exists(real):  # noqa: PTH110
                self.skipped["broken link"] += 1
                return
        if entry.is_dir():
            if reason := "hidden folder" if hidden else self._reason_to_avoid(Path(real), parent):
                self.skipped[reason] += 1
            else:
                self._walk(Path(entry.path), Path(real), rest)
        elif () not in rest:
            return
        elif hidden:
            self.skipped["hidden file"] += 1
        elif not entry.is_file():
            self.skipped["special file"] += 1
        elif not is_readable(kind := format_of(entry.name)):
            self.skipped[kind] += 1
        elif real in self._seen:
            self.skipped["repeated link"] += 1
        else:
            self._seen.add(real)
            self.files.append(File(entry.path, entry.stat().st_size, kind))

    def _reason_to_avoid(self, folder: Path, parent: Path) -> str | None:
        if parent.is_relative_to(folder):
            return "link loop"
        if str(folder) in self._seen:
            return "repeated link"
        if folder in self._own:
            return "lmp folder"
        if not os.access(folder, os.R_OK | os.X_OK):
            return "locked folder"
        if folder.name in _TOOL_FOLDERS or (folder / "pyvenv.cfg").exists():
            return "tool folder"
        return None

    def _add_saved_dataset(self, folder: Path, names: set[str]) -> bool:
        """Follow the index that `save_to_disk` wrote: stale and cached tables may lie beside it."""
        if "dataset_dict.json" in names:
            splits = _index(folder / "dataset_dict.json", "splits")
            if "train" not in splits and len(splits) != 1:
                raise InputError(
                    f'{folder} has no split "train" (found: {", ".join(splits)}). '
                    "Give the folder of one split."
                )
            if len(splits) > 1:
                self.skipped["other split"] += len(splits) - 1
            folder /= "train" if "train" in splits else splits[0]
        elif not {"state.json", "dataset_info.json"} <= names:
            return False
        for name in _index(folder / "state.json", "_data_files"):
            self.files.append(File(str(folder / name), (folder / name).stat().st_size, "arrow"))
        return True


def _after(patterns: set[Pattern], name: str) -> set[Pattern]:
    """Return the patterns left to match below `name`. The glob module would follow link loops."""
    rest: set[Pattern] = set()
    for pattern in patterns:
        if not pattern:
            rest.add(())
        elif pattern[0] == "**":
            rest |= {pattern} | _after({pattern[1:]}, name)
        elif name == pattern[0] or fnmatchcase(name, pattern[0]):
            rest.add(pattern[1:])
    return rest


def _index(path: Path, key: str) -> list[str]:
    """Return the names of the splits or tables that a saved data set lists under `key`."""
    try:
        items: list[Any] = json.loads(path.read_bytes())[key]
        return [Path(item["filename"] if isinstance(item, dict) else item).name for item in items]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Save the data set again.") from error

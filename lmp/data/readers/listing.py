"""List the files of a path or glob, in the same order on every file system."""

import os
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from wcmatch import glob

from lmp.data.manifest import is_prepared
from lmp.data.readers.secrets import SECRET_FILE, TO_KEEP, is_secret_name
from lmp.errors import InputError
from lmp.ownership import is_signed
from lmp.storage import cache_root, experiments_root

_COMPRESSION = {"gz", "gzip", "bz2", "xz", "zst", "zstd"}
TABLES = {
    "jsonl": "jsonl ndjson jsonlines ldjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
    "xlsx": "xlsx xlsm",
}
UNREADABLE = {
    "image": "png jpg jpeg gif bmp tif tiff webp ico icns heic avif svg psd",
    "media file": "mp3 wav flac ogg opus m4a aac mp4 m4v mov avi mkv webm",
    "archive": "zip wacz tar tgz tbz2 txz 7z rar jar whl lz4 dmg iso",
    "PDF or office file": "pdf doc docx odt rtf xls ods ppt pptx odp epub mobi",
    "binary file": "pyc pyo so dll dylib exe o a class wasm bin pt pth ckpt safetensors gguf onnx "
    "npy npz pkl pickle h5 db sqlite sqlite3 ttf otf woff woff2",
}
_KINDS = {"text": "txt text md markdown rst"} | TABLES | UNREADABLE
_FORMATS = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes.split()}
_FOR_PREPARE = {"pdf", "docx", "epub", "odt", "rtf", "zip", "wacz", "tar", "tgz", "tbz2", "txz"}
# These are text, but most of it is markup, times or base64.
_ENCODED = {"eml", "mbox", "srt", "vtt", "ipynb"}
ENCODED_DOCUMENT = "document for lmp prepare"
_HIDDEN = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
_EXPORTS = {
    "README.md": rb"---\nlibrary_name: [\w-]+\n.{0,500}\n- lmp\n---\n",
    "Modelfile": rb"FROM \./model\.gguf\nPARAMETER repeat_penalty 1\n",
}
_GLOB = glob.GLOBSTAR | glob.DOTGLOB


def suffix_of(name: str) -> str:
    """Return the last suffix of a file's name, leaving aside that of its compression."""
    suffixes = Path(name).name.lower().split(".")[1:]
    if suffixes and suffixes[-1] in _COMPRESSION:
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def is_compressed(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _COMPRESSION


def format_of(name: str) -> str:
    """Return the format, a kind of non-text file, or "unknown" if the content must decide."""
    return _FORMATS.get(suffix_of(name), "unknown")


def is_for_prepare(name: str) -> bool:
    """Return whether `lmp prepare` reads this file, which other commands skip."""
    return suffix_of(name) in _FOR_PREPARE | _ENCODED and not is_hidden(Path(name).name)


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


@dataclass(frozen=True)
class File:
    path: str
    size: int
    format: str

    @property
    def name(self) -> str:
        """Return the path as messages show it."""
        return self.path.removeprefix(f"{Path.cwd()}{os.sep}")

    def open(self) -> AbstractContextManager[BufferedReader]:
        return Path(self.path).open("rb")


class Listing:
    def __init__(
        self,
        spec: str,
        any_suffix: bool = False,
        for_prepare: bool = False,
        keep_secrets: bool = False,
        as_stored: bool = False,
    ) -> None:
        """With `any_suffix`, a file given by name may end in a language's code, such as .pt.

        With `for_prepare`, the files include documents and archives, and there may be none.
        """
        self.skipped: Counter[str] = Counter()
        self.left_out: list[File] = []
        """These files and folders were skipped. The format of each is the reason."""
        self._for_prepare = for_prepare
        self._keep_secrets = keep_secrets
        self._as_stored = as_stored
        if not spec:
            raise InputError("The path of the data is empty. Give a file, a folder or a glob.")
        # Unlike the functions of pathlib, these tolerate an unknown user or an overlong name.
        path = Path(spec if os.path.lexists(spec) else os.path.expanduser(spec)).absolute()  # noqa: PTH111
        self.is_one_file = os.path.isfile(path)  # noqa: PTH113
        try:
            if self.is_one_file:
                self.files, self.base = [_named_file(path, any_suffix, for_prepare)], path
                self.spec = self.files[0].path
                if self._is_encoded(path.name) and not any_suffix:
                    raise InputError(f"{path.name} is mostly markup. {extract_first(spec)}.")
                if self._is_secret(path.name):
                    self._leave_out_named_secret()
            else:
                self.spec, self.files = self._search(path, spec)
        except OSError as error:
            raise InputError(
                f"Could not read {error.filename or spec}: {error.strerror}. "
                "Check the path and its permissions."
            ) from error

    def _is_secret(self, name: str) -> bool:
        return not self._keep_secrets and is_secret_name(name)

    def _is_encoded(self, name: str) -> bool:
        return suffix_of(name) in _ENCODED and not (self._for_prepare or self._as_stored)

    def _leave_out_named_secret(self) -> None:
        """A file is given by name also when the shell expands a glob."""
        file = self.files.pop()
        if not self._for_prepare:
            raise InputError(
                f"{file.name} is named as files of keys and passwords are. Leave it out, or give "
                f"its folder or a quoted glob. If it holds no secret, rename it or {TO_KEEP}."
            )
        self.left_out.append(File(file.path, 0, SECRET_FILE))

    def _search(self, path: Path, spec: str) -> tuple[str, list[File]]:
        # Whatever exists is taken literally, so a folder may have brackets in its name.
        base = next(folder for folder in (path, *path.parents) if folder.is_dir())
        pattern = path.relative_to(base).parts
        if pattern and path.exists():
            raise InputError(f"{spec} is a pipe or device. Save it to a file first.")
        if pattern and not any(map(glob.is_magic, pattern)):
            raise InputError(f"{spec} does not exist. Give a file, a folder, a glob or hf:NAME.")
        self.base = base.resolve()
        files = list(self._walk(self.base, pattern or ("**",)))
        if not files and not (self._for_prepare and self.left_out):
            kinds = f" (skipped: {', '.join(sorted(self.skipped))})" if self.skipped else ""
            verb = "matches" if pattern else "holds"
            is_raw = any(is_for_prepare(file.path) for file in self.left_out)
            remedy = extract_first(spec) if is_raw else "Check the path"
            raise InputError(f"{spec} {verb} no file with text{kinds}. {remedy}.")
        return str(base.resolve().joinpath(*pattern)), files

    def _walk(self, base: Path, pattern: tuple[str, ...]) -> Iterator[File]:
        """Yield the files that match, and all those in a folder that matches, depth first."""
        stages = ["/".join([*pattern, "**"][:length]) for length in range(1, len(pattern) + 2)]
        matches = glob.compile(stages[-2:], flags=_GLOB).match
        may_hold_matches = glob.compile(stages, flags=_GLOB).match
        asks_for = glob.compile([part for part in pattern if part.startswith(".")]).match
        own = {experiments_root().resolve(), cache_root().resolve()}
        seen: set[Path] = set()
        # Each entry is a path from `base`, and the same with its parent's links resolved.
        waiting = [("", base)]
        while waiting:
            relative, place = waiting.pop()
            is_folder = os.path.isdir(place)  # noqa: PTH112
            if relative and not (may_hold_matches if is_folder else matches)(relative):
                continue
            real = Path(os.path.realpath(place)) if place.is_symlink() else place
            reason = _reason_to_skip(place, real, seen, own) if relative else None
            if relative and is_hidden(place.name) and not asks_for(place.name):
                reason = "hidden folder" if is_folder else "hidden file"
            elif self._for_prepare and reason in UNREADABLE and is_for_prepare(place.name):
                reason = None
            elif not (reason or is_folder) and self._is_secret(place.name):
                reason = SECRET_FILE
            elif not (reason or is_folder) and self._is_encoded(place.name):
                reason = ENCODED_DOCUMENT
            elif not (reason or is_folder) and self._as_stored and format_of(place.name) == "xlsx":
                reason = "PDF or office file"
            if reason:
                self.skipped[reason] += 1
                self.left_out.append(File(str(base / relative), 0, reason))
            elif not is_folder:
                seen.add(real)
                yield File(str(base / relative), real.stat().st_size, format_of(place.name))
            elif _is_saved_dataset(real) and (matches(relative) or pattern == ("**",)):
                yield from self._saved_dataset(base / relative)
            else:
                seen.add(real)
                # macOS stores accents apart from their letters, which would change the order.
                names = sorted(os.listdir(real), key=lambda n: (unicodedata.normalize("NFC", n), n))  # noqa: PTH208
                waiting += [(f"{relative}/{n}".lstrip("/"), real / n) for n in reversed(names)]

    def _saved_dataset(self, folder: Path) -> list[File]:
        """Ask `datasets` for the tables, since stale and cached ones may lie beside them."""
        import datasets

        try:
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        except Exception as error:  # The library's errors share no narrower class.
            raise InputError(f"{folder} is damaged ({error}). Save the data set again.") from error
        if isinstance(saved, dict):
            self.skipped["other split"] += len(saved) - 1
            saved = saved[training_split(list(saved), str(folder), f"{folder}{os.sep}")]
        paths = (Path(entry["filename"]) for entry in saved.cache_files)
        return [File(str(path), path.stat().st_size, "arrow") for path in paths]


def training_split(splits: list[str], name: str, prefix: str, wanted: str = "") -> str:
    """Return the split `wanted`, or else "train" or the only one."""
    split = wanted or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(
            f'{name} has no split "{split}" (found: {", ".join(splits)}). '
            f"Choose one, as in {prefix}{splits[0]}."
        )
    return split


def extract_first(spec: str) -> str:
    return f"Extract the text first: lmp prepare {shlex.quote(spec)} --out prepared"


def _named_file(path: Path, any_suffix: bool, for_prepare: bool) -> File:
    # A link keeps its own name, which tells the format where its target's may not.
    place, kind = str(path.parent.resolve() / path.name), format_of(path.name)
    if for_prepare:
        return File(place, path.stat().st_size, kind)
    if kind in UNREADABLE and not any_suffix:
        remedy = "Unpack it" if kind == "archive" else "Save or export it as plain text or CSV"
        if is_for_prepare(path.name):
            remedy = extract_first(File(place, 0, kind).name)
        raise InputError(f"{path.name} is not text ({kind}). {remedy}.")
    return File(place, path.stat().st_size, "unknown" if kind in UNREADABLE else kind)


def _reason_to_skip(place: Path, real: Path, seen: set[Path], own: set[Path]) -> str | None:
    if not os.path.exists(real):  # noqa: PTH110
        return "broken link"
    if real != place and place.parent.is_relative_to(real):
        return "link loop"
    if real in seen:
        return "repeated link"
    if not real.is_dir():
        kind = format_of(place.name)
        return "special file" if not real.is_file() else kind if kind in UNREADABLE else None
    if real in own:
        return "lmp folder"
    if not os.access(real, os.R_OK | os.X_OK):
        return "locked folder"
    if is_prepared(real) or _is_export(real):
        return "lmp folder"
    is_tool = real.name in ("__pycache__", "node_modules") or (real / "pyvenv.cfg").exists()
    return "tool folder" if is_tool else None


def _is_export(folder: Path) -> bool:
    return any(is_signed(folder / name, signature) for name, signature in _EXPORTS.items())


def _is_saved_dataset(folder: Path) -> bool:
    indexes = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all((folder / name).exists() for name in names) for names in indexes)

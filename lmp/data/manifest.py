"""Define the folder that `lmp prepare` writes. docs/prepare.md describes it."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from lmp import storage
from lmp.errors import InputError

FORMAT = 1
MANIFEST, TOKENIZER, REPORT, WORK = "manifest.json", "tokenizer", "skipped.jsonl", ".lmp-prepare"
SHARD_FILES = {"text": "text/{}.jsonl.gz", "ids": "tokens/{}.bin", "lengths": "tokens/{}.len"}
SHARD_NAME = r"(train|valid)-\d+-\d+-[0-9a-f]{12}"
_SHARD_FILE = re.compile(rf"{SHARD_NAME}\.(jsonl\.gz|bin|len)")


@dataclass(frozen=True)
class Shard:
    """A shard holds whole documents, as text and as a stream of ids."""

    name: str
    documents: int
    bytes: int
    tokens: int
    """This counts all the ids but the first, which is the start token."""
    text_sha256: str
    """This is the checksum of the documents, whatever their sources and their compression."""
    sha256: dict[str, str]
    """This has the checksum of each of the `SHARD_FILES`."""

    @property
    def is_held_out(self) -> bool:
        return self.name.startswith("valid")

    def path(self, folder: Path, kind: str) -> Path:
        return folder / SHARD_FILES[kind].format(self.name)


@dataclass(frozen=True)
class Manifest:
    data: list[str]
    clean: str
    tokenizer: str
    """This is the fingerprint of the tokenizer."""
    alphabet: int
    opening: str
    dropped: dict[str, int]
    shards: list[Shard]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} is not finished. Run the same lmp prepare command again.")
        stored: dict[str, Any] = storage.read_sealed(folder / MANIFEST, FORMAT)
        del stored["format"]
        stored["shards"] = [Shard(**shard) for shard in stored["shards"]]
        return cls(**stored)

    def write(self, folder: Path) -> None:
        storage.write_sealed(folder / MANIFEST, {"format": FORMAT, **asdict(self)})


def shard_files(folder: Path) -> list[Path]:
    """Return the files that are named as shards are, whether or not the manifest lists them."""
    paths = (*folder.glob("text/*"), *folder.glob("tokens/*"))
    return [path for path in paths if _SHARD_FILE.fullmatch(path.name)]


def is_prepared(folder: Path) -> bool:
    """Return whether `lmp prepare` wrote this folder, even if it is unfinished or damaged."""
    exists = os.path.exists  # Unlike pathlib's, this tolerates an overlong name.
    return exists(folder / WORK) or (exists(folder / MANIFEST) and bool(shard_files(folder)))


def prepared_folder(spec: str) -> Path | None:
    """Return the folder that the DATA argument `spec` names, if `lmp prepare` wrote it."""
    folder = Path(spec if os.path.lexists(spec) else os.path.expanduser(spec))  # noqa: PTH111
    return folder.resolve() if spec and is_prepared(folder) else None

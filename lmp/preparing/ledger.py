"""Remember which files a corpus was made of, and how they were grouped into batches.

The batches decide the shards and what is held out. So the ledger is stored twice, and either copy
stands in for the other: one in the work folder when a job begins, one beside the corpus at its end.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from lmp import storage
from lmp.data.manifest import WORK
from lmp.data.readers.hub import HubSource
from lmp.errors import InputError, NewerFormat
from lmp.preparing.inputs import Input

FORMAT = 1
BEGUN, FINISHED = f"{WORK}/batches.json", ".lmp-sources.json"
_BATCH_BYTES, _BATCH_FILES = 2**24, 4096
# A row has the number, the round and the keys of the inputs of one batch.
Entry = tuple[int, int, list[str]]


@dataclass(frozen=True)
class Batch:
    number: int
    round: int
    """The batches that one run of the command added have the same round."""
    inputs: list[Input]


@dataclass(frozen=True)
class Ledger:
    rows: list[Entry]
    checksums: dict[str, str]
    """This has the checksum of each file, by its name in the corpus."""
    keep_secrets: bool
    places: list[str] | None
    """These paths lead from the corpus to its DATA. Only the work folder has them."""
    readers: int = 0
    """This is the version of the code that read the files."""

    @classmethod
    def of(cls, batches: list[Batch], keep_secrets: bool, places: list[str], readers: int) -> Self:
        rows = [(b.number, b.round, [one.key for one in b.inputs]) for b in batches]
        checksums = {one.name: one.checksum for batch in batches for one in batch.inputs}
        return cls(rows, checksums, keep_secrets, places, readers)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if the ledger is missing or damaged."""
        try:
            stored = storage.read_sealed(path, FORMAT)
        except NewerFormat:
            raise
        except InputError:
            return None
        del stored["format"]
        return cls(**stored)

    @classmethod
    def of_corpus(cls, out: Path) -> Self | None:
        """Return the ledger of the last job that finished in `out`, if it can be had."""
        begun = cls.read(out / BEGUN)
        if finished := cls.read(out / FINISHED):
            return replace(finished, places=begun.places if begun else None)
        return begun if (out / FINISHED).exists() else None

    def begin(self, out: Path) -> None:
        storage.write_sealed(out / BEGUN, {"format": FORMAT, **asdict(self)})

    def finish(self, out: Path) -> None:
        storage.write_sealed(out / FINISHED, {"format": FORMAT, **asdict(self), "places": None})


def batches(inputs: list[Input], out: Path) -> list[Batch]:
    """Group the files. Those that `out` knows stay together, so their work stays valid."""
    waiting, found = {one.key: one for one in inputs}, list[Batch]()
    for number, round, keys in _rows(out):
        if known := [waiting.pop(key) for key in keys if key in waiting]:
            found.append(Batch(number, round, known))
    last = found[-1] if found else Batch(-1, -1, [])
    new, batch_size = replace(last, round=last.round + 1), _BATCH_BYTES
    for one in waiting.values():
        size = one.file.size or (_BATCH_BYTES if isinstance(one.reader, HubSource) else 0)
        if batch_size + size >= _BATCH_BYTES or len(new.inputs) == _BATCH_FILES:
            new, batch_size = Batch(new.number + 1, new.round, []), 0
            found.append(new)
        new.inputs.append(one)
        batch_size += size
    return found


def _rows(out: Path) -> list[Entry]:
    if ledger := Ledger.read(out / BEGUN) or Ledger.read(out / FINISHED):
        return ledger.rows
    try:  # The first release stored only the rows.
        rows = json.loads((out / BEGUN).read_bytes())
        return [(int(number), int(round), [*map(str, keys)]) for number, round, keys in rows]
    except (OSError, ValueError, TypeError, RecursionError):
        return []

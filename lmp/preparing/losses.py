"""Find the text that a corpus would lose to a new job. It may be the only copy of that text."""

import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from lmp.data.manifest import shard_files
from lmp.data.readers.compression import DAMAGE
from lmp.data.readers.secrets import SECRET_FILE, mentions_key
from lmp.data.readers.source import counted
from lmp.errors import InputError
from lmp.preparing.chunks import Note
from lmp.preparing.cleaning import text_hash
from lmp.preparing.inputs import Inputs
from lmp.preparing.ledger import Ledger
from lmp.preparing.reading import is_extracted
from lmp.terminal import log

_NAMED_FILES = 5


def check_files(out: Path, before: Ledger, inputs: Inputs) -> list[str]:
    """Return the files that were deleted or edited. Raise if DATA is other data altogether."""
    names = {one.name for one in inputs.found}
    checksums = {one.checksum for one in inputs.found}
    secrets = _secret_files(inputs.skipped)
    earlier = {name: checksum for name, checksum in before.checksums.items() if name not in secrets}
    changed = [name for name, checksum in earlier.items() if checksum not in checksums]
    if not changed:
        return []
    gone = [name for name in changed if name not in names]
    others = [place for place in before.places or () if place not in inputs.places]
    if elsewhere := [place for place in others if (out / place).exists()]:
        raise _refusal(out, str((out / elsewhere[0]).resolve()), changed)
    # If DATA may have moved, only its content can tell whether it is the same.
    is_in_place = before.places is not None and not others
    if len(gone) == len(earlier) or (not is_in_place and 2 * len(changed) >= len(earlier)):
        raise _refusal(out, "other files", changed)
    if gone:
        log.warning(
            f"{out} will lose the text of {counted(len(gone), 'file')} not in DATA: {listed(gone)}"
        )
    return changed


def check_text(out: Path, hashes: np.ndarray, notes: list[Note], inputs: Inputs) -> list[str]:
    """Do as `check_files` for a corpus without a ledger, given the `hashes` of the new text."""
    known, secrets = set(hashes.tolist()), _secret_files(notes)
    names = {one.name for one in inputs.found}
    changed, lost, total = dict[str, None](), 0, 0
    for source, text in _documents(out):
        # The text of a document that is still in DATA differs only because it is now read better.
        is_reread = source.partition("#")[0] in names and is_extracted(source.partition("#")[0])
        if source in secrets or is_reread or mentions_key(text):
            continue
        total += len(text)
        if text_hash(text.encode()) not in known:
            lost += len(text)
            changed[source] = None
    if changed and 2 * lost >= total:
        raise _refusal(out, "other files", list(changed))
    if changed:
        log.warning(f"{out} will lose text that DATA no longer has, of {listed(list(changed))}")
    return list(changed)


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED_FILES]) + " and more" * (len(names) > _NAMED_FILES)


def _secret_files(notes: list[Note]) -> set[str]:
    return {note.source for note in notes if note.reason == SECRET_FILE}


def _documents(out: Path) -> Iterator[tuple[str, str]]:
    """Yield the source and the text of each document that can still be read."""
    for path in sorted(shard_files(out)):
        if path.suffix == ".gz":
            with suppress(*DAMAGE, ValueError, KeyError), gzip.open(path) as lines:
                yield from ((row["source"], row["text"]) for row in map(json.loads, lines))


def _refusal(out: Path, origin: str, names: list[str]) -> InputError:
    return InputError(
        f"{out} was prepared from {origin}, and would lose the text of {listed(names)}. "
        "To add to it, give all its DATA again. Otherwise choose another --out."
    )

"""Guard the output folder: write only where nothing of the user's is, and delete only our own."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lmp import storage
from lmp.data.manifest import (
    MANIFEST,
    REPORT,
    SHARD_FILES,
    TOKENIZER,
    WORK,
    Manifest,
    is_prepared,
    shard_files,
)
from lmp.data.readers.source import counted
from lmp.data.tokenizers import Tokenizer, load_tokenizer, save_tokenizer
from lmp.errors import InputError, NewerFormat
from lmp.preparing.chunks import Note
from lmp.terminal import log


def refuse_foreign(out: Path, labels: list[str]) -> None:
    """Raise if `out` holds other files, or a corpus of other DATA, which may be its only copy."""
    if not is_prepared(out):
        if out.is_file() or any(path.name != "lost+found" for path in out.glob("*")):
            raise InputError(f"{out} holds other files. Give --out a new or an empty folder.")
        return
    try:
        before = Manifest.read(out).data
    except NewerFormat:
        raise
    except InputError:  # It is unfinished or damaged, and this run will mend that.
        return
    if missing := [label for label in before if label not in labels]:
        raise InputError(
            f"{out} was prepared from {', '.join(missing[:5])}, whose text it would lose. "
            "To add to it, give all its DATA again. Otherwise choose another --out."
        )


def guard_files(out: Path, before: set[str], now: set[str]) -> None:
    """Name the files whose text `out` is about to lose, and raise if that is all of them."""
    if not (gone := sorted(before - now)) or not (out / MANIFEST).exists():
        return
    names = ", ".join(gone[:5]) + " and more" * (len(gone) > 5)
    if len(gone) == len(before):
        raise InputError(
            f"DATA has none of the files that {out} was prepared from ({names}), whose text it "
            "would lose. To add to it, give all its DATA again. Otherwise choose another --out."
        )
    log.warning(f"{out} will lose the text of {counted(len(gone), 'file')} not in DATA: {names}")


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Lock `out`, and clear away what killed processes have left half written."""
    with storage.writing(out):
        (out / WORK).mkdir(parents=True, exist_ok=True)
    with storage.lock(out / WORK / "folder", wait=False):
        for folder in ("", "text/", "tokens/", f"{WORK}/", f"{WORK}/batch-*/"):
            for remains in [*out.glob(f"{folder}{storage.PARTIAL}[0-9]*")]:
                storage.remove(remains)
        yield


def stored_tokenizer(out: Path) -> Tokenizer | None:
    return load_tokenizer(out / TOKENIZER) if (out / TOKENIZER).exists() else None


def store_tokenizer(out: Path, tokenizer: Tokenizer) -> None:
    stored = stored_tokenizer(out)
    if stored is None or stored.fingerprint != tokenizer.fingerprint:
        storage.remove(out / MANIFEST)  # Its shards no longer fit, so the folder is unfinished.
        storage.remove(out / TOKENIZER)
        save_tokenizer(tokenizer, out / TOKENIZER)


def finish(out: Path, manifest: Manifest, notes: list[Note], work: Collection[Path]) -> None:
    """Write the manifest. Then delete the shards that it outdates, and all other `work`."""
    keys = ("source", "reason", "detail", "count")
    lines = (json.dumps(dict(zip(keys, note, strict=True))) + "\n" for note in notes)
    storage.write_text(out / REPORT, "".join(lines))
    manifest.write(out)
    wanted = {*work, *(shard.path(out, kind) for shard in manifest.shards for kind in SHARD_FILES)}
    for path in (*shard_files(out), *out.glob(f"{WORK}/[!.]*"), *out.glob(f"{WORK}/batch-*/*")):
        if path not in wanted:
            storage.remove(path)

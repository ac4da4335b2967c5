"""Guard the output folder: write only where nothing of the user's is, and delete only our own."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.data import tokenizers
from lmp.data.manifest import (
    MANIFEST,
    REPORT,
    SHARD_FILES,
    SHARD_NAME,
    TOKENIZER,
    WORK,
    Manifest,
    is_prepared,
    shard_files,
)
from lmp.data.tokenizers import Tokenizer, load_tokenizer, save_tokenizer
from lmp.errors import InputError, NewerFormat
from lmp.ownership import ANYTHING, Contents
from lmp.preparing.chunks import BATCH
from lmp.preparing.ledger import BEGUN, FINISHED

_WORK = Contents(
    {rf"batches\.json|tasks\.pickle|[0-9a-f]{{16}}\.npy|{SHARD_NAME}\.json": ANYTHING},
    {r"batch-[0-9a-f]{24}": BATCH},
)
_PREPARED = Contents(
    {re.escape(name): ANYTHING for name in (MANIFEST, REPORT, FINISHED)},
    {
        "text": Contents({rf"{SHARD_NAME}\.jsonl\.gz": ANYTHING}),
        "tokens": Contents({rf"{SHARD_NAME}\.(bin|len)": ANYTHING}),
        TOKENIZER: tokenizers.TOKENIZER,
        re.escape(WORK): _WORK,
    },
)


def refuse_foreign(out: Path, labels: list[str]) -> None:
    """Raise if `out` holds other files, or a corpus of other DATA, which may be its only copy."""
    other_files = InputError(f"{out} holds other files. Give --out a new or an empty folder.")
    if not is_prepared(out):
        if out.is_file() or any(path.name != "lost+found" for path in out.glob("*")):
            raise other_files
        return
    try:
        before = Manifest.read(out).data
    except NewerFormat:
        raise
    except InputError:  # It is unfinished or damaged, and this run will mend that.
        # These two are written last, so without a shard they are not ours.
        has_namesake = any((out / name).exists() for name in (MANIFEST, REPORT))
        if has_namesake and not (shard_files(out) or (out / FINISHED).exists()):
            raise other_files from None
        return
    if missing := [label for label in before if label not in labels]:
        raise InputError(
            f"{out} was prepared from {', '.join(missing[:5])}, whose text it would lose. "
            "To add to it, give all its DATA again. Otherwise choose another --out."
        )


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Lock `out`, and clear away what killed processes have left half written."""
    with storage.writing(out):
        (out / WORK).mkdir(parents=True, exist_ok=True)
    with storage.lock(out / WORK / "folder", wait=False):
        with storage.writing(out):
            _PREPARED.tidy(out)
        yield


def stored_tokenizer(out: Path) -> Tokenizer | None:
    folder = out / TOKENIZER
    return load_tokenizer(folder) if tokenizers.TOKENIZER.are_in(folder) else None


def store_tokenizer(out: Path, tokenizer: Tokenizer) -> None:
    stored = stored_tokenizer(out)
    if stored is None or stored.fingerprint != tokenizer.fingerprint:
        storage.remove(out / MANIFEST)  # Its shards no longer fit, so the folder is unfinished.
        if stored:
            tokenizers.TOKENIZER.remove(out / TOKENIZER)
        save_tokenizer(tokenizer, out / TOKENIZER)


def finish(out: Path, manifest: Manifest, report: Iterable[Any], work: Collection[Path]) -> None:
    """Write the manifest. Then delete the shards that it outdates, and all other `work`."""
    with storage.staged(out / REPORT) as aside, aside.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in report)
    manifest.write(out)
    shards = (shard.path(out, kind) for shard in manifest.shards for kind in SHARD_FILES)
    wanted = {out / BEGUN, *work, *shards}
    for path in (*shard_files(out), *_WORK.own_files(out / WORK)):
        if path not in wanted:
            path.unlink()
            if path.parent.parent.name == WORK:
                with suppress(OSError):  # The folder of a batch goes with its last file.
                    path.parent.rmdir()

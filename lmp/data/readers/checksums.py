"""The SHA-256 of files, remembered so that an unchanged corpus is not read again."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from lmp.errors import InputError, RunError
from lmp.storage import cache_root, digest, file_sha256, write_text

# File times are coarse: a second edit this soon after the first may leave them as they were.
SETTLING_NS = 2 * 10**9


def checksums(spec: str, paths: list[str]) -> list[str]:
    """One for each path. A source has one memo, so that 100,000 files cost one read of it."""
    memo_path = cache_root() / "checksums" / f"{digest(spec)[:32]}.json"
    known = _load(memo_path)
    memo, sums = {}, []
    for path in paths:
        try:
            now, status = time.time_ns(), os.stat(path)  # noqa: PTH116
            # No program can set ctime back. On Windows it is the time of creation, and no use.
            key = (
                f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {path}"
            )
            sums.append(known.get(key) or file_sha256(Path(path)))
        except OSError as error:
            raise InputError(
                f"Could not read {path}: {error.strerror}. Check the file and its permissions."
            ) from error
        if os.name != "nt" and now - status.st_ctime_ns >= SETTLING_NS:
            memo[key] = sums[-1]
    if memo != known:
        with suppress(RunError):
            write_text(memo_path, json.dumps({"files": memo, "check": digest(memo)}))
    return sums


def _load(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(path.read_bytes())
        if stored["check"] == digest(stored["files"]):
            return dict(stored["files"])
    return {}

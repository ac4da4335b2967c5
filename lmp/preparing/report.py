"""Tell the user what `lmp prepare` kept, and what it dropped."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmp.data.manifest import Manifest
from lmp.data.order import picked
from lmp.errors import InputError
from lmp.preparing.chunks import Note
from lmp.preparing.cleaning import Verdict
from lmp.preparing.inputs import OTHER_FORMAT
from lmp.preparing.selection import Selection
from lmp.terminal import log

_SHOWN_CHARACTERS, _SHOWN_NOTES = 300, 10
_REPORTED_BYTES = 100
_DROPPING = [verdict for verdict in Verdict if verdict not in (Verdict.KEPT, Verdict.NOTE)]


def dropped(notes: list[Note], selection: Selection | None = None) -> dict[str, int]:
    """Count what was skipped and dropped for each reason, in the order of the steps."""
    counts = Counter[str]()
    for note in notes:
        counts[note.reason] += note.number
    for verdict in _DROPPING:
        counts[verdict.reason] = int((selection.verdicts == verdict).sum()) if selection else 0
    return dict(+counts)


def no_text(notes: list[Note], selection: Selection | None = None) -> InputError:
    counts = ", ".join(f"{reason}: {n:,}" for reason, n in dropped(notes, selection).items())
    heading = f"No text is left{f' ({counts})' * bool(counts)}. Check DATA and the options."
    return InputError("\n".join([heading, *_lines(notes)]))


def warn(notes: list[Note], report: Path) -> None:
    for line in _lines(notes):
        log.warning(line)
    if notes:
        log.info(f"{report} lists all that was skipped, with the reasons.")


def _lines(notes: list[Note]) -> list[str]:
    """Describe the first few notes on files that the user probably wanted to be read."""
    wanted = [note for note in notes if note.detail and note.reason != "binary file"]
    # Damage comes first, and advice on other formats last.
    wanted.sort(key=lambda note: (note.reason == OTHER_FORMAT, note.reason != "unreadable file"))
    firsts = ((note.source, note.detail.partition("\n")[0]) for note in wanted[:_SHOWN_NOTES])
    return [line if line.startswith(name) else f"{name}: {line}" for name, line in firsts]


def examples(selection: Selection, rows: np.ndarray) -> list[dict[str, str]]:
    records = (record for part in selection.parts(rows) for record in part.records())
    return [{"source": r.source, "text": r.data.decode()[:_SHOWN_CHARACTERS]} for r in records]


def rows(notes: list[Note], selection: Selection) -> Iterator[dict[str, Any]]:
    """Yield the lines of the report: the notes, and then each document that was dropped."""
    yield from (dict(zip(("source", "reason", "detail", "count"), n, strict=True)) for n in notes)
    numbers = np.flatnonzero(np.isin(selection.verdicts, _DROPPING))
    records = (record for part in selection.parts(numbers) for record in part.records())
    for number, record in zip(numbers, records, strict=True):
        reason = Verdict(selection.verdicts[number]).reason
        start = record.data[:_REPORTED_BYTES].decode(errors="ignore")
        yield {"source": record.source, "reason": reason, "detail": "", "count": 1, "start": start}


def summary(manifest: Manifest, selection: Selection, show: int) -> dict[str, Any]:
    """Return what `lmp prepare --json` prints, with `show` examples of each verdict."""
    result: dict[str, Any] = {
        key: sum(getattr(shard, key) for shard in manifest.shards)
        for key in ("documents", "bytes", "tokens")
    }
    result["dropped"] = manifest.dropped
    for verdict in (Verdict.KEPT, *_DROPPING) if show else ():
        if len(rows := np.flatnonzero(selection.verdicts == verdict)):
            shown = examples(selection, rows[picked(len(rows), show)])
            result.setdefault("shown", {})[verdict.reason] = shown
    return result

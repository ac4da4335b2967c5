"""Declare what lmp writes in a run's folder, in any release. All else there is the user's."""

from pathlib import Path

from lmp.data.manifest import is_prepared
from lmp.data.tokenizers import TOKENIZER
from lmp.errors import InputError
from lmp.ownership import ANYTHING, SEALED, Contents, is_incomplete

CLEANED = "cleaned.json"
STEP, DAMAGED_STEP = r"step-([0-9]{8,})", r"damaged-[0-9]+-step-[0-9]{8,}"

CHECKPOINT = Contents(
    {r"state\.json": ANYTHING, r"(model|optimizer|average|buffers)\.safetensors": ANYTHING}
)
FROZEN = rb'(?s).{8}\{"__metadata__":\{"writtenBy":"lmp"'
CHECKPOINTS = Contents(
    {r"cleaned\.json": SEALED, r"frozen\.safetensors": FROZEN},
    {STEP: CHECKPOINT, DAMAGED_STEP: CHECKPOINT},
)
EVENTS = Contents({r"events\.out\.tfevents\.[0-9]+\.lmp": ANYTHING})
LOGS = Contents({r"rank-[0-9]+\.log": rb"\Z|[0-9-]{10} [0-9:,]{12} (INFO|WARNING|ERROR|Level)"})
# A run need not have the files with a signature, so a user may have taken their names.
RUN = Contents(
    {
        r"manifest\.json|config\.toml|metrics\.jsonl": ANYTHING,
        r"mlperf\.log": rb"\Z|:::MLLOG",
        r"diverged\.txt": rb"Training diverged",
        r"tracker\.json": rb'\{\s+"format": \d+,\s+"kind"',
        r"measures\.json": rb'\{\n  "format": \d+,\n  "measures": \[',
        r"scores\.json": rb'\{\n  "format": \d+,\n  "scores": \{',
    },
    {"tokenizer": TOKENIZER, "checkpoints": CHECKPOINTS, "tensorboard": EVENTS, "logs": LOGS},
)


def refuse_prepared(folder: Path) -> None:
    if is_prepared(folder):
        raise InputError(f"{folder} is a prepared corpus. Choose another --name.")


def refuse_in_the_way(folder: Path, holds_run: bool) -> None:
    """Raise if a new run in `folder` would write to a file of the user's, or take it for its own.

    If it `holds_run`, that run is about to be deleted.
    """
    refuse_prepared(folder)
    if (folder / "sweep.json").exists():
        raise InputError(f'"{folder.name}" is the name of a sweep. Choose another --name.')
    is_ours = holds_run or is_incomplete(folder)
    named = [path for path in folder.glob("*") if RUN.has_name(path)]
    taken = [path for path in named if not (is_ours and RUN.may_write(path))]
    # A run can do without these.
    taken = [path for path in taken if path.name not in ("scores.json", "measures.json")]
    taken += [folder / name for name in RUN.folders if (folder / name).is_file()]
    logs = [path for path in folder.glob("logs/*") if LOGS.has_name(path)]
    taken += [path for path in logs if not LOGS.may_write(path)]
    if taken:
        names = ", ".join(sorted(str(path.relative_to(folder)) for path in taken))
        raise InputError(
            f"{folder} holds {names}, which a new run would overwrite. Move "
            f"{'them' if len(taken) > 1 else 'it'} elsewhere, or choose another --name."
        )


def size(folder: Path) -> int:
    """Return the bytes of all the files in a run's folder, which may be changing."""
    checkpoints = folder / "checkpoints"
    linked = checkpoints.rglob("*") if checkpoints.is_symlink() else ()
    total = 0
    for path in {*folder.rglob("*"), *linked}:
        try:
            total += path.stat().st_size if path.is_file() else 0
        except FileNotFoundError:
            continue
    return total

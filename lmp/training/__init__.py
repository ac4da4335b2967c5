"""Internal: from a request to a finished run. Start reading at run.py, loop.py and trainer.py."""

from dataclasses import dataclass
from pathlib import Path

from lmp.settings import Overrides


@dataclass(frozen=True)
class Request:
    """This is what one `train` command asks for. It is made before torch is imported."""

    name: str
    given: Overrides
    began: float
    """When `--time` started to count, by `time.monotonic`."""
    dry_run: bool = False
    trace: Path | None = None

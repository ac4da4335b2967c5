"""Internal: turn a request into a finished run. Start at run.py, loop.py and trainer.py."""

from dataclasses import dataclass
from pathlib import Path

from lmp.settings import Overrides
from lmp.training.assumptions import Assumptions


@dataclass(frozen=True)
class Request:
    """This is what one `train` command asks for. It is made before torch is imported."""

    name: str
    given: Overrides
    began: float
    """`--time` counts from this `time.monotonic` value."""
    dry_run: bool = False
    trace: Path | None = None
    assumed: Assumptions | None = None

"""What one `train` command asks for. Nothing here needs torch."""

from dataclasses import dataclass
from pathlib import Path

from lmp.config.layers import Layer


@dataclass(frozen=True)
class Request:
    name: str
    given: Layer
    began: float
    """When `--time` started to count, by `time.monotonic`."""
    dry_run: bool = False
    trace: Path | None = None

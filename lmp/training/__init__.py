"""Internal: train a planned run. Start at loop.py and trainer.py."""

from pathlib import Path

from lmp import ownership

TRACKERS = ("wandb", "mlflow")
TRACE_MAKER = "lmp train --profile"


def refuse_foreign_trace(path: Path) -> None:
    ownership.refuse_foreign(path, rb'\s*\{.*"writtenBy": ?"%b"' % TRACE_MAKER.encode(), "trace")

"""Internal: turn a request into a finished run. Start at run.py, loop.py and trainer.py."""

from dataclasses import dataclass, field
from pathlib import Path

from lmp import ownership
from lmp.settings import Overrides
from lmp.training.assumptions import Assumptions

TRACKERS = ("wandb", "mlflow")
TRACE_MAKER = "lmp train --profile"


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
    tracker: str | None = None
    replaces: int | None = None
    """The run with this `Experiment.stamp` is deleted, and not resumed. A restart after a crash
    finds another stamp, and so keeps what has been trained since."""
    sweep: str | None = None
    """The run is part of the sweep of this name."""
    sweep_inputs: dict[str, str] | None = None
    """A run of a sweep must find these inputs, which the sweep found when it planned the run."""
    demanded: Overrides = field(default_factory=dict)
    """These of the `given` settings must have an effect on a new run."""


def refuse_foreign_trace(path: Path) -> None:
    ownership.refuse_foreign(path, rb'\s*\{.*"writtenBy": ?"%b"' % TRACE_MAKER.encode(), "trace")

"""Internal: decide everything about a run before it starts. Start at plan.py."""

from dataclasses import dataclass, field
from pathlib import Path

from lmp.planning.assumptions import Assumptions
from lmp.settings import Overrides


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
    is_for_sweep: bool = False
    """The plan is for the runs of a sweep, which all take the steps that `--time` gives it."""
    recipe: str | None = None
    demanded: Overrides = field(default_factory=dict)
    """These of the `given` settings must have an effect on a new run."""

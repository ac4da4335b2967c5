"""Everything that follows a run is a listener: callbacks, trackers, the MLPerf log, a profiler."""

from collections.abc import Mapping


class Listener:
    """The loop calls these methods in this order, on the main process. None may change the run."""

    wants_stop = False
    """Once this is true, the run saves and stops at its next pause."""
    reads_checkpoints = False
    """If true, the loop waits for each checkpoint to be on disk before it calls `saved`."""

    def started(self) -> None:
        """A new run is about to take its first step. A resumed run does not call this."""

    def updated(self) -> None:
        """The optimizer has taken a step."""

    def scoring(self) -> None:
        """A validation is about to begin."""

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        """These `train/` and `valid/` metrics have been written to the run's folder."""

    def step_ended(self) -> None:
        """All that is left of the step is to save it, if that is due."""

    def saved(self, step: int) -> None:
        """This step has a checkpoint."""

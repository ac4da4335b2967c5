"""A trace of a few steps, for Perfetto or chrome://tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from lmp import storage
from lmp.errors import RunError
from lmp.terminal import log

# The first steps compile and allocate, and are like no others.
_SCHEDULE = {"wait": 2, "warmup": 1, "active": 5, "repeat": 1}


@contextmanager
def tracing(path: Path | None) -> Iterator[Callable[[], None]]:
    """Yield what to call after each step. Without a path, that does nothing."""
    if path is None:
        yield lambda: None
        return
    traced = False

    def write(profile: profiler.profile) -> None:
        nonlocal traced
        traced = True
        try:
            with storage.staged(path) as aside:
                profile.export_chrome_trace(str(aside))
        except RunError as error:  # a trace is not worth the run
            log.warning(f"Could not write a trace to {path}: {error.__cause__}.")
        else:
            log.info(f"Wrote a trace of a few steps to {path}. Open it with ui.perfetto.dev.")

    schedule = profiler.schedule(**_SCHEDULE)
    with profiler.profile(schedule=schedule, on_trace_ready=write) as profile:
        yield profile.step
    if not traced:
        log.warning("No trace was written, since that takes at least four steps.")

"""Measure a run's throughput and losses, and record a profiler trace on request."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import profiler

from lmp import storage
from lmp.errors import InputError, RunError
from lmp.terminal import human, log
from lmp.training import TRACE_MAKER, refuse_foreign_trace
from lmp.training.checkpoint import diverged
from lmp.training.listeners import Listener
from lmp.training.trainer import Trainer, Update

# The trace skips the first steps, which compile and allocate and so are not typical.
_SCHEDULE = {"wait": 2, "warmup": 1, "active": 5, "repeat": 1}
FEWEST_TRACED_STEPS = _SCHEDULE["wait"] + _SCHEDULE["warmup"] + 1


class Monitor:
    """This keeps losses on the device until they are needed, so most steps never synchronize."""

    def __init__(self, trainer: Trainer) -> None:
        self._flops_per_token = trainer.model.flops_per_token()
        self._waiting: list[Update] = []
        self._tokens, self._seconds = 0, 0.0
        self._latest: dict[str, float] = {}
        self._speed = 0.0
        self.resume()

    def resume(self) -> None:
        """Start the clock again after work that is not training."""
        self._since = time.perf_counter()

    def note(self, update: Update) -> None:
        self._waiting.append(update)
        if update.grad_norm.is_cpu:  # nothing to wait for, and kept tensors fragment the heap
            self.settle()
            self.resume()

    def settle(self) -> None:
        """Wait for the pending updates, stop the clock, and raise if any of them diverged."""
        if not self._waiting:
            return
        values = [value for u in self._waiting for value in (u.loss, u.grad_norm)]
        pairs = torch.stack(values).view(-1, 2).cpu()
        self._seconds += time.perf_counter() - self._since
        self._tokens += sum(update.tokens for update in self._waiting)
        self._speed = self._tokens / self._seconds
        for index, kind in (~pairs.isfinite()).nonzero().tolist():
            raise diverged(self._waiting[index].step, ("the loss", "the gradient")[kind])
        last, (loss, grad_norm) = self._waiting[-1], pairs[-1].tolist()
        terms = {term: float(value) for term, value in last.losses.items()}
        self._latest = terms | last.batch_metrics
        self._latest |= {"loss": loss, "lr": last.lr, "grad_norm": grad_norm}
        self._waiting.clear()

    def take_metrics(self) -> dict[str, float]:
        """Return the metrics of the last settled step, and the throughput since the last call."""
        self._tokens, self._seconds = 0, 0.0
        speeds = {
            "tokens_per_second": self._speed,
            "flops_per_second": self._speed * self._flops_per_token,
        }
        return {f"train/{key}": value for key, value in (self._latest | speeds).items()}

    def __str__(self) -> str:
        return f"loss {self._latest['loss']:.3f}, {human(self._speed)} tokens/s"


class _Tracer(Listener):
    def __init__(self, profile: profiler.profile) -> None:
        self._profile = profile

    def updated(self) -> None:
        self._profile.step()


@contextmanager
def tracing(path: Path | None) -> Iterator[Listener]:
    """Yield a listener that traces a few steps. Without a path, it does nothing.

    If no trace could be written, this raises, but only once the run has ended and is saved.
    """
    if path is None:
        yield Listener()
        return
    failure: str | None = f"it ended in fewer than {FEWEST_TRACED_STEPS} steps"

    def write(profile: profiler.profile) -> None:
        nonlocal failure
        try:
            with storage.staged(path) as aside:
                profile.export_chrome_trace(str(aside))
                refuse_foreign_trace(path)
        except InputError:
            failure = "another file has taken that name"
        except RunError as error:
            failure = str(error.__cause__)
        else:
            failure = None
            log.info(f"Wrote a trace of a few steps to {path}. Open it with ui.perfetto.dev.")

    schedule = profiler.schedule(**_SCHEDULE)
    profile = profiler.profile(schedule=schedule, on_trace_ready=write)
    profile.preset_metadata_json("writtenBy", f'"{TRACE_MAKER}"')
    with profile:
        yield _Tracer(profile)
    if failure:
        raise RunError(f"The run is saved, but no trace of it was written to {path}: {failure}.")

"""Start this host's processes, and make sure that they all end together.

torchrun's agent would do most of this, but it listens on every interface, and cannot tell one
host why another has failed.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any

from lmp.distributed import workers
from lmp.distributed.job import Ended, Job, Outcome
from lmp.distributed.workers import Workers
from lmp.errors import LmpError
from lmp.hardware import host
from lmp.terminal import log

if TYPE_CHECKING:
    from lmp.distributed.rendezvous import Rendezvous

_BEAT_SECONDS = 0.2
# After a broken connection, wait this long for the failure that caused it to be reported.
_GRACE_SECONDS = 3


def launch(job: Job, work: Callable[[], Any], module: str) -> Any:
    """Call `work` in every process, with `module` preloaded. Return local rank 0's result."""
    # A broken connection is explained in one line, which torch's stack traces would bury.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    workers.preload([module])
    restarts = 0
    while True:
        attempt = _Attempt(job, work)
        outcome = attempt.run()
        if outcome.status == 0:
            return attempt.result
        if not outcome.accident or attempt.signal or restarts == job.restarts:
            raise outcome.error()
        restarts += 1
        log.warning(f"{outcome.message}\nRestart {restarts} of {job.restarts}.")


class _Attempt:
    def __init__(self, job: Job, work: Callable[[], Any]) -> None:
        self._job, self._work = job, work
        self._workers: Workers | None = None
        self.signal = 0
        self.result: Any = None

    def run(self) -> Outcome:
        from lmp.distributed.rendezvous import Rendezvous

        rendezvous = Rendezvous(self._job)
        place = f" on {rendezvous.label}" if self._job.nnodes > 1 else ""
        outcome = Outcome(1, f"The launcher{place} crashed.")
        try:
            with host.signals_handled_by(self._on_signal):
                rendezvous.gather()
                self._workers = Workers(self._work, rendezvous.environments(), place)
                outcome = self._supervise(self._workers, rendezvous)
        except Ended as ended:
            outcome = ended.outcome
        except LmpError as error:
            outcome = Outcome.of(error)
        except KeyboardInterrupt:
            outcome = Outcome(128 + self.signal, f"Interrupted{place}.")
        finally:
            try:
                outcome = rendezvous.close(outcome)
            finally:
                if self._workers:
                    self._workers.end()
        if self.signal and outcome.status > 128:
            return replace(outcome, status=128 + self.signal)
        return outcome

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        again = self.signal == number == signal.SIGINT  # a second Ctrl-C does not wait
        self.signal = self.signal or number
        if again or self._workers is None:
            raise KeyboardInterrupt
        self._workers.ask_to_stop()

    def _supervise(self, running: Workers, rendezvous: "Rendezvous") -> Outcome:
        patience, deadline = self._job.timeout, None
        while True:
            running.watch(_BEAT_SECONDS, patience)
            if 0 in running.reports:
                self.result = running.reports[0].result
            failures = [r for _, r in sorted(running.reports.items()) if r.outcome.status]
            for report in failures:
                if self.signal and report.outcome.accident and not report.second_hand:
                    raise KeyboardInterrupt  # before the first step there is nothing to save
                if not report.second_hand:
                    return self._located(report.outcome, rendezvous)
            if failures:
                patience = min(patience, _GRACE_SECONDS)
                deadline = deadline or time.monotonic() + 2 * _GRACE_SECONDS
                if time.monotonic() > deadline:
                    return failures[0].outcome
            elif running.done and self._job.node_rank == 0:
                return Outcome()
            try:
                rendezvous.check(patience)
            except Ended as ended:
                # The first host leaves once the run is done, and may not wait for a slow one.
                if ended.outcome.accident and running.done and not failures:
                    return Outcome()
                raise

    def _located(self, outcome: Outcome, rendezvous: "Rendezvous") -> Outcome:
        """Add this host's name to an error, since every host will print it."""
        if self._job.node_rank == 0 or outcome.status > 128 or rendezvous.label in outcome.message:
            return outcome
        return replace(outcome, message=f"On {rendezvous.label}: {outcome.message}")

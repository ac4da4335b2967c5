"""Run a job under torch's elastic agent, which ranks, starts and watches this host's workers.

The agent knows only whether its own workers live. This adds a save on a signal, and restarts on
which all the hosts agree.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from types import FrameType
from typing import Any

import psutil

from lmp import terminal
from lmp.distributed import workers
from lmp.distributed.job import Job, Outcome
from lmp.errors import InputError
from lmp.hardware import host

_PARTING_SECONDS = 10


def launch(job: Job, work: Callable[[], Any], module: str) -> Any:
    """Call `work` in every process, with `module` preloaded. Return local rank 0's result."""
    if sys.platform == "win32":
        raise InputError("Several processes cannot train on Windows. Use lmp train, or WSL.")
    # A failure is explained in one line, which torch's stack traces would bury.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).propagate = False
        logging.getLogger(name).handlers = [logging.NullHandler()]
    workers.preload([module])
    restarts = 0
    while (outcome := (attempt := _Attempt(job, work)).run()).status:
        if not outcome.accident or attempt.signal or restarts == job.restarts:
            raise outcome.error()
        restarts += 1
        terminal.log.warning(f"{outcome.message}\nRestart {restarts} of {job.restarts}.")
    return None if job.node_rank else attempt.result.result().return_values[0]


class _Attempt:
    def __init__(self, job: Job, work: Callable[[], Any]) -> None:
        from torch.distributed.elastic.agent.server import WorkerSpec
        from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

        from lmp.distributed.rendezvous import Rendezvous

        self._job, self._hosts, self.signal = job, Rendezvous(job), 0
        self._place = f" on {self._hosts.label}" if job.nnodes > 1 else ""
        stopped, self._stop = Pipe(duplex=False)
        arguments = work, dict(os.environ), self._hosts.label, terminal.shows_notices(), stopped
        spec = WorkerSpec("lmp", job.nproc, self._hosts, None, workers.main, arguments, 0, 0.05)
        logs = DefaultLogsSpecs(os.devnull)
        self._agent = LocalElasticAgent(spec, logs, "forkserver", exit_barrier_timeout=3)
        # In the main thread, the agent would answer a signal by killing its workers.
        self._thread = threading.Thread(target=self._run_agent, daemon=True)
        self._moving: dict[psutil.Process, float] = {}
        self.result: Future[Any] = Future()

    def run(self) -> Outcome:
        try:
            with host.signals_handled_by(self._on_signal):
                while not (outcome := self._hosts.outcome()):
                    if self._hosts.gathered and not self._thread.ident:
                        self._thread.start()
                    self._look_for_suspended()
                if self._thread.ident and not outcome.status:
                    self._thread.join(_PARTING_SECONDS if self._job.node_rank else None)
        finally:
            self._kill_workers()
        if outcome.accident and self.result.done():
            return Outcome()  # The first host may leave before a slow one has asked how it ended.
        if self.signal and outcome.status > 128:
            return replace(outcome, status=128 + self.signal)
        return outcome

    def _run_agent(self) -> None:
        try:
            result = self._agent.run()
        except Exception as error:
            message = f"The processes{self._place} could not be started: {error}"
            self._hosts.end(Outcome(1, message, accident=self._job.nnodes > 1))
            return
        for rank, failure in result.failures.items():
            if self.signal and failure.exitcode == -signal.SIGTERM:
                self._interrupt()  # Before the first step there is nothing to save.
            elif failure.exitcode != workers.LOST_CONTACT:
                self._hosts.end(_death(f"Rank {rank}{self._place}", failure.exitcode))
        if not result.is_failed():
            self.result.set_result(result)
            if not self._job.node_rank:
                self._hosts.end(Outcome())

    def _workers(self) -> dict[int, psutil.Process]:
        found: dict[int, psutil.Process] = {}
        for worker in self._agent.get_worker_group().workers:
            with suppress(psutil.Error):
                found |= {worker.global_rank: psutil.Process(worker.id)} if worker.id else {}
        return found

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        again = self.signal == number == signal.SIGINT  # A second Ctrl-C does not wait.
        self.signal = self.signal or number
        self._stop.close()  # This tells a worker that is too young to heed a signal.
        if again or not self._workers():
            self._interrupt()
        for process in self._workers().values():
            with suppress(psutil.Error):
                process.terminate()

    def _interrupt(self) -> None:
        self._hosts.end(Outcome(128 + signal.SIGTERM, f"Interrupted{self._place}."))

    def _look_for_suspended(self) -> None:
        now, timeout = time.monotonic(), self._job.timeout
        for rank, process in self._workers().items():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_STOPPED:
                    self._moving[process] = now
            if now - self._moving.setdefault(process, now) > timeout:
                message = f"has been suspended for {terminal.duration(timeout)}."
                self._hosts.end(Outcome.by_accident(f"Rank {rank}{self._place} {message}"))

    def _kill_workers(self) -> None:
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            for process in self._workers().values():
                workers.kill(process)
            self._thread.join(0.05)
        terminal.erase_bar()


def _death(name: str, code: int) -> Outcome:
    if code >= 0:
        return Outcome.by_accident(f"{name} exited with status {code}.")
    cause = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " The system does that when memory runs out." if -code == signal.SIGKILL else ""
    return Outcome.by_accident(f"{name} was killed by {cause}.{hint}")

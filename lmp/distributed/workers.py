"""Start and watch a launcher's worker processes, and define what runs inside each."""

import atexit
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import connection, forkserver
from typing import Any

import psutil

from lmp import terminal
from lmp.distributed.job import Outcome
from lmp.errors import LmpError, LostContact, RunError
from lmp.hardware import host
from lmp.terminal import log

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_preloaded = threading.Event()


def preload(modules: Sequence[str]) -> None:
    """Start the process that workers are forked from, so that `modules` are imported only once.

    None of them may touch CUDA, which does not survive a fork.
    """
    if _preloaded.is_set():
        return  # one such process serves every launch
    _preloaded.set()
    forkserver.set_forkserver_preload(list(modules))
    children = set(psutil.Process().children())
    # It must outlast a signal to the whole job, or nobody would learn how its workers ended.
    with host.signals_handled_by(signal.SIG_IGN), _same_import_path():
        forkserver.ensure_running()
    for helper in set(psutil.Process().children()) - children:
        atexit.register(_end, helper)


@contextmanager
def _same_import_path() -> Iterator[None]:
    """Keep the working folder off helpers' import path, where a `tokenize.py` hides Python's."""
    wanted = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def _end(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.kill()


@dataclass(frozen=True)
class Report:
    """A worker sends this to its launcher when it finishes or fails."""

    outcome: Outcome
    result: Any = None
    second_hand: bool = False
    """This is true if the worker failed only because another did, whose report says more."""


class Workers:
    def __init__(
        self, work: Callable[[], Any], environments: Sequence[Mapping[str, str]], place: str
    ) -> None:
        from torch.multiprocessing import start_processes

        own_choice = {name: os.environ[name] for name in _INTERFACES if name in os.environ}
        complete = [{**os.environ, **environment, **own_choice} for environment in environments]
        self._names = [f"Rank {environment['RANK']}{place}" for environment in environments]
        self._pipes, ends = zip(*(multiprocessing.Pipe(False) for _ in complete), strict=True)
        arguments = work, complete, ends, self._names, terminal.shows_notices()
        try:
            context = start_processes(_work, arguments, len(ends), False, start_method="forkserver")
        except (EOFError, OSError) as error:
            raise RunError(f"The processes{place} could not be started: {error}") from error
        self._processes = context.processes
        # If the fork server dies, multiprocessing takes the workers for dead and kills none.
        self._handles: list[psutil.Process] = []
        for process in self._processes:
            with suppress(psutil.Error):
                self._handles.append(psutil.Process(process.pid))
        for end in ends:
            end.close()
        self._moving = [time.monotonic()] * len(ends)
        self.reports: dict[int, Report] = {}

    @property
    def done(self) -> bool:
        return len(self.reports) == len(self._processes)

    def watch(self, seconds: float, patience: float) -> None:
        """Wait up to `seconds` for reports. A worker suspended for `patience` seconds fails."""
        running = [n for n in range(len(self._processes)) if n not in self.reports]
        signs = [sign for n in running for sign in (self._pipes[n], self._processes[n].sentinel)]
        connection.wait(signs, seconds)
        for number in running:
            if report := self._news(number, patience):
                self.reports[number] = report

    def ask_to_stop(self) -> None:
        for process in self._processes:
            process.terminate()

    def end(self) -> None:
        family = list(self._handles)
        for handle in self._handles:
            with suppress(psutil.Error):
                family += handle.children(recursive=True)  # such as a compiler
        for member in family:
            _end(member)
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        terminal.erase_bar()

    def _news(self, number: int, patience: float) -> Report | None:
        process, pipe, name = self._processes[number], self._pipes[number], self._names[number]
        code = process.exitcode  # first, so that a report just before the exit is not missed
        with suppress(EOFError, OSError):
            if pipe.poll():
                return pipe.recv()
        if code is not None:
            return Report(_death(name, code))
        with suppress(psutil.Error):
            if psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                self._moving[number] = time.monotonic()
        if time.monotonic() - self._moving[number] > patience:
            message = f"{name} has been suspended for {terminal.duration(patience)}."
            return Report(Outcome(1, message, accident=True))
        return None


def _death(name: str, code: int) -> Outcome:
    if code >= 0:
        return Outcome(1, f"{name} exited with status {code}.", accident=True)
    cause = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " The system does that when memory runs out." if -code == signal.SIGKILL else ""
    return Outcome(1, f"{name} was killed by {cause}.{hint}", accident=True)


def _work(
    number: int,
    work: Callable[[], Any],
    environments: Sequence[Mapping[str, str]],
    pipes: Sequence[Any],
    names: Sequence[str],
    notices: bool,
) -> None:
    os.environ.clear()
    os.environ.update(environments[number])
    # A terminal signals every process. Only the launcher listens, and passes on a SIGTERM.
    for stopping in host.STOP_SIGNALS:
        signal.signal(stopping, signal.SIG_DFL if stopping == signal.SIGTERM else signal.SIG_IGN)
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(terminal.Notices() if notices else logging.NullHandler())
    try:
        report = Report(Outcome(), work())
    except LostContact as error:
        report = Report(Outcome(1, str(error), accident=True), second_hand=True)
    except LmpError as error:
        report = Report(Outcome.of(error))
    except Exception:
        message = f"{names[number]} crashed:\n{traceback.format_exc().rstrip()}"
        report = Report(Outcome(1, message, accident=True))
    pipes[number].send(report)
    # Leaving now would break the others' connections, and they would report that instead.
    _die_with_launcher()


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)

"""Share the cores with other programs, without changing the number of threads or any result.

OpenMP's threads spin while they wait for one another. That is fastest on an idle machine. On a busy
one, they spend their share of the time waiting for a thread that is not running. GNU OpenMP stops
spinning once it has more threads than there are cores, so teams that only sleep are the switch.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_CHECK_SECONDS = 0.1
# These are shares of the time that this process's threads spend ready to run, but kept waiting.
_BUSY, _IDLE = 0.15, 0.03


class CoreSharing:
    """Use it as a context. A thread of its own watches the machine."""

    def __init__(self) -> None:
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        is_chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
        if torch.get_num_threads() > 1 and _waited_seconds() and not is_chosen:
            self._watcher.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _watch(self) -> None:
        while self._until(is_busy=True):
            idle = threading.Event()
            for _ in range(_teams_to_outnumber_the_cores()):
                threading.Thread(target=_sleep_with_a_team, args=[idle], daemon=True).start()
            self._until(is_busy=False)
            idle.set()

    def _until(self, is_busy: bool) -> bool:
        """Wait for the machine to be busy, or idle. Return False if the work ends first."""
        began, waited = time.monotonic(), _waited_seconds()
        while not self._done.wait(_CHECK_SECONDS if is_busy else 5 * _CHECK_SECONDS):
            now, total = time.monotonic(), _waited_seconds()
            share = (total - waited) / (now - began)
            if share > _BUSY if is_busy else share < _IDLE:
                return True
            began, waited = now, total
        return False


def _teams_to_outnumber_the_cores() -> int:
    """OpenMP counts every core in sight, whatever a quota allows, and no team's first thread."""
    return (len(os.sched_getaffinity(0)) - 1) // max(1, torch.get_num_threads() - 1)


def _sleep_with_a_team(until: threading.Event) -> None:
    """A thread's OpenMP team lives as long as the thread does."""
    torch.ones(2**15 * 2 * torch.get_num_threads(), device="cpu").sum()
    until.wait()


def _waited_seconds() -> float:
    """Return how long this process's threads have waited for a core. Only Linux tells."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, ValueError, IndexError):
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9

"""Query and use this process's cores and memory, and set its allocator and signals. No torch."""

import ctypes
import math
import os
import platform
import signal
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
STOP_SIGNALS = [getattr(signal, s) for s in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, s)]
# One thread reads the items. It cannot feed more than this many, and each takes memory.
_MOST_THREADS = 16

Result = TypeVar("Result")


def cores() -> int:
    """Return how many cores this process may keep busy, given the machine and any container."""
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(present or 1, _quota())))


def on_all_cores(function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """Yield the results in order. Unlike `Executor.map`, this reads only a few items ahead."""
    threads, running = min(cores(), _MOST_THREADS), deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _cgroups(controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and of those above it. Each may set a limit."""
    found = [CGROUP, CGROUP / controller]
    with suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = CGROUP / controller if controllers else CGROUP, Path(path.lstrip("/"))
                found += [root / folder for folder in (own, *own.parents)]
    return found


def _quota() -> float:
    quotas = [math.inf]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # Without a limit, the first word is "max" or -1.
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                quotas += [quota / period] * (quota > 0)
    return min(quotas)


def memory() -> int:
    """Return the bytes that this process may use, given the machine, container and ulimit."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            limits.append(address_space - process.memory_info().vms)
    return min(limits)


def free_memory() -> int:
    """Return the bytes that this process could still take."""
    import psutil

    return min(psutil.virtual_memory().available, memory() - psutil.Process().memory_info().rss)


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def keep_freed_memory() -> None:
    """Stop glibc from returning large buffers to the system, only to fault them in next step."""
    _tune_allocator(mapped_from=32 * 2**20, spare=2**30)  # 32 MiB is the most that it accepts


def return_freed_memory() -> None:
    """Make glibc return large buffers, to save memory. If kept, they leave holes seldom reused."""
    _tune_allocator(mapped_from=2**20, spare=2**24)


def _tune_allocator(mapped_from: int, spare: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mapped_from)
        libc.mallopt(_M_TRIM_THRESHOLD, spare)


@contextmanager
def signals_handled_by(handler: Any) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    # A signal that is already ignored, as under nohup, stays ignored.
    wanted = [s for s in STOP_SIGNALS if main and signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def serve_parent(heeded: Container[int] = ()) -> None:
    """In a child process, leave the stop signals to the parent, and exit as soon as it does."""
    from multiprocessing import parent_process

    def follow(parent: Any) -> None:
        parent.join()
        os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number in heeded else signal.SIG_IGN)
    threading.Thread(target=follow, args=[parent_process()], daemon=True).start()

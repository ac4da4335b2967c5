"""Call functions in a child process, so that a hang or a crash costs only that one call.

The child is a fresh Python, which never runs the user's script again. It leaves Ctrl-C to its
parent, and exits as soon as that does.
"""

import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from lmp.errors import LmpError

Value = TypeVar("Value")


class Failed(Exception):
    """The call raised an unexpected error, whose message this has."""


class Died(Failed):
    """The child was killed, crashed or ran out of time."""


@dataclass
class Child:
    """The process starts at the first call, and again after it has died."""

    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: float | None = None
    memory_bytes: int | None = None
    """These limit each call, and the process. A child with limits prints nothing."""
    process: Any = None

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return the function's result. An `LmpError` or an `ImportError` is raised as it is."""
        self.process = self.process or self._start()
        process = self.process
        try:
            pickle.dump((self.seconds, function, arguments), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except BaseException as problem:
            self.close()  # After an interrupt, its late answer would pass for the next call's.
            if isinstance(problem, OSError | EOFError | pickle.UnpicklingError):
                raise Died from None
            raise
        if error:
            raise error
        return result

    def close(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _start(self) -> Any:
        # A fixed hash seed keeps the order of sets, and so a parser's result, the same every time.
        python = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        program = f"from {__name__} import serve; serve({self.memory_bytes})"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self.seconds else None,
            env={**os.environ, **python, **self.environment},
            start_new_session=True,
        )


def shared_out(
    children: Sequence[Child], work: Callable[[Child, Any], Value], items: Iterable[Any]
) -> Iterator[Future[Value]]:
    """Give each item to `work`, with a child that is free. Yield the calls as they end."""
    free: SimpleQueue[Child] = SimpleQueue()
    for child in children:
        free.put(child)

    def with_a_child(item: Any) -> Value:
        child = free.get()
        try:
            return work(child, item)
        finally:
            free.put(child)

    threads = ThreadPoolExecutor(len(children))
    try:
        yield from as_completed([threads.submit(with_a_child, item) for item in items])
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def serve(memory_bytes: int | None) -> None:
    """This is the child's life. It answers calls until its standard input closes."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limits.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if memory_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    while calls.peek(1):
        seconds, function, arguments = pickle.load(calls)
        if seconds:  # Unlike a signal handler in Python, this also ends a loop in C.
            faulthandler.dump_traceback_later(seconds, exit=True)
        answer: tuple[Any, Exception | None]
        try:
            answer = function(*arguments), None
        except (LmpError, ImportError) as error:
            answer = None, error
        except MemoryError:
            answer = None, Failed("it needs too much memory")
        except Exception as error:
            answer = None, Failed(str(error).strip().rstrip(".") or type(error).__name__)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)

"""Call a function in another process, so that a hang or a crash costs only that one call."""

import faulthandler
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SECONDS, MEMORY_BYTES = 120, 2 * 2**30


class Failed(Exception):
    """The call raised an exception, or its process ended. The message says which."""


class Sandbox:
    def __init__(self, seconds: float = SECONDS) -> None:
        self._seconds = seconds
        self._process: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # The first death may be no fault of the document: someone may have killed the process.
        for _ in range(2):
            self._process = self._process or _start()
            try:
                pickle.dump((self._seconds, function, arguments), self._process.stdin)
                self._process.stdin.flush()
                result, problem = pickle.load(self._process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                self.close()
                continue
            if problem:
                raise problem if isinstance(problem, ImportError) else Failed(problem)
            return result
        raise Failed(f"its parser crashed, or took more than {self._seconds} seconds")

    def close(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()
            self._process = None


def _start() -> subprocess.Popen[bytes]:
    # A fixed hash seed keeps the order of sets, and so a parser's result, the same in every run.
    variables = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
        start_new_session=True,  # Ctrl-C must not look like a crash.
    )


def _serve() -> None:
    """Answer calls until standard input closes, as it does when the caller dies."""
    calls, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    while calls.peek(1):
        seconds, function, arguments = pickle.load(calls)
        # Unlike a signal handler in Python, this also ends a loop in C.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer: tuple[Any, str | ImportError | None]
        try:
            answer = function(*arguments), None
        except ImportError as error:
            answer = None, error
        except MemoryError:
            answer = None, "it needs too much memory"
        except Exception as error:
            answer = None, str(error).strip().rstrip(".") or type(error).__name__
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()

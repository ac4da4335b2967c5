"""The signals that ask a process to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOPPING = [getattr(signal, s) for s in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, s)]


@contextmanager
def handled_by(handler: Any) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    # nohup asks for its signal to be ignored, and that stands.
    wanted = [s for s in STOPPING if main and signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)

"""Turning Ctrl-C and its kin into a request to stop at the next step boundary."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOPPING = [getattr(signal, s) for s in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, s)]


class StopRequest:
    signal = 0

    def __call__(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = self.signal or number


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    main = threading.current_thread() is threading.main_thread()
    # nohup asks for its signal to be ignored, and that stands.
    wanted = [s for s in _STOPPING if main and signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, request) for number in wanted}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

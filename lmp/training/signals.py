"""Turning Ctrl-C and its kin into a request to stop at the next step boundary."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from lmp.hardware import host


class StopRequest:
    signal = 0

    def __call__(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = self.signal or number


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    with host.signals_handled_by(request):
        yield request

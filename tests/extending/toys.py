"""The one line that adds each toy, and a way to have it in the workers of `train-ddp` too."""

import signal
from contextlib import contextmanager
from functools import partial
from unittest import mock

from lmp.api import training
from lmp.models import DECODERS
from lmp.tasks import TASKS
from tests.support import interrupted_at

_work = training._work


@contextmanager
def registered():
    with (
        mock.patch.dict(DECODERS, mixer="tests.extending.toy_model:MixerSpec"),
        mock.patch.dict(TASKS, echo="tests.extending.toy_task:EchoSpec"),
    ):
        yield


def work(stop_at, *arguments):
    with registered(), interrupted_at(stop_at, signal.SIGTERM):
        return _work(*arguments)


def in_workers(stop_at=None):
    return mock.patch.object(training, "_work", partial(work, stop_at))

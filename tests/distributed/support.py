"""Running `train-ddp` in this process, with a hand in its workers."""

import os
import signal
import socket
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import psutil
import pytest

from lmp.api import training
from tests.support import after_step, flags, metrics, run

LAYOUTS = {
    "ddp-1": ("--nproc", 1),
    "ddp-2": ("--nproc", 2),
    "ddp-3": ("--nproc", 3),
    "fsdp-1": ("--nproc", 1, "--strategy", "fsdp"),
    "fsdp-2": ("--nproc", 2, "--strategy", "fsdp"),
    "fsdp-3": ("--nproc", 3, "--strategy", "fsdp"),
    "pipeline-2": ("--nproc", 2, "--strategy", "pipeline"),
    "pipeline-3": ("--nproc", 3, "--strategy", "pipeline"),
    "pipeline-2x2": ("--nproc", 4, "--strategy", "pipeline", "--stages", 2),
}
EACH_STRATEGY = ["ddp-2", "fsdp-2", "pipeline-2"]
TAGS = ("train/loss", "train/grad_norm", "valid/loss")


def train_in(layout, text, name, settings=None, *more, status=0):
    command = ("train-ddp", *LAYOUTS[layout]) if layout else ("train",)
    return run(*command, text, "--name", name, *flags(settings), *more, status=status)


def assert_close(name, other, rel):
    for tag in TAGS:
        expected = [pytest.approx(row, rel=rel) for row in metrics(other, tag)]
        assert metrics(name, tag) == expected != [], tag


@contextmanager
def in_rank(rank, step, action):
    """Have that rank call `action(trainer)` after update `step`. It travels as a pickle."""
    with mock.patch.object(training, "_work", partial(_work_and_act, rank, step, action)):
        yield


def _work_and_act(rank, step, action, *arguments):
    with after_step(step if os.environ["RANK"] == str(rank) else None, action):
        return training._work(*arguments)


def signalled(rank, step, number=signal.SIGTERM):
    return in_rank(rank, step, partial(_signal_self, number))


def _signal_self(number, _):
    os.kill(os.getpid(), number)


def workers():
    """Of launchers in this process. Its own children are the helpers that they are forked from."""
    return [worker for helper in psutil.Process().children() for worker in helper.children()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

"""The causal task with rows of many lengths, as other tasks have them."""

from unittest import mock

from lmp.api import training
from lmp.tasks.causal.task import CausalTask


def rows():
    window = CausalTask._window

    def shortened(task, position):
        whole, length = window(task, position), 1 + position * 5 % 16
        return whole._replace(end=whole.start + length, scored=length)

    return mock.patch.object(CausalTask, "_window", shortened)


def work(*arguments):
    with rows():
        return training._work(*arguments)

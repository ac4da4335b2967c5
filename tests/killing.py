"""Stop a command between any two of its changes to the file system."""

import itertools
import os
from contextlib import contextmanager
from unittest import mock


class Killed(BaseException):
    pass


@contextmanager
def killed_at(number):
    """Let `number` renames and deletions happen. After those none does, as if the process died."""
    calls = itertools.count()

    def dying(function):
        def call(*arguments, **options):
            if next(calls) >= number and ".locks" not in str(arguments[0]):
                raise Killed
            return function(*arguments, **options)

        return call

    names = ("replace", "rename", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: dying(getattr(os, name)) for name in names}):
        yield

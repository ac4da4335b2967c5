import sys
from pathlib import Path
from unittest import mock

import pytest

from lmp.config import plugins
from lmp.models import DECODERS
from lmp.tasks import TASKS


@pytest.fixture(autouse=True)
def forget(exp):
    """Keep one test's plug-ins from the next. Calling this unloads them, as a new process would."""
    tables = (DECODERS, TASKS, plugins.OPTIMIZERS, plugins._registered)
    before = [dict(table) for table in tables]

    def restore():
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)

    with mock.patch("sys.path", list(sys.path)):
        yield restore
    restore()


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples"

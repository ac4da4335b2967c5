from contextlib import contextmanager

import pytest

from lmp.preparing import chunks, executors, pipeline


@pytest.fixture
def inline(monkeypatch, tmp_path):
    """Run the tasks in this process, on small chunks and shards. The value lists those that ran."""
    ran = []

    @contextmanager
    def executor(workers, scratch):
        yield lambda tasks: (ran.append(task) or task() for task in tasks)

    monkeypatch.setitem(executors.EXECUTORS, "local", executor)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(pipeline, "SHARD_BYTES", 12_000)
    monkeypatch.chdir(tmp_path)
    return ran

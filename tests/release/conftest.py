"""Today's code against what each release offered and left on users' disks.

To guard another release, add its commit to RELEASES.
"""

import os

import pytest
import torch
from filelock import FileLock

from tests.release.support import Release

RELEASES = [
    "9857f72",
]


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory, shared_cache):
    """The record of a release, which the first worker to need it makes for all of them."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    release = Release(request.param, shared / f"release-{request.param}")
    with FileLock(shared / f"release-{request.param}.lock"):
        release.record_once()
    return release


@pytest.fixture(autouse=True)
def one_thread():
    """The count of threads decides the rounding, and the release has run with one."""
    before = torch.get_num_threads()
    if before > 1:
        torch.set_num_threads(1)
    yield
    if before > 1:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def beside_the_data(release, exp, monkeypatch):
    """The release's commands name their data by relative paths."""
    monkeypatch.chdir(release.folder)

"""Today's code against what each release left on users' disks, and what its docs show.

These tests reach `lmp` only through its commands and its documented Python names.
"""

import shutil

import pytest

from tests.release.support import RELEASES, Release


@pytest.fixture(scope="session")
def recorded(request, tmp_path_factory, shared_cache):
    """A function that returns a release, with all that it has stored."""
    cache = getattr(request.config, "cache", None)
    root = cache.mkdir("releases") if cache else tmp_path_factory.mktemp("releases")
    found = {}

    def release(commit):
        if commit not in found:
            found[commit] = Release.recorded(commit, root / commit)
        return found[commit]

    return release


@pytest.fixture(params=RELEASES)
def release(request, recorded, exp, monkeypatch):
    """The working folder is the release's, since its commands name their data by relative paths."""
    release = recorded(request.param)
    monkeypatch.chdir(release.folder)
    return release


@pytest.fixture
def project(recorded, exp, tmp_path, monkeypatch):
    """The newest release, in a working folder with the files that the docs' examples name."""
    release = recorded(RELEASES[-1])
    shutil.copytree(release.folder / "project", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return release

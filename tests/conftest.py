import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole process, so that the kernels are compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LMP_EXP_DIR", str(tmp_path_factory.mktemp("exp")))
        yield


@pytest.fixture
def exp(tmp_path, monkeypatch):
    """An empty folder of experiments."""
    monkeypatch.setenv("LMP_EXP_DIR", str(tmp_path / "exp"))
    return tmp_path / "exp"


@pytest.fixture(scope="session")
def corpora():
    if not Path(os.environ.get("LMP_CORPORA") or os.devnull).is_dir():
        pytest.skip("LMP_CORPORA does not name a folder of corpora")
    return Path(os.environ["LMP_CORPORA"])

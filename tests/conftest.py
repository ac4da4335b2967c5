import os
import signal
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already. This must be set before torch is imported.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def heeded_signals():
    """Under nohup or a script's `&` these are ignored, and `lmp` would leave them so."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole process, so that the kernels are compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LMP_EXP_DIR", str(tmp_path_factory.mktemp("exp")))
        yield


@pytest.fixture(scope="session", autouse=True)
def preloaded():
    """The first launch decides what all later workers inherit, so it imports what any needs."""
    from lmp.distributed import workers

    def preload_all(_, preload=workers.preload):
        import torch

        modules = ["tests.distributed.support", "lmp.running.run", "lmp.tools.side_by_side"]
        if not torch.cuda.is_available():  # These might touch CUDA.
            modules += ["lmp.distributed.fsdp", "lmp.distributed.pipeline", "torch._dynamo"]
        preload(modules)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "preload", preload_all)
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


@pytest.fixture(scope="session")
def samples(corpora):
    """Documents that are too intricate to write in a test lie beside the corpora."""
    if not (folder := corpora.parent / "inputs").is_dir():
        pytest.skip("There is no folder of inputs beside LMP_CORPORA")
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A small file of patterned text."""
    from tests.support import prose

    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(600), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(text, shared_cache):
    """The name of a run that has learned `text`. Leave it as it is, and do not use with `exp`."""
    from tests.support import train

    settings = {"train.steps": 120, "train.batch_size": 16, "model.context": 32}
    settings |= {"train.save_every": 60}
    train(text, "trained", settings | {"train.eval_tokens": 0, "train.eval_every": 60})
    return "trained"


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with a little data for every task."""
    from tests.tasks.support import write_all

    folder = tmp_path_factory.mktemp("data")
    write_all(folder)
    return folder


@pytest.fixture
def compiled():
    """Without this, a failed build would have the tests compare plain torch with itself."""
    from lmp import kernels

    for precision in ("fp32", "bf16"):
        kernels.start_build(precision)
    reason = kernels.failure("fp32") or kernels.failure("bf16")
    if reason and "No such file" in reason:
        pytest.skip(f"no C++ compiler: {reason}")
    assert reason is None


@pytest.fixture
def sweeps_here(monkeypatch):
    """Train a sweep's runs in this process, which is quicker than starting one for each."""
    from lmp.distributed.strategy import Strategy
    from lmp.running.run import run

    def train(requests, *_):
        for request in requests:
            run(request, Strategy())

    monkeypatch.setattr("lmp.distributed.workers.preload", lambda _: None)
    monkeypatch.setattr("lmp.tools.side_by_side.train", train)

import pytest
import torch

from lmp import kernels
from lmp.kernels import calls, operations


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["fp32", "bf16"])
def precision(request):
    return request.param


@pytest.fixture
def compiled():
    """Without this, a failed build would have the tests compare plain torch with itself."""
    for precision in ("fp32", "bf16"):
        kernels.start_build(precision)
    reason = kernels.failure("fp32") or kernels.failure("bf16")
    if reason and ("No such file" in reason or "fopenmp" in reason):
        pytest.skip(f"no C++ compiler with OpenMP: {reason}")
    assert reason is None


@pytest.fixture
def own_products(compiled, monkeypatch):
    """Choose who multiplies matrices, whichever is faster on this CPU."""

    def choose(own):
        for module in (calls, operations):
            monkeypatch.setattr(module, "multiplies_fast", lambda dtype: own)

    return choose


@pytest.fixture(params=["blocks", "operations"])
def fusion(request, own_products):
    """One kernel a block, or one an operation around torch's products."""
    own_products(request.param == "blocks")


@pytest.fixture(params=["torch", "blocks", "operations"])
def with_kernels(request):
    """The value for `model.kernels` under each way of running a model."""
    if request.param != "torch":
        request.getfixturevalue("own_products")(request.param == "blocks")
    return request.param != "torch"

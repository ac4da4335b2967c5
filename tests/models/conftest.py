import pytest
import torch

from lmp.kernels import block, calls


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
def own_products(compiled, monkeypatch):
    """Choose who multiplies matrices, whichever is faster on this CPU."""

    def choose(own):
        for module in (calls, block):
            monkeypatch.setattr(module, "multiplies_fast", lambda dtype: own)

    return choose


@pytest.fixture(params=["blocks", "operations"])
def fusion(request, own_products):
    """One kernel a block, or one an operation around torch's products."""
    own_products(request.param == "blocks")


@pytest.fixture(params=["torch", "blocks", "operations"])
def with_kernels(request):
    """Whether the kernels are on, under each way of running a model."""
    if request.param != "torch":
        request.getfixturevalue("own_products")(request.param == "blocks")
    return request.param != "torch"

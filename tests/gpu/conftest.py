import pytest
import torch


@pytest.fixture(autouse=True)
def gpu(exp):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")

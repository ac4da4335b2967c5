import pytest
import torch

from lmp.distributed import workers


@pytest.fixture(scope="session", autouse=True)
def preloaded():
    """With everything imported where workers are forked from, a launch costs next to nothing."""
    modules = ["tests.distributed.support", "lmp.training.run"]
    if not torch.cuda.is_available():  # these might touch CUDA
        modules += ["lmp.distributed.fsdp", "lmp.distributed.pipeline", "torch._dynamo"]
    workers.preload(modules)

import pytest
import torch

from lmp.parallel import workers


@pytest.fixture(scope="session", autouse=True)
def preloaded():
    """With everything imported where workers are forked from, a launch costs next to nothing."""
    modules = ["tests.parallel.support", "lmp.training.run"]
    if not torch.cuda.is_available():  # these might touch CUDA
        modules += ["lmp.parallel.sharded", "lmp.parallel.pipeline", "torch._dynamo"]
    workers.preload(modules)

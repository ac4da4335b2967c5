import pytest
import torch

from tests.distributed.support import LAYOUTS, assert_close, signalled, train_in
from tests.support import flags, run, train, weight_bytes

CUDA = {"train.device": "cuda", "train.compile": False, "train.steps": 20, "model.layers": 3}
CUDA |= {"train.batch_size": 7, "train.micro_batch_size": 2, "model.tied": True}


@pytest.fixture(
    params=["ddp-1", "fsdp-1", "ddp-2", "ddp-3", "fsdp-2", "pipeline-2", "pipeline-2x2"]
)
def layout(request):
    if (needed := LAYOUTS[request.param][1]) > torch.cuda.device_count():
        pytest.skip(f"needs {needed} GPUs")
    return request.param


@pytest.mark.parametrize("compile", [False, True])
def test_it_equals_one_gpu(text, layout, compile):
    train(text, "one", CUDA)
    train_in(layout, text, "many", CUDA | {"train.compile": compile})
    assert_close("many", "one", 1e-3)


def test_resuming_is_exact(text, layout):
    settings = CUDA | {"model.dropout": 0.2, "train.precision": "auto"}
    train_in(layout, text, "whole", settings)
    with signalled(rank=0, step=7):
        train_in(layout, text, "broken", settings, status=143)
    train_in(layout, text, "broken", settings)
    assert weight_bytes("broken") == weight_bytes("whole")


def test_more_processes_than_gpus_are_refused(text):
    processes = torch.cuda.device_count() + 1
    result = run("train-ddp", "--nproc", processes, text, *flags(CUDA), status=2)
    assert "a GPU of its own" in result.stderr

"""The estimate of memory, and what happens when it is wrong."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import lmp
from lmp.config.catalog import draft
from lmp.distributed.strategy import Strategy
from lmp.errors import Retry
from lmp.hardware import devices
from lmp.planning.autoconfig import resolve
from lmp.planning.memory import activation_bytes
from lmp.running.recovery import proposing_retries
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import build_model
from lmp.training import checkpoint
from tests.distributed.support import assert_close, in_rank, train_in
from tests.support import TINY, after_step, folder, metrics, train, weight_bytes


def with_room_for(sequences):
    to_device = Strategy.to_device

    def limited(strategy, batch):
        if len(batch["inputs"]) > sequences:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return to_device(strategy, batch)

    return mock.patch.object(Strategy, "to_device", limited)


def test_running_out_retries_with_a_smaller_micro_batch(text):
    train(text, "small", {"train.batch_size": 8, "train.micro_batch_size": 2})
    with with_room_for(3):
        errors = train(text, "run", {"train.batch_size": 8}).stderr
    assert errors.count("The memory ran out") == 2
    assert "micro_batch_size = 2" in (folder("run") / "config.toml").read_text()
    assert weight_bytes("run") == weight_bytes("small")
    assert "finished" in train(text, "run", {"train.batch_size": 8}).stderr


def test_a_retry_keeps_the_callbacks_and_the_checkpoint_that_is_being_written(text, monkeypatch):
    monkeypatch.setattr(checkpoint, "BACKGROUND_BYTES", 0)
    settings, logged = TINY | {"train.save_every": 2, "train.log_every": 1}, []
    with after_step(3, partial(run_out_above, 2)):
        result = lmp.train(
            text,
            name="run",
            settings=settings,
            replace=True,
            on_log=lambda step, _: logged.append(step),
        )
    assert result["settings"]["train"]["micro_batch_size"] == 2
    assert logged == [step for step, _ in metrics("run", "train/loss")] == [1, 2, 3, 4, 5, 6]


def test_a_run_that_never_fits_tries_recomputing_and_then_says_what_to_do(text):
    with with_room_for(0):
        errors = train(text, "run", status=1).stderr
    assert "train.recompute=true" in errors
    assert "choose a smaller model" in errors.splitlines()[-1]


def run_out_above(sequences, trainer):
    if trainer.settings.train.micro_batch_size > sequences:
        raise MemoryError


def test_one_rank_that_runs_out_restarts_them_all(text):
    train(text, "one", {"train.save_every": 2})
    with in_rank(1, 3, partial(run_out_above, 1)):
        result = train_in("ddp-2", text, "two", {"train.save_every": 2})
    assert "train.micro_batch_size=1" in result.stderr
    assert "Resuming at step 2" in (folder("two") / "logs/rank-0.log").read_text()
    assert_close("two", "one", 1e-4)


def test_the_estimate_covers_attention_that_is_not_fused():
    given = {"model.layers": 2, "model.width": 64, "model.heads": 4, "model.context": 512}
    given |= {"train.precision": "fp32", "train.kernels": False, "train.candidates": 0}
    settings = resolve(draft(given | {"train.device": "cpu"}), DataStats(10**5, 1000, 64))
    model, kept = build_model(settings, 64), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(note, note):
        model(torch.zeros(4, 512, dtype=torch.long))
    measured, fused = sum(kept.values()) / (4 * 512), activation_bytes(settings, 64)
    settings.train.device = "mps"
    assert fused < 2 * measured < 2 * activation_bytes(settings, 64) < 5 * measured


def test_only_the_free_memory_of_a_gpu_counts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(10.4 * 2**30), 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2 * 2**30)
    assert devices.memory(torch.device("cuda")) == pytest.approx(12 * 2**30)


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 17.00 GB)",
        "Invalid buffer size: 24.00 GB",
    ],
)
def test_each_platforms_words_for_running_out_lead_to_a_retry(message):
    strategy = mock.Mock(settings=mock.Mock(micro_batch_size=8))
    with pytest.raises(Retry, match="micro_batch_size=4"), proposing_retries(strategy):
        raise RuntimeError(message)

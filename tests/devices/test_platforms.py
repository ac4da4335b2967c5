"""What differs on CUDA, a Mac and Windows, as far as mocks can show it."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from lmp import kernels, storage
from lmp.cli import lmp, main
from lmp.hardware import devices, gpus
from lmp.tools import checks
from lmp.training import batches
from tests.support import flags, kept_steps, run, train


def cuda_options():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    return [torch.are_deterministic_algorithms_enabled(), *(own.allow_tf32 for own in backends)]


def test_cudas_options_follow_the_run_and_the_caller_gets_its_own_back():
    before, environment, cuda = cuda_options(), dict(os.environ), torch.device("cuda")
    with devices.arithmetic(cuda, "fp32", deterministic=True):
        assert cuda_options() == [True, False, False]
    with pytest.raises(KeyError), devices.arithmetic(cuda, "bf16", deterministic=False):
        assert cuda_options() == [False, True, True]
        raise KeyError
    assert cuda_options() == before
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ.keys() - environment.keys()


def test_a_caller_may_have_set_tf32_with_either_of_torchs_interfaces():
    cuda, matmul = torch.device("cuda"), torch.backends.cuda.matmul
    with devices.arithmetic(cuda, "fp32", deterministic=False):  # This undoes the test's changes.
        torch.set_float32_matmul_precision("medium")
        with devices.arithmetic(cuda, "bf16", deterministic=False):
            assert torch.get_float32_matmul_precision() == "high"
        assert torch.get_float32_matmul_precision() == "medium"

        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = "tf32"
        with devices.arithmetic(cuda, "fp32", deterministic=False):
            assert cuda_options() == [False, False, False]
        assert matmul.fp32_precision == "tf32"


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 470.82'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.usefixtures("unusable_gpu")
@pytest.mark.parametrize(("cuda", "cause"), [(None, "without CUDA"), ("13.0", "driver 470.82")])
def test_a_gpu_that_torch_cannot_use_is_explained(text, monkeypatch, cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    errors = train(text, "run", {"train.device": None}).stderr
    assert "Device: cpu" in errors
    assert "Tesla T4 is not used" in errors
    assert cause in errors
    assert cause in train(text, "gpu", {"train.device": "cuda"}, status=2).stderr
    assert "Tesla" not in train(text, "cpu").stderr


def test_no_gpu_needs_no_explanation(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.unused_gpu() is None


def test_translation_has_few_shapes_on_mps(corpora):
    pairs = [str(corpora / "multi30k" / f"train.{language}") for language in ("de", "en")]
    given = {"task.kind": "translate", "data.train": pairs, "train.batch_tokens": 2048}
    given |= {"data.max_documents": 15_000, "tokenizer.vocab_size": 1000}
    given |= {"train.steps": 300, "train.kernels": False, "train.device": "cpu"}

    def shapes(device):
        with (
            mock.patch.object(devices, "choose_device", lambda name: device),
            mock.patch.object(devices, "memory", lambda device: 10**11),
            mock.patch.object(batches.Strategy, "_own_device", lambda *_: torch.device("cpu")),
        ):
            trainer = checks.new_trainer(given)
        built = (batches.build(trainer.task, trainer.strategy, step) for step in range(300))
        return {
            tuple(v.shape for v in own.values()) for step in built for own in step.micro_batches
        }

    assert len(shapes("mps")) < len(shapes("cpu")) / 3


def test_a_mac_runs_no_compiler_unasked_and_flushes_the_drive(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    with mock.patch.object(kernels, "_build") as build:
        kernels.start_build()
    assert not build.called
    with mock.patch("fcntl.F_FULLFSYNC", 51, create=True), mock.patch("fcntl.fcntl") as call:
        storage.write_text(tmp_path / "file", "text")
    assert [made.args[1] for made in call.call_args_list] == [51, 51]


def test_an_old_checkpoint_that_is_open_is_pruned_later(text):
    replace, refusals = Path.replace, [1]

    def refusing(path, target):
        if path.name == "step-00000001" and refusals:
            raise PermissionError(refusals.pop(), "The file is in use by another process")
        return replace(path, target)

    with mock.patch.object(Path, "replace", refusing):
        train(text, "run", {"train.save_every": 1, "train.keep": 1, "schedule.kind": "constant"})
    assert not refusals
    assert kept_steps("run") == [6]


def test_windows_keeps_globs_whole_and_writes_utf_8(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "win32")
    with (
        (tmp_path / "output").open("w", encoding="cp1252") as redirected,
        mock.patch.object(sys, "stdout", redirected),
        mock.patch.object(sys, "stderr", redirected),
        mock.patch("lmp.cli.gc"),
        mock.patch.object(lmp, "main", side_effect=lambda **_: print("Кот")) as command,
    ):
        main()
    assert command.call_args.kwargs["windows_expand_args"] is False
    assert (tmp_path / "output").read_text("utf-8") == "Кот\n"


def test_windows_refuses_several_processes_in_a_sentence(text, monkeypatch):
    monkeypatch.setattr("lmp.distributed.launch.sys", mock.Mock(platform="win32"))
    assert "Use lmp train" in run("train-ddp", "--nproc", 2, text, *flags(), status=2).stderr

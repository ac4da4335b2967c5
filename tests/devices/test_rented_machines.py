"""What goes wrong on rented GPUs, on clusters and on Windows, as far as stand-ins can show it."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from benchmarks import loss_plan
from lmp.distributed import group
from lmp.errors import InputError, LostContact, RunError
from lmp.hardware import devices, gpus, host
from lmp.interop import ollama
from lmp.kernels.plain import IGNORED, Ops
from lmp.models import loss
from lmp.preparing import executors
from lmp.tools import side_by_side
from tests.preparing.support import prepare, stories
from tests.support import folder, run, train


def test_a_compiled_loss_is_one_operation_whatever_its_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_compiled_chunk", lambda: loss._chunk)
    monkeypatch.setattr(loss, "chunk_rows", lambda _: 8)
    sizes, weight = [], torch.randn(48, 16, requires_grad=True)

    def backend(graph, _):
        sizes.append(sum(len(own.graph.nodes) for own in graph.modules()))
        return graph.forward

    for tokens in (20, 200):
        hidden, targets = torch.randn(tokens, 16, requires_grad=True), torch.arange(tokens) % 45
        targets[::3] = IGNORED
        torch.compiler.reset()
        compiled = torch.compile(loss.summed_loss, backend=backend, fullgraph=True)
        found = compiled(Ops(), hidden, weight, targets, 45)
        wanted = F.cross_entropy(hidden @ weight[:45].T, targets, reduction="sum")
        results = [(own, *torch.autograd.grad(own, [hidden, weight])) for own in (found, wanted)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert sizes[0] == sizes[1]


def test_inductor_stores_no_logit_in_fp32_and_scatters_nothing():
    if not devices.can_compile(torch.device("cpu")):
        pytest.skip("There is no compiler.")
    hidden, weight = torch.randn(24, 16).bfloat16(), torch.randn(512, 16).bfloat16()
    torch.compiler.reset()
    given = hidden, weight, torch.arange(24), 500
    _, (code,) = run_and_get_code(torch.compile(loss._chunk), *given)
    buffers = [line for line in code.splitlines() if "empty_strided_cpu((24, 512)" in line]
    assert ["bfloat16" in line for line in buffers] == [True, True]
    assert "scatter" not in code.partition("def call")[2] and "index_put" not in code


@pytest.mark.parametrize(("tokens", "vocab", "width"), loss_plan.SHAPES)
def test_the_planned_peak_of_the_loss_is_near_its_estimate(tokens, vocab, width):
    chunk = loss_plan.chunk_plan(loss.ACCELERATOR_CHUNK_LOGITS // vocab, vocab, width)
    planned = loss_plan.peak_bytes(tokens, vocab, width, chunk)
    assert planned == pytest.approx(loss_plan.estimate(tokens, vocab, width), rel=0.2)
    assert not chunk.fallbacks


def test_a_gpu_that_torch_has_no_kernels_for_is_not_chosen(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0)}
    answers |= {"get_arch_list": ["sm_75", "sm_90a", "compute_120"], "get_device_name": "V100"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
    assert devices.choose_device("auto") == "cpu"
    with pytest.raises(InputError, match=r"V100.*sm_70.*CUDA 12\.6"):
        devices.choose_device("cuda")
    torch.cuda.get_device_capability.return_value = 8, 6
    assert (devices.choose_device("auto"), gpus.unused_gpu()) == ("cuda", None)


@pytest.mark.parametrize(
    ("kind", "cause", "error"),
    [
        ("ncclSystemError", "Error while creating shared memory segment /dev/shm/a", InputError),
        ("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'", RunError),
        ("ncclRemoteError", "Connection closed by remote peer", LostContact),
    ],
)
def test_nccls_cause_is_named(kind, cause, error):
    with pytest.raises(error, match=cause) as raised, group._naming_lost_contact(mock.Mock()):
        raise dist.DistBackendError(
            f"NCCL error in: a.cpp:1\n{kind}: Failed.\nLast error:\n{cause}"
        )
    assert raised.type is error


def test_the_limits_of_a_jobs_own_cgroup_hold(tmp_path, monkeypatch):
    (step := tmp_path / "slurm" / "job" / "step").mkdir(parents=True)
    (step.parent / "memory.max").write_text("123456\n")
    (step / "memory.max").write_text("max\n")
    (step / "cpu.max").write_text("100000 100000\n")
    (tmp_path / "membership").write_text("0::/slurm/job/step\n")
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.memory(), host.cores()) == (123456, 1)


def test_a_file_that_nfs_remembers_as_absent_is_found(tmp_path, monkeypatch):
    absent, exists, glob = set(), Path.exists, Path.glob

    def remembering(path, **options):
        absent.update([] if exists(path, **options) or "out" not in path.parts[:-1] else [path])
        return exists(path, **options) and path not in absent

    def listing(path, pattern):
        absent.difference_update([own for own in absent if own.parent == path])
        return glob(path, pattern)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "exists", remembering)
    monkeypatch.setattr(Path, "glob", listing)
    assert prepare(stories("in"))["documents"] == 30


def test_ray_has_few_tasks_under_way(monkeypatch, tmp_path):
    ray = mock.Mock(cluster_resources=lambda: {"CPU": 4.0})
    ray.wait.side_effect = lambda running: (running[:1], running[1:])
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(executors.extras, "require", mock.Mock())
    with executors.ray(None, tmp_path) as execute:
        assert len([*execute([int] * 100)]) == 100
    assert max(len(call.args[0]) for call in ray.wait.call_args_list) == 8


def test_more_workers_than_a_windows_pool_allows(monkeypatch, tmp_path):
    monkeypatch.setattr(executors.Child, "call", lambda _, function, task: 1)
    monkeypatch.setattr(sys, "platform", "win32")
    with executors.local(70, tmp_path) as execute:
        assert sum(execute([int] * 100)) == 100
    assert "saved" not in side_by_side._stopped()


def test_an_export_to_an_empty_folder_where_none_can_be_replaced(text, tmp_path, monkeypatch):
    def as_on_windows(source, target, replace=os.replace):
        if os.path.isdir(target):  # noqa: PTH112
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    train(text, "a")
    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "replace", as_on_windows)
    run("export", "a", "--format=hf", "--out", out)
    assert (out / "config.json").exists()


@pytest.fixture
def wandb(monkeypatch, tmp_path, exp):
    library = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", library)
    monkeypatch.setattr("lmp.extras.find_spec", lambda _: True)
    monkeypatch.delenv("WANDB_DIR", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    library.setup().settings.base_url = "https://wandb.invalid"
    return library


@pytest.mark.parametrize("fault", [None, "disabled", "no login", "no upload"])
def test_wandb_writes_beside_the_runs_and_only_what_it_sent_counts(text, wandb, exp, fault):
    options = wandb.setup().settings
    options.mode = "disabled" if fault == "disabled" else "online"
    options.api_key, options.identity_token_file = fault != "no login", None
    wandb.init.return_value.finish.side_effect = OSError(fault) if fault == "no upload" else None
    said = train(text, "a", {}, "--tracker=wandb").stderr
    step = json.loads((folder("a") / "tracker.json").read_text())["step"]
    assert (step > 0) == (fault is None) and (fault is None or fault in said)
    assert all(call.kwargs["dir"] == exp / ".trackers" for call in wandb.init.call_args_list)


@pytest.mark.parametrize(("version", "wanted"), [("0.24.1", True), ("0.30.0", False)])
def test_only_an_old_ollama_gets_a_disguise(monkeypatch, version, wanted):
    said = f"Warning: client version is {version}\n"
    monkeypatch.setattr(ollama.subprocess, "check_output", lambda *_, **__: said)
    monkeypatch.setattr(
        ollama.tokenizer_json, "describe", lambda _: {"model": {"byte_fallback": 1}}
    )
    assert ollama.is_misread(mock.Mock(model_type="qwen3")) is wanted

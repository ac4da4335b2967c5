import ctypes
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmp import kernels
from lmp.kernels import calls
from tests.models.helpers import (
    TOLERANCE,
    assert_near,
    assert_same,
    autocast,
    loss_and_gradients,
    random_batch,
    random_model,
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """As a new process with a cache of its own. Returns the folder of its libraries."""

    def forget():
        for function in (kernels.failure, kernels.library, kernels._build):
            function.cache_clear()

    monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path))
    forget()
    yield tmp_path / "kernels"
    forget()


@pytest.mark.parametrize("compiler", ["/nonexistent", "false", '"unclosed'])
def test_without_a_working_compiler_plain_torch_runs(cache, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    kernels.start_build()
    assert not kernels.available()
    assert kernels.failure()
    model, plain = random_model(), random_model(kernels=False)
    batch = random_batch(model)
    assert_same(loss_and_gradients(model, batch), loss_and_gradients(plain, batch))


def test_a_cache_that_cannot_be_written_is_a_failure(compiled, cache):
    cache.touch()
    assert "Could not write" in kernels.failure()


def test_only_the_precision_in_use_is_built(compiled, cache):
    model = random_model(dropout=0.1)
    loss_and_gradients(model, random_batch(model), "bf16")
    assert [path.name[:4] for path in cache.glob("*.so")] == ["bf16"]


def test_a_sound_library_is_reused_and_a_damaged_one_rebuilt(compiled, tmp_path):
    folder = shutil.copytree(Path(kernels.library("fp32")._name).parent, tmp_path / "kernels")
    before = {path: path.stat().st_ino for path in folder.iterdir()}
    path = kernels.compile_library("fp32", folder)
    assert path.stat().st_ino == before[path]

    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert kernels.compile_library("fp32", folder).stat().st_size == size
    assert ctypes.CDLL(str(path)).block


@pytest.mark.parametrize("target", ["haswell", "x86-64"])
def test_older_instruction_sets_agree(own_products, precision, target, tmp_path, monkeypatch):
    if platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("needs a CPU with AVX2")
    older = ctypes.CDLL(str(kernels.compile_library(precision, tmp_path, f"-march={target}")))
    own_products(True)
    monkeypatch.setattr(calls, "library", lambda precision: older)
    model, plain = random_model(heads=4), random_model(kernels=False, heads=4)
    batch = random_batch(model, length=45)
    expected = loss_and_gradients(plain, batch)
    assert_near(loss_and_gradients(model, batch, precision), expected, TOLERANCE[precision])
    with autocast(precision):
        logits = model.step(batch[0], model.start(torch.tensor([0, 0, 0]), 45))
    assert_near(logits, plain.logits(plain(batch[0]))[:, -1], TOLERANCE[precision])


def test_a_build_can_start_before_torch_is_imported():
    script = "import sys, lmp.kernels; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

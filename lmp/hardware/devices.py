"""Choose and configure the device and the precision."""

import os
import platform
import shlex
import shutil
import time
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

from lmp.errors import InputError
from lmp.hardware import host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These typical training FLOP/s are for the choices that must not depend on a timing.
TYPICAL_FLOPS = {"cpu": 2e11, "mps": 1e12, "cuda": 5e13}


def is_present(name: str) -> bool:
    device = torch.device(name)
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu" or torch.backends.mps.is_available()


def choose_device(name: str) -> str:
    if name == "auto":
        return next(filter(is_present, ("cuda", "mps", "cpu")))
    if not is_present(name):
        raise InputError(f"torch finds no {name} device here. Use --set train.device=auto.")
    return name


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve "auto". Choose bf16 only with hardware support, as emulation is slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def configure(device: torch.device, precision: str) -> None:
    """Set this process's allocator, TF32 and determinism options for training."""
    host.keep_freed_memory()
    if device.type == "cuda":
        if device.index is not None:
            torch.cuda.set_device(device)
        # An fp32 run wants full accuracy. In the others, TF32 speeds up what autocast leaves in
        # fp32.
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
        # Without these, atomic additions make two equal runs differ in their last bits.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def seed(device: torch.device, value: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(value)  # far quicker than seeding every backend
    else:
        torch.manual_seed(value)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def can_compile(device: torch.device) -> bool:
    """Return whether the tools that torch.compile calls are installed."""
    if device.type == "cuda":
        return bool(find_spec("triton") and shutil.which(os.environ.get("CC") or "gcc"))
    return bool(shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0]))


def matmul_rate(device: torch.device, precision: str, size: int, seconds: float) -> float:
    """Multiply square matrices for about `seconds`, and return the best FLOP/s seen."""
    a, b = torch.ones(2, size, size, dtype=DTYPES[precision], device=device)
    best, end = 0.0, time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not best:
        a @ b
        synchronize(device)
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host.memory()


def environment(device: torch.device) -> dict[str, Any]:
    """Return the versions and hardware that bit-exact results depend on."""
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in ("lmp", "torch", "numpy", "sentencepiece")},
        "system": f"{platform.system()} {platform.machine()}",
        "hardware": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else host.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }

"""Choose and configure the device and the precision."""

import os
import platform
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
import torch.utils.deterministic

from lmp.errors import InputError
from lmp.hardware import gpus, host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These typical training FLOP/s are for the choices that must not depend on a timing.
TYPICAL_FLOPS = {"cpu": 2e11, "mps": 1e12, "cuda": 5e13}
_ALLOCATION: Any = torch.utils.deterministic


def is_present(name: str) -> bool:
    device = torch.device(name)
    if device.type == "cuda":
        # The count alone includes GPUs whose driver is too old for this build of torch.
        index = device.index or 0
        is_found = torch.cuda.is_available() and index < torch.cuda.device_count()
        return is_found and not gpus.is_too_old(index)
    return device.type == "cpu" or torch.backends.mps.is_available()


def choose_device(name: str) -> str:
    if name == "auto":
        return next(filter(is_present, ("cuda", "mps", "cpu")))
    if not is_present(name):
        remedy = gpus.unused_gpu() or "Use --set train.device=auto."
        raise InputError(f"torch finds no {name} device here. {remedy}")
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


def follow_quota() -> None:
    """torch starts a thread for each core of the machine, whatever a container may use of them."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > host.cores():
        torch.set_num_threads(host.cores())


def configure(device: torch.device) -> None:
    """Prepare this process to train on `device`."""
    host.keep_freed_memory()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


@contextmanager
def arithmetic(device: torch.device, precision: str, deterministic: bool) -> Iterator[None]:
    """Set torch's options for CUDA for a while. The calling program gets its own back."""
    if device.type != "cuda":
        yield
        return
    fills, mode = _ALLOCATION.fill_uninitialized_memory, torch.get_deterministic_debug_mode()
    _ALLOCATION.fill_uninitialized_memory = False
    # Without this, atomic additions make two equal runs differ in their last bits.
    torch.use_deterministic_algorithms(deterministic)
    try:
        # An fp32 run wants full accuracy. In others, TF32 speeds up what autocast leaves in fp32.
        with _tf32(precision != "fp32"):
            yield
    finally:
        _ALLOCATION.fill_uninitialized_memory = fills
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Torch has old and new switches for TF32, and refuses to read the old if the two disagree."""
    backends: Any = torch.backends
    new = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    before, matmul, cudnn = [switch.fp32_precision for switch in new], "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    # Setting the old switches sets the new ones too.
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, value in zip(new, before, strict=True):
            switch.fp32_precision = value


def seed(device: torch.device, value: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(value)  # far quicker than seeding every backend
    else:
        torch.manual_seed(value)


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


@contextmanager
def random_state_of(device: torch.device, state: torch.Tensor) -> Iterator[None]:
    """Draw random numbers from an earlier `random_state` for a while."""
    module, before = torch.get_device_module(device), random_state(device)
    put = (
        torch.set_rng_state
        if device.type == "cpu"
        else partial(module.set_rng_state, device=device)
    )
    put(state)
    try:
        yield
    finally:
        put(before)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Have torch use `count` threads for a while. 0 leaves them as they are."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
    a @ b  # The first product loads the library, which on a GPU takes longer than all the rest.
    synchronize(device)
    best, end = 0.0, time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not best:
        a @ b
        synchronize(device)
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def memory(device: torch.device) -> int:
    """Return the bytes that this process may use on the device."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return free >> 30 << 30  # Whole gigabytes keep the choices the same from run to run.
    return torch.mps.recommended_max_memory() if device.type == "mps" else host.memory()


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

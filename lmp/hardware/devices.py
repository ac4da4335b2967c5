"""The choice of device and precision."""

import platform
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from typing import Any

import torch

from lmp.errors import InputError
from lmp.hardware import host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    """bf16 where the hardware has it, since emulating it is slower than fp32."""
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
    """Set the switches of this process that training wants."""
    host.keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        # Whoever asks for fp32 wants its accuracy; the others gain speed in what autocast leaves.
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"


def seed(device: torch.device, value: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(value)  # far quicker than seeding every backend
    else:
        torch.manual_seed(value)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host.memory()


def environment(device: torch.device) -> dict[str, Any]:
    """What bit-exact results depend on, beyond the settings."""
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in ("lmp", "torch", "numpy", "sentencepiece")},
        "system": f"{platform.system()} {platform.machine()}",
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else host.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }

"""Describe the GPUs that `--assume` can plan for, and say why a GPU that is here goes unused."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from typing import NamedTuple


class Gpu(NamedTuple):
    memory: float
    peak_flops: float
    """This is the maker's figure for dense 16-bit matrix multiplication."""
    precision: str = "bf16"


GPUS = {
    "t4": Gpu(15e9, 65e12, "fp16"),
    "v100": Gpu(16e9, 125e12, "fp16"),
    "l4": Gpu(23e9, 121e12),
    "a10": Gpu(23e9, 125e12),
    "rtx3090": Gpu(24e9, 71e12),
    "rtx4090": Gpu(24e9, 165e12),
    "l40s": Gpu(47e9, 362e12),
    "a100-40g": Gpu(40e9, 312e12),
    "a100": Gpu(80e9, 312e12),
    "h100": Gpu(80e9, 989e12),
    "h200": Gpu(141e9, 989e12),
    "b200": Gpu(180e9, 2250e12),
}


def is_too_old(index: int) -> bool:
    """torch calls a GPU available even if it was built without kernels for it."""
    import torch

    built = [
        int(found[0]) for name in torch.cuda.get_arch_list() if (found := re.search(r"\d+", name))
    ]
    if not built or torch.version.hip:
        return False
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor < min(built)


def unused_gpu() -> str | None:
    """If this machine has an NVIDIA GPU that torch cannot use, return a sentence on why."""
    import torch

    if torch.cuda.is_available() and is_too_old(0):
        major, minor = torch.cuda.get_device_capability(0)
        return (
            f"This machine's {torch.cuda.get_device_name(0)} is not used: torch has no kernels "
            f"for sm_{major}{minor}. Install torch's build for CUDA 12.6, as pytorch.org describes."
        )
    if not shutil.which("nvidia-smi") or torch.cuda.is_available():
        return None
    found = ""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found = subprocess.check_output(query, text=True, timeout=20, stderr=subprocess.DEVNULL)
    name, _, driver = found.strip().partition("\n")[0].rpartition(", ")
    if not name:
        return None
    if not torch.version.cuda:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause = f'CUDA_VISIBLE_DEVICES is "{visible}". Unset it, or check the driver ({driver})'
    else:
        cause = (
            f"torch is built for CUDA {torch.version.cuda}, and cannot start it with the driver "
            f"{driver}. Update the driver, or install torch for an older CUDA"
        )
    return f"This machine's {name} is not used: {cause}."

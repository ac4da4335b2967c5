"""Internal: compile and load the C++ kernels for CPUs. Importing this needs no torch."""

import ctypes
import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from lmp.errors import RunError
from lmp.storage import cache_root, digest, file_sha256, staged

SOURCES = Path(__file__).parent
FLAGS = (
    *("-std=c++17", "-O2", "-march=native", "-pthread", "-shared", "-fPIC", "-pipe"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions"),
    *("-fno-tree-vectorize", "-fno-semantic-interposition"),
)
TIMEOUT_SECONDS = 120


def start_build(precision: str | None = None) -> None:
    """Start compiling in the background, so that the time overlaps with importing torch.

    Each precision, "fp32" or "bf16", is a library of its own, built when it is first wanted.
    Here and below, any other value stands for the one that this CPU trains fastest in.
    """
    if sys.platform == "linux":  # A Mac seldom needs them, and may answer `c++` with a dialog.
        _build(_chosen(precision))


def available(precision: str | None = None) -> bool:
    """Wait for the build, and say whether the kernels can be used."""
    return failure(precision) is None


@cache
def failure(precision: str | None = None) -> str | None:
    """Return why the kernels cannot be used, or None if they can."""
    try:
        library(_chosen(precision))
    except subprocess.CalledProcessError as error:
        return f"{error.cmd[0]} failed: {error.stderr.strip()[-500:]}"
    except (OSError, ValueError, RunError, subprocess.TimeoutExpired) as error:
        return str(error)
    return None


@cache
def library(precision: str) -> ctypes.CDLL:
    build = _build(precision)
    # Loaded second, the kernels use torch's OpenMP runtime and so share its threads.
    import_module("torch")
    return ctypes.CDLL(str(build.result()))


def compile_library(precision: str, folder: Path, *extra_flags: str) -> Path:
    """Return the library for one precision, compiling it unless `folder` has an intact copy."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *FLAGS, f"-DBF16={int(precision == 'bf16')}", *extra_flags]
    # The predefined macros name the compiler's version and every instruction set it will use.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    # Apple's Clang has no OpenMP, and another Clang's would be a second one beside torch's.
    command += [] if "#define __clang__ 1" in macros else ["-fopenmp"]
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[hc]*")) if path.is_file()]
    key = digest(command, macros, sources, platform.libc_ver())[:16]
    path = folder / f"{precision}-{key}.so"
    checksum = path.with_suffix(".sha256")
    # Loading a damaged library would crash the process rather than raise.
    if not (path.exists() and checksum.exists() and checksum.read_bytes() == _checksum(path)):
        with staged(path) as aside:
            _run([*command, str(SOURCES / "library.cpp"), "-o", str(aside)])
        with staged(checksum) as aside:
            aside.write_bytes(_checksum(path))
    return path


@cache
def _chosen(precision: str | None) -> str:
    if precision in ("fp32", "bf16"):
        return precision
    # Asking torch would mean waiting for its import.
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        if "avx512_bf16" in next((line for line in lines if line.startswith("flags")), ""):
            return "bf16"
    return "fp32"


@cache
def _build(precision: str) -> Future[Path]:
    pool = ThreadPoolExecutor(1)
    build = pool.submit(compile_library, precision, cache_root().absolute() / "kernels")
    pool.shutdown(wait=False)
    return build


def _checksum(path: Path) -> bytes:
    return file_sha256(path).encode()


def _run(command: list[str]) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    ).stdout

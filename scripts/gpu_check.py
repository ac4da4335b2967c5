"""Check lmp on this machine's GPU in under ten minutes, with no network and no corpus.

    python -m scripts.gpu_check

A part that fails or runs out of time does not stop the rest. Without a GPU, it runs on the CPU.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

LIMIT_SECONDS = 580
TESTS = ["pytest", "tests/gpu", "--quiet", "--tb=short", *["-n4"] * bool(find_spec("xdist"))]
# Each part has the most seconds that it may take. The last gets whatever is left.
PARTS = {
    "doctor": (130, ["lmp", "doctor"]),
    "tests": (150, TESTS),
    "two minutes": (150, ["lmp", "train", "builtin:python", "--name=timed", "--time=2m"]),
    "GPT-2 small": (LIMIT_SECONDS, ["benchmarks.gpu"]),
}


def outcome(module: list[str], seconds: float, folder: str) -> str:
    variables = {"LMP_EXP_DIR": folder, "LMP_CACHE_DIR": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
    command, options = [sys.executable, "-m", *module], {"start_new_session": True}
    with subprocess.Popen(command, env=os.environ | variables, **options) as process:
        try:
            return "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            return "TOO SLOW"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    end, lines = time.monotonic() + LIMIT_SECONDS, []
    with tempfile.TemporaryDirectory() as folder:
        for name, (seconds, module) in PARTS.items():
            print(f"\n=== {name} ===", flush=True)
            began = time.monotonic()
            verdict = outcome(module, min(seconds, end - began), folder)
            lines.append(f"{verdict:<10}{name}, {time.monotonic() - began:.0f} s")
    print("", *lines, sep="\n")
    sys.exit(not all(line.startswith("ok") for line in lines))


if __name__ == "__main__":
    main()

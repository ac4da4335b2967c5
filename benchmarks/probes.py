"""Small jobs that need torch, which the benchmark's own process must not load."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

import lmp
from benchmarks.setting import documents
from lmp.hardware import devices

CPU = torch.device("cpu")


def machine() -> dict[str, Any]:
    return devices.environment(CPU) | {"precision": devices.choose_precision("auto", CPU)}


def matmul(precision: str) -> float:
    return max(devices.matmul_rate(CPU, precision, size, 1) for size in (512, 1024, 2048, 3072))


def encode(corpus: str, out: str) -> None:
    ids = lmp.load("run").encode("\n".join(documents(Path(corpus))))
    Path(out).write_text(json.dumps(ids))


if __name__ == "__main__":
    probes = {"machine": machine, "matmul": matmul, "encode": encode}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))

"""Small jobs that need torch, which the benchmark's own process must not load."""

import json
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import lmp
from benchmarks.setting import documents
from lmp.hardware import devices
from lmp.training import state

CPU = torch.device("cpu")


def machine() -> dict[str, Any]:
    return devices.environment(CPU) | {"precision": devices.choose_precision("auto", CPU)}


def matmul(precision: str) -> float:
    """The best FLOP/s of torch's usual product and of oneDNN's, over several sizes."""
    rates = []
    for size in (512, 1024, 2048):
        x = torch.ones(size, size, dtype=devices.DTYPES[precision]).to_mkldnn()
        product = partial(torch.nn.functional.linear, x, x)
        rates.append(2 * size**3 / min(timeit.repeat(product, number=1, repeat=10)))
        rates.append(devices.matmul_rate(CPU, precision, size, 1))
    return max(rates)


def saving(corpus: str) -> float:
    """The share of a default run's loop that is spent on checkpoints."""
    save, seconds = state.save, []

    def timed(*arguments: Any) -> None:
        seconds.append(timeit.timeit(partial(save, *arguments), number=1))

    with mock.patch.object(state, "save", timed):
        total = lmp.train(corpus)["seconds"]
    return sum(seconds) / total


def encode(corpus: str, out: str) -> None:
    ids = lmp.load("run").encode("\n".join(documents(Path(corpus))))
    Path(out).write_text(json.dumps(ids))


if __name__ == "__main__":
    probes = {"machine": machine, "matmul": matmul, "saving": saving, "encode": encode}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))

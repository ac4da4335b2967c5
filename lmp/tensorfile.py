"""Read and write safetensors files one tensor at a time.

The safetensors library does the reading. Its writer needs all the tensors at once, which would
take a second copy of the model in memory.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lmp.errors import InputError

Fetch = Callable[[str, tuple[int, ...]], Any]
"""A fetch function returns a stored tensor, given its name and the shape that it should have."""


@dataclass(frozen=True)
class Tensors:
    """These named fp32 tensors are fetched one at a time as they are written, sorted by name."""

    shapes: Mapping[str, tuple[int, ...]]
    fetch: Callable[[str], Any]


def write_tensors(path: Path, tensors: Tensors) -> str:
    """Write the file and return its SHA-256. Equal tensors give equal bytes."""
    index, end = {}, 0
    for name, shape in sorted(tensors.shapes.items()):
        start, end = end, end + 4 * math.prod(shape)
        index[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    sha256 = hashlib.sha256(header)
    with path.open("wb") as file:
        file.write(header)
        for name in index:
            values = np.ascontiguousarray(tensors.fetch(name), "<f4").data
            sha256.update(values)
            file.write(values)
    return sha256.hexdigest()


@contextmanager
def open_tensors(path: Path, framework: str = "pt") -> Iterator[Any]:
    """Open a safetensors file. Reopen it for each tensor, so that mapped pages do not pile up."""
    try:
        with safe_open(path, framework) as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}). Download or copy it again.") from error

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


def write_tensors(
    path: Path, tensors: Tensors, metadata: dict[str, str] | None = None, *, bf16: bool = False
) -> str:
    """Write the file and return its SHA-256. Equal tensors give equal bytes.

    With `bf16`, only the upper half of each value is kept, so the caller must have rounded it.
    """
    index, end, (dtype, size) = {}, 0, ("BF16", 2) if bf16 else ("F32", 4)
    for name, shape in sorted(tensors.shapes.items()):
        start, end = end, end + size * math.prod(shape)
        index[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    extra = {"__metadata__": metadata} if metadata else {}
    header = json.dumps(extra | index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    sha256 = hashlib.sha256(header)
    with path.open("wb") as file:
        file.write(header)
        for name in index:
            whole = np.ascontiguousarray(tensors.fetch(name), "<f4")
            values = (whole.view("<u2")[..., 1::2].copy() if bf16 else whole).data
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

"""Writing safetensors one tensor at a time, so that a save needs no second copy of the model.

The library wants them all at once. It does all the reading.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Tensors:
    """Named fp32 tensors that are fetched only as they are written, in the order of their names."""

    shapes: Mapping[str, tuple[int, ...]]
    fetch: Callable[[str], np.ndarray]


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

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
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from lmp.errors import InputError

if TYPE_CHECKING:
    import torch

_TYPE_NAMES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_TYPE_NAMES |= {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8"}
_TYPE_NAMES |= {"bool": "BOOL", "complex64": "C64"}

Fetch = Callable[[str, tuple[int, ...]], Any]
"""A fetch function returns a stored tensor, given its name and the shape that it should have."""


class Outline(NamedTuple):
    """This is all of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: "torch.dtype"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Tensors:
    """These named tensors are fetched one at a time as they are written."""

    outlines: Mapping[str, Outline]
    fetch: Callable[[str], "torch.Tensor"]

    @classmethod
    def of(cls, tensors: Mapping[str, "torch.Tensor"]) -> "Tensors":
        outlines = {name: Outline(tuple(t.shape), t.dtype) for name, t in tensors.items()}
        return cls(outlines, tensors.__getitem__)

    def names(self) -> list[str]:
        """Return the order of the file. The widest types come first, so that all are aligned."""
        return sorted(self.outlines, key=lambda name: (-self.outlines[name].dtype.itemsize, name))


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> str:
    """Write the file and return its SHA-256. Equal tensors give equal bytes."""
    import torch

    index, end = {}, 0
    for name in tensors.names():
        outline = tensors.outlines[name]
        start, end = end, end + outline.bytes
        kind = _TYPE_NAMES[str(outline.dtype).removeprefix("torch.")]
        index[name] = {"dtype": kind, "shape": outline.shape, "data_offsets": [start, end]}
    extra = {"__metadata__": metadata} if metadata else {}
    header = json.dumps(extra | index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    sha256 = hashlib.sha256(header)
    with path.open("wb") as file:
        file.write(header)
        for name in index:
            tensor = tensors.fetch(name).detach().to("cpu", tensors.outlines[name].dtype)
            values = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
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

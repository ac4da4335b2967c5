"""These parameters declare their role and their initializer, but hold no values yet.

A process then needs memory only for its own shard of a model, and each initial value depends on
nothing but the seed and the parameter's name.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Role = Literal["matrix", "embedding", "head", "vector"]
"""A parameter's role decides its optimizer and learning rate. A "matrix" is inside a block."""
Initializer = Callable[[Tensor, torch.Generator], Tensor]
"""An initializer fills a tensor with initial values."""

VOCAB_MULTIPLE = 64


class Declaration(NamedTuple):
    size: tuple[int, ...]
    role: Role
    initializer: Initializer
    dtype: torch.dtype = torch.float32
    requires_grad: bool = True


def parameter(role: Role, initializer: Initializer, *size: int) -> nn.Parameter:
    value = nn.Parameter(torch.empty(size))
    value.declaration = Declaration(size, role, initializer)  # type: ignore[attr-defined]
    return value


def declaration_of(value: nn.Parameter, owner: nn.Module) -> Declaration:
    """Return a parameter's declaration. One of an ordinary torch layer keeps its initial values."""
    if not (declared := getattr(value, "declaration", None)):
        role: Role = "matrix" if value.ndim == 2 else "vector"
        role, initial = "embedding" if isinstance(owner, nn.Embedding) else role, value.detach()
        declared = Declaration(tuple(value.shape), role, lambda new, _: new.copy_(initial))
    return declared._replace(dtype=value.dtype, requires_grad=value.requires_grad)


def vocab_matrix(role: Role, initializer: Initializer, vocab_size: int, width: int) -> nn.Parameter:
    """Declare a matrix with a row for each token, padded with zeros to a size for fast matmuls."""

    def padded(value: Tensor, generator: torch.Generator) -> Tensor:
        initializer(value, generator)[vocab_size:] = 0
        return value

    return parameter(role, padded, padded_vocab_size(vocab_size), width)


def padded_vocab_size(vocab_size: int) -> int:
    return -(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def constant(number: float) -> Initializer:
    return lambda value, _: value.fill_(number)


def normal(std: float) -> Initializer:
    return lambda value, generator: value.normal_(0, std, generator=generator)


def uniform(low: float, high: float) -> Initializer:
    return lambda value, generator: value.uniform_(low, high, generator=generator)

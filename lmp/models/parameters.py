"""These parameters declare their role and their initializer, but hold no values yet.

A process then needs memory only for its own shard of a model, and each initial value depends on
nothing but the seed and the parameter's name.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lmp.errors import InputError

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
    blank = torch.empty(size)
    blank.view(-1)[:1] = torch.nan  # This shows whether a plug-in has given it values of its own.
    value = nn.Parameter(blank)
    value.declaration = Declaration(size, role, initializer)  # type: ignore[attr-defined]
    return value


def declaration_of(value: nn.Parameter, owner: nn.Module) -> Declaration:
    """Return a parameter's declaration. One of an ordinary torch layer keeps its initial values."""
    declared = getattr(value, "declaration", None)
    if declared and getattr(value, "has_own_values", False):
        initial = value.detach().clone()
        declared = declared._replace(initializer=lambda new, _: new.copy_(initial))
    if not declared:
        role: Role = "matrix" if value.ndim == 2 else "vector"
        role, initial = "embedding" if isinstance(owner, nn.Embedding) else role, value.detach()
        declared = Declaration(tuple(value.shape), role, lambda new, _: new.copy_(initial))
    return declared._replace(dtype=value.dtype, requires_grad=value.requires_grad)


def keep_own_values(part: nn.Module) -> None:
    """Let the values that a plug-in has given to declared parameters be their initial ones."""
    for name, value in part.named_parameters():
        if value.is_meta or not hasattr(value, "declaration"):
            continue
        if not value.view(-1)[0].isnan():
            vars(value)["has_own_values"] = True
        elif value._version > 1:
            raise InputError(f"The plug-in changes {name}, which has no values yet. Set them all.")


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

"""Parameters that say what they are for and how they start, but hold no values yet."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lmp.models.base import Role

VOCAB_MULTIPLE = 64

Start = Callable[[Tensor, torch.Generator], Tensor]
"""Fills a tensor with initial values."""


class Declaration(NamedTuple):
    size: tuple[int, ...]
    role: Role
    start: Start


def parameter(role: Role, start: Start, *size: int) -> nn.Parameter:
    value = nn.Parameter(torch.empty(size))
    value.declaration = Declaration(size, role, start)  # type: ignore[attr-defined]
    return value


def table(role: Role, start: Start, vocab_size: int, width: int) -> nn.Parameter:
    """A row for each token, and then rows of zeros up to a size that multiplies well."""

    def padded(value: Tensor, generator: torch.Generator) -> Tensor:
        start(value, generator)[vocab_size:] = 0
        return value

    return parameter(role, padded, table_rows(vocab_size), width)


def table_rows(vocab_size: int) -> int:
    return -(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def constant(number: float) -> Start:
    return lambda value, _: value.fill_(number)


def normal(std: float) -> Start:
    return lambda value, generator: value.normal_(0, std, generator=generator)


def uniform(low: float, high: float) -> Start:
    return lambda value, generator: value.uniform_(low, high, generator=generator)


def sinusoids(length: int, width: int, base: float) -> Tensor:
    """A sine and a cosine of each position, at rates that fall from 1 to 1 / `base`."""
    angles = torch.arange(length)[:, None] / base ** (torch.arange(0, width, 2) / width)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)[:, :width]

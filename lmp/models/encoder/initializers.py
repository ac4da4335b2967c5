"""These initializers make an encoder's first heads attend to each token's neighbours.

From random weights, a masked model predicts by token frequency alone for millions of tokens, until
it discovers which positions are adjacent. Here the first features of the position embedding are
sinusoids ("waves"), and a head's queries are its keys rotated by the phase of one or two positions.
Only the initial values are special, so the architecture stays the standard one.
"""

import torch
from torch import Tensor

from lmp.models.parameters import Initializer, normal

TOKEN_STD = 0.15
_AMPLITUDE = 3 * TOKEN_STD
_MOST_WAVES = 16
_FASTEST, _SLOWEST = 2.5, 0.02  # radians per position
_OFFSETS = (-1, 1, -2, 2)
_SHARPNESS, _NOISE = 1.2, 0.3


def wave_count(*widths: int) -> int:
    """Return how many waves fit in heads and embeddings of these widths, at two features each."""
    return min(_MOST_WAVES, *(width // 2 for width in widths))


def _frequencies(waves: int) -> Tensor:
    return _FASTEST * (_SLOWEST / _FASTEST) ** torch.linspace(0, 1, waves)


def positions(waves: int) -> Initializer:
    def initialize(value: Tensor, generator: torch.Generator) -> Tensor:
        angles = torch.arange(len(value))[:, None] * _frequencies(waves)
        value.zero_()[:, : 2 * waves] = _AMPLITUDE * torch.cat((angles.cos(), angles.sin()), 1)
        return value

    return initialize


def projection(waves: int) -> Initializer:
    """Return an initializer for the embeddings' projection that passes the waves on unchanged."""

    def initialize(value: Tensor, generator: torch.Generator) -> Tensor:
        normal(value.shape[1] ** -0.5)(value, generator)[:, : 2 * waves] = 0
        value[: 2 * waves] = torch.eye(2 * waves, value.shape[1])
        return value

    return initialize


def qkv(waves: int, heads: int, layer: int) -> Initializer:
    def initialize(value: Tensor, generator: torch.Generator) -> Tensor:
        width, size = value.shape[1], 2 * waves
        queries, keys, _ = normal(width**-0.5)(value, generator).view(3, heads, -1, width)
        for head in range(min(heads, len(_OFFSETS))):
            phases = _OFFSETS[(layer * heads + head) % len(_OFFSETS)] * _frequencies(waves)
            cos, sin = phases.cos().diag(), phases.sin().diag()
            rotation = torch.cat((torch.cat((cos, -sin), 1), torch.cat((sin, cos), 1)))
            for side, matrix in ((queries, rotation), (keys, torch.eye(size))):
                side[head].mul_(_NOISE)[:size, :size] += _SHARPNESS * matrix
        return value

    return initialize

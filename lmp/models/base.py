"""What the rest of the package may assume about any model."""

from typing import Any, Literal, Protocol

from torch import Tensor

Role = Literal["matrix", "embedding", "head", "vector"]
"""What a parameter is for, which decides how it is optimised. A "matrix" is inside a block."""

IGNORED = -100
"""A target that adds nothing to the loss."""


class DecodingState(Protocol):
    def reorder(self, rows: Tensor) -> None:
        """Keep the given rows, in that order. A row may be repeated or left out."""


class Decoder(Protocol):
    def start(self, padding: Tensor, capacity: int) -> DecodingState:
        """Make room for `capacity` positions a row, of which the first `padding[row]` are blank."""

    def step(self, ids: Tensor, state: Any) -> Tensor:
        """Read `ids[rows, positions]` and return the fp32 logits of each row's next token."""

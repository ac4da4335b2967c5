"""Two names that models share with the rest of the package."""

from typing import Literal

Role = Literal["matrix", "embedding", "head", "vector"]
"""What a parameter is for, which decides how it is optimised. A "matrix" is inside a block."""

IGNORED = -100
"""A target that adds nothing to the loss."""

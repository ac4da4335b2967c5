"""Run parts of the optimizers as kernels: Muon's orthogonalization, and a table's update."""

import torch
from torch import Tensor

from lmp.kernels import available
from lmp.kernels.calls import PANEL, PRECISIONS, call, multiplies_fast


def can_orthogonalize(stack: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `orthogonalize` supports these arguments on this machine."""
    return (
        stack.is_cpu
        and stack.dtype == torch.float32
        and stack.ndim == 3
        and stack.shape[1] % PANEL == stack.shape[2] % PANEL == 0
        and dtype in PRECISIONS
        and available(PRECISIONS[dtype])
        and multiplies_fast(dtype)
    )


def orthogonalize(
    stack: Tensor, dtype: torch.dtype, coefficients: tuple[float, float, float], iterations: int
) -> Tensor:
    """Divide each matrix by its norm, then repeat x = (a + b x xᵀ + c (x xᵀ)²) x in `dtype`.

    The stack and the result are in fp32.
    """
    if not can_orthogonalize(stack, dtype):
        raise ValueError(f"There is no kernel for a stack of {tuple(stack.shape)} in {dtype}")
    out = stack.new_empty(stack.shape)
    given = stack.contiguous(), *stack.shape, *map(float, coefficients), iterations
    call("orthogonalize", dtype, out, *given)
    return out


def row_rmsprop(
    weight: Tensor,
    variance: Tensor,
    gradient: Tensor,
    dtype: torch.dtype,
    lr: float,
    beta: float,
    eps: float,
) -> None:
    """Update the rows of a table that its sparse `gradient` has. `variance` is decayed already."""
    rows, values = gradient.indices()[0], gradient.values()
    numbers = map(float, (lr, 1 - beta, eps))
    call("row_rmsprop", dtype, weight, variance, values, rows, *values.shape, *numbers)

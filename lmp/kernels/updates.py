"""Run Muon's Newton-Schulz iteration as one kernel."""

import torch
from torch import Tensor

from lmp.kernels import available
from lmp.kernels.calls import PANEL, PRECISIONS, call, multiplies_fast


def applies(stack: Tensor, dtype: torch.dtype) -> bool:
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
    if not applies(stack, dtype):
        raise ValueError(f"There is no kernel for a stack of {tuple(stack.shape)} in {dtype}")
    out = stack.new_empty(stack.shape)
    given = stack.contiguous(), *stack.shape, *map(float, coefficients), iterations
    call("orthogonalize", dtype, out, *given)
    return out

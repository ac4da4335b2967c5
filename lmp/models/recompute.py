"""This module does activation checkpointing.

Torch's own takes seconds to import the compiler, and on a Mac it draws other dropout masks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lmp.hardware import devices


def recomputed(function: Callable[..., Tensor], hidden: Tensor, *rest: Any) -> Tensor:
    """Call `function` without keeping its activations, and recompute them in the backward pass."""
    if not torch.is_grad_enabled():
        return function(hidden, *rest)
    if torch.compiler.is_compiling():
        return checkpoint(function, hidden, *rest, use_reentrant=False)

    device, random_state = hidden.device, devices.random_state(hidden.device)
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    forgotten = 0
    found: dict[int, Tensor] = {}

    def forget(_: Tensor) -> int:
        nonlocal forgotten
        forgotten += 1
        return forgotten - 1

    def note(tensor: Tensor) -> None:
        found[len(found)] = tensor.detach()

    def recall(index: int) -> Tensor:
        if index not in found:
            found.clear()
            with (
                devices.random_state_of(device, random_state),
                torch.enable_grad(),
                torch.autocast(device.type, *autocast),
                saved_tensors_hooks(note, lambda _: hidden),
            ):
                function(hidden, *rest)
        return found.pop(index)

    with saved_tensors_hooks(forget, recall):
        return function(hidden, *rest)

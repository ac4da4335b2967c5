"""This module does activation checkpointing, since torch's takes seconds to import the compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Tensor], hidden: Tensor, *rest: Any) -> Tensor:
    """Call `function` without keeping its activations, and recompute them in the backward pass."""
    if not torch.is_grad_enabled():
        return function(hidden, *rest)
    if torch.compiler.is_compiling() or not hidden.is_cpu:
        return checkpoint(function, hidden, *rest, use_reentrant=False)

    random_state = torch.get_rng_state()
    autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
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
                torch.random.fork_rng(devices=[], device_type="cpu"),
                torch.enable_grad(),
                torch.autocast("cpu", *autocast),
                saved_tensors_hooks(note, lambda _: hidden),
            ):
                torch.set_rng_state(random_state)
                function(hidden, *rest)
        return found.pop(index)

    with saved_tensors_hooks(forget, recall):
        return function(hidden, *rest)

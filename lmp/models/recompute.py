"""Trade time for memory, by computing a block's activations again in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lmp.hardware import devices


def recomputed(function: Callable[..., Tensor], hidden: Tensor, *rest: Any, **named: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return function(hidden, *rest, **named)
    options: dict[str, Any] = {}
    if hidden.device.type not in ("cpu", "cuda"):  # There, torch would draw other dropout masks.
        same_masks = devices.random_state_of(hidden.device, devices.random_state(hidden.device))
        options["context_fn"] = lambda: (nullcontext(), same_masks)
    return checkpoint(partial(function, **named), hidden, *rest, use_reentrant=False, **options)

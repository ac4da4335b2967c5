"""`ddp`: every process has the whole model, and a part of each batch."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lmp.distributed.strategy import Distributed


class Ddp(Distributed):
    def begin_micro_batch(self, *, last: bool) -> None:
        self.forward.require_backward_grad_sync = last

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        return map_in_shares(function, stack)

    def _compile(self) -> None:
        # Each block is a graph of its own already. Dynamo would cut it again at DDP's buckets.
        import_module("torch._dynamo.config").optimize_ddp = False  # type: ignore[attr-defined]
        super()._compile()

    def _place(self) -> dict[str, Tensor]:
        parameters = super()._place()
        # Unless it looks for unused parameters, it regroups its buckets after the first step. That
        # changes the order of the additions, so a resumed run would not match an unbroken one.
        self.forward = DistributedDataParallel(
            self.objective,
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self.forward.broadcast_buffers = False  # As an argument, torch 2.13 warns of it.
        self.forward.register_comm_hook(None, _add_up)
        return parameters


def _add_up(_: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    """The losses are divided by global counts already, so their gradients are not averaged."""
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def map_in_shares(function: Callable[[Tensor], Tensor], stack: Tensor, group: Any = None) -> Tensor:
    """Apply `function` to a stack of matrices that every rank has, each computing a share."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    if len(ranks) == 1:
        return function(stack)
    shares = dict(zip(ranks, stack.split(math.ceil(len(stack) / len(ranks))), strict=False))
    if (own := shares.get(dist.get_rank())) is not None:
        own.copy_(function(own))
    for work in [dist.broadcast(s, rank, group, async_op=True) for rank, s in shares.items()]:
        work.wait()
    return stack

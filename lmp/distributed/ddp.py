"""`ddp`: every process has the whole model, and a part of each batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lmp.distributed.strategy import Distributed

_BUCKET_ELEMENTS = 2**22


class Ddp(Distributed):
    def reduce(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._gradients.wait()
        return super().reduce(sums)

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        return map_in_shares(function, stack)

    def _place(self) -> dict[str, Tensor]:
        parameters = super()._place()
        by_first_use = dict.fromkeys(chain(*self.objective.parameters_by_layer()))
        self._gradients = GradientSum(list(reversed(by_first_use)))
        return parameters

    def begin_micro_batch(self, *, last: bool) -> None:
        if last:
            self._gradients.overlap()


class GradientSum:
    """This all-reduces the replicas' gradients, one bucket at a time.

    Torch's DistributedDataParallel regroups its buckets after its first step. That changes the
    order of the additions, so a resumed run would not match an unbroken one. These never change.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Any = None) -> None:
        """`parameters` are in the order in which the backward pass is expected to finish them."""
        self._group = group
        self._buckets: list[list[Tensor]] = [[]]
        for parameter in parameters:
            if sum(map(Tensor.numel, self._buckets[-1])) >= _BUCKET_ELEMENTS:
                self._buckets.append([])
            self._buckets[-1].append(parameter)
            parameter.register_post_accumulate_grad_hook(self._finished)
        self._sent: list[Any] = []
        self._ready: set[Tensor] | None = None

    def overlap(self) -> None:
        """Mark the next backward pass as the last, so each bucket is sent once it is complete."""
        self._ready = set()

    def wait(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for work in self._sent:
            work.wait()
        self._sent, self._ready = [], None

    def _finished(self, parameter: Tensor) -> None:
        if self._ready is not None:
            self._ready.add(parameter)
            for bucket in self._buckets[len(self._sent) :]:
                if not self._ready.issuperset(bucket):
                    break
                self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        for parameter, piece in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            parameter.grad = piece.view_as(parameter)
        self._sent.append(dist.all_reduce(flat, group=self._group, async_op=True))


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

"""What all strategies of several processes have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lmp.distributed.layout import Layout, Rank
from lmp.distributed.strategy import Collate, Size, Strategy, Totals, Value, add_to
from lmp.errors import InputError
from lmp.hardware import devices


def part(items: Sequence[Value], number: int, parts: int) -> Sequence[Value]:
    """One of `parts` runs of `items`, whose lengths differ by one at most."""
    return items[len(items) * number // parts : len(items) * (number + 1) // parts]


class Distributed(Strategy):
    def __init__(self, rank: Rank, layout: Layout, hosts: Sequence[str], slow_group: Any) -> None:
        """`hosts` names the host of each rank. The group `slow_group` has no real time limit."""
        self.rank, self.local_rank, self.layout = rank.number, rank.local_number, layout
        self._hosts, self._slow_group = hosts, slow_group
        self._replica = rank.number % layout.replicas

    def count(
        self, examples: Sequence[Any], counts: Callable[[Sequence[Any]], dict[str, int]]
    ) -> dict[str, int]:
        own = counts(part(examples, self._replica, self.layout.replicas))
        totals = torch.tensor(list(own.values()))
        dist.all_reduce(totals)
        return dict(zip(own, (totals // self.layout.stages).tolist(), strict=True))

    def evaluate(self, examples: Sequence[Any], collate: Collate) -> Totals:
        totals: Totals = {}
        for sums in self._all_gather(self._evaluate_own(examples, collate)):
            add_to(totals, sums)
        return totals

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, Tensor], fetch: Callable[[str, Size], Tensor]) -> None:
        for name, shape in self.whole_shapes(tensors).items():
            value = torch.empty(shape, device=self.device)
            if self.is_main:
                value.copy_(fetch(name, shape))
            dist.broadcast(value, 0)
            if name in tensors:
                tensors[name].copy_(self._own_part(value))

    def broadcast(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box, 0, self._slow_group)
        return box[0]

    def by_host(self, value: Value) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for host, found in zip(self._hosts, self._all_gather(value), strict=True):
            values.setdefault(host, found)
        return values

    def all_reduce_max(self, number: int) -> int:
        # On the CPU, so that no process has to wait for its GPU.
        box = torch.tensor([number])
        dist.all_reduce(box, dist.ReduceOp.MAX)
        return int(box)

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1), group=self._slow_group)

    def _all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.processes
        dist.all_gather_object(values, value, self._slow_group)
        return values

    def _own_device(self, name: str) -> torch.device:
        if name == "cpu":
            return torch.device(name)
        if name != "cuda":
            raise InputError(
                f"Several processes cannot share {name}. Set train.device to cpu, or to cuda "
                "with CUDA_VISIBLE_DEVICES to choose the GPUs."
            )
        if not devices.is_present(f"cuda:{self.layout.local_processes - 1}"):
            raise InputError(
                f"Each of the {self.layout.local_processes} processes on {self._hosts[self.rank]} "
                f"needs a GPU of its own, and torch finds {torch.cuda.device_count()} there. "
                "Lower --nproc, or use --set train.device=cpu."
            )
        return torch.device("cuda", self.local_rank)

    def _compile(self) -> None:
        # In one graph, nothing could be sent until all of the backward pass was done.
        for block in self.module.backbone.units:
            block.compile(dynamic=self._dynamic)
        self.module.finish = torch.compile(self.module.finish, dynamic=self._dynamic)

    def _micro_batches(self, examples: Sequence[Any]) -> list[Sequence[Any]]:
        """As many on every process, since each takes part in collectives. None is a filler."""
        replicas = self.layout.replicas
        count = math.ceil(len(examples) / (replicas * self.micro_batch_size))
        own = part(examples, self._replica, replicas)
        return [part(own, number, count) or [None] for number in range(count)]

    def _evaluate_own(self, examples: Sequence[Any], collate: Collate) -> Totals:
        return super().evaluate(examples, collate)

    def _own_part(self, whole: Tensor) -> Tensor:
        return whole

    def _add_up(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        return dict(zip(sums, totals, strict=True))

    def _joint_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        """Of all processes' gradients, when no two processes name the same ones."""
        gradients = [p.grad for p in parameters if p.grad is not None]
        square = torch.zeros(1, device=self.device)
        if gradients:
            square += torch.stack(torch._foreach_norm(gradients)).square().sum()
        dist.all_reduce(square)
        return square.sqrt().squeeze()

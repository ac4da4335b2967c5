"""One process. The other strategies override what they do differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lmp.config.schema import TrainSettings, chosen
from lmp.distributed.layout import Layout
from lmp.hardware import devices

Batch = dict[str, Tensor]
Collate = Callable[[Sequence[Any]], Batch]
Size = tuple[int, ...]
Totals = dict[str, Any]
Value = TypeVar("Value")


def add_to(totals: Totals, more: Totals) -> None:
    """Add numbers to numbers, and lists to lists."""
    for key, value in more.items():
        totals.setdefault(key, type(value)())
        totals[key] += value


def _off_device(value: Tensor, rows: int) -> Any:
    return list(value[:rows].cpu().numpy().copy()) if value.ndim else value.item()


class Strategy:
    """Every process of a job must call the same methods in the same order."""

    rank = local_rank = 0
    layout = Layout()
    holds_whole_model = True

    @property
    def processes(self) -> int:
        return self.layout.processes

    @property
    def is_main(self) -> bool:
        """The leader makes every choice, and alone reads and writes the experiment folder."""
        return self.rank == 0

    # Computing

    def prepare(self, module: Any, settings: TrainSettings) -> None:
        """Take charge of a task's module, whose weights are loaded afterwards."""
        self.device = self._own_device(settings.device)
        devices.configure(self.device, settings.precision)
        self.precision = settings.precision
        self.micro_batch_size = chosen(settings.micro_batch_size)
        self.module = self._forward = module
        self._dynamic = None if module.ragged else False
        self.parameters = self._place()
        if settings.compile:
            self._compile()

    def count(
        self, examples: Sequence[Any], counts: Callable[[Sequence[Any]], dict[str, int]]
    ) -> dict[str, int]:
        """`counts` of all the examples, of which each process looks only at its own."""
        return counts(examples)

    def forward_backward(
        self, examples: Sequence[Any], collate: Collate, scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Find the gradient of the loss terms times their `scales`, and return the terms' sums."""
        self._forget_gradients()
        totals: dict[str, Tensor] = {}
        batches = self._micro_batches(examples)
        for number, rows in enumerate(batches, 1):
            self._begin_micro_batch(last=number == len(batches))
            with devices.autocast(self.device, self.precision):
                sums = self._forward(self._to_device(collate(rows)))
            torch.stack([sums[term] * scale for term, scale in scales.items()]).sum().backward()
            totals = {term: totals.get(term, 0) + sums[term].detach() for term in scales}
        return totals

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        return torch.stack(torch._foreach_norm(gradients)).norm()

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        """This process's part of `function` of whole matrices, from its part of their `rows`.

        `stack` may be overwritten.
        """
        return function(stack)

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Any], collate: Collate) -> Totals:
        """The module's sums over `examples`, and what it says of each one as lists of arrays."""
        totals: Totals = {}
        for rows in self._micro_batches(examples):
            with devices.autocast(self.device, self.precision):
                sums = self.module(self._to_device(collate(rows)))
            # As numbers: each tensor kept would stop glibc from reusing the freed logits before it.
            count = sum(row is not None for row in rows)
            add_to(totals, {key: _off_device(value, count) for key, value in sums.items()})
        return totals

    # Loading and saving. `tensors` is what this process holds of the weights, or of their like.

    def whole_shapes(self, tensors: Mapping[str, Tensor]) -> dict[str, Size]:
        """Of every tensor that any process has a part of."""
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def whole(self, tensors: Mapping[str, Tensor], name: str, shape: Size) -> Tensor:
        """One tensor, put together for the leader. What the others get has no meaning."""
        return tensors[name]

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, Tensor], fetch: Callable[[str, Size], Tensor]) -> None:
        """Set the tensors from whole values, which the leader alone fetches, one at a time."""
        for name, tensor in tensors.items():
            tensor.copy_(fetch(name, tuple(tensor.shape)))

    # Talking

    def broadcast(self, value: Value) -> Value:
        """The leader's value."""
        return value

    def run_on_main(self, choose: Callable[[], Value]) -> Value:
        """What `choose` returns, though only the leader calls it."""
        return self.broadcast(choose() if self.is_main else None)  # type: ignore[return-value]

    def by_host(self, value: Value) -> dict[str, Value]:
        """The value of each host's first process, by the host's name, in order."""
        return {"this host": value}

    def all_reduce_max(self, number: int) -> int:
        return number

    def barrier(self) -> None:
        """Return once every process has come this far, however long that takes."""

    def first_on_each_host(self, work: Callable[[], Value]) -> Value:
        """One process of each host does `work` and fills the cache, which serves the others."""
        if self.local_rank:
            self.barrier()
            return work()
        result = work()
        self.barrier()
        return result

    # The steps of the above that other strategies take differently

    def _own_device(self, name: str) -> torch.device:
        return torch.device(name)

    def _place(self) -> dict[str, Tensor]:
        """Put this process's part of the module on its device, and return what it updates."""
        return dict(self.module.to(self.device).backbone.named_parameters())

    def _compile(self) -> None:
        self._forward = torch.compile(self.module, dynamic=self._dynamic)

    def _forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _begin_micro_batch(self, *, last: bool) -> None:
        """Gradients are reduced after the last one only."""

    def _micro_batches(self, examples: Sequence[Any]) -> list[Sequence[Any]]:
        size = self.micro_batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _to_device(self, batch: Batch) -> Batch:
        if self.device.type == "cuda":
            # From pinned memory the host does not wait, and builds batches ahead of the GPU.
            return {k: v.pin_memory().to(self.device, non_blocking=True) for k, v in batch.items()}
        return {key: value.to(self.device) for key, value in batch.items()}

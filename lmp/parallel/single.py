"""One process. The other strategies override what they do differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lmp.config.schema import TrainSettings, chosen
from lmp.hardware import devices

Batch = dict[str, Tensor]
Collate = Callable[[Sequence[Any]], Batch]
Value = TypeVar("Value")


class Strategy:
    rank = 0
    processes = 1
    holds_whole_model = True

    def prepare(self, module: Any, settings: TrainSettings) -> None:
        """Take charge of a task's module, whose weights are loaded afterwards."""
        self.device = torch.device(settings.device)
        self.precision = settings.precision
        self.micro_batch_size = chosen(settings.micro_batch_size)
        self.module: nn.Module = module.to(self.device)
        self._forward = torch.compile(self.module, dynamic=False) if settings.compile else module
        self.parameters: dict[str, Tensor] = dict(module.backbone.named_parameters())

    def forward_backward(
        self, examples: Sequence[Any], collate: Collate, scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Find the gradient of the loss terms times their `scales`, and return the terms' sums."""
        for parameter in self.parameters.values():
            parameter.grad = None
        totals: dict[str, Tensor] = {}
        for rows in self._micro_batches(examples):
            with devices.autocast(self.device, self.precision):
                sums = self._forward(self._to_device(collate(rows)))
            torch.stack([sums[term] * scale for term, scale in scales.items()]).sum().backward()
            totals = {term: totals.get(term, 0) + sums[term].detach() for term in scales}
        return totals

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        return torch.stack(torch._foreach_norm(gradients)).norm()

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Any], collate: Collate) -> dict[str, float]:
        """All of the module's sums over `examples`."""
        parts = []
        for rows in self._micro_batches(examples):
            with devices.autocast(self.device, self.precision):
                parts.append(self.module(self._to_device(collate(rows))))
        return {key: sum(torch.stack([part[key] for part in parts]).tolist()) for key in parts[0]}

    def agree(self, value: Value) -> Value:
        """The first process's value."""
        return value

    def _micro_batches(self, examples: Sequence[Any]) -> list[Sequence[Any]]:
        size = self.micro_batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _to_device(self, batch: Batch) -> Batch:
        if self.device.type == "cuda":
            # From pinned memory the host does not wait, and builds batches ahead of the GPU.
            return {k: v.pin_memory().to(self.device, non_blocking=True) for k, v in batch.items()}
        return {key: value.to(self.device) for key, value in batch.items()}

"""Keep a pipeline full from one update to the next, as PipeDream-2BW does (Narayanan et al., 2021).

Time passes in ticks. In tick k, stage i of P runs micro-batch k - i forward and micro-batch
k - 2(P - 1) + i backward, and then hands on both results. An update is due when the first stage has
finished a batch. All the stages have then begun the next one, with the weights as they are before
that update. No message is under way between two ticks, so anything may happen there.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmp.distributed.strategy import Batch
from lmp.hardware import devices
from lmp.seeding import derive_seed

_DTYPES = [*devices.DTYPES.values()]
_MOST_AXES = 6
_Message = tuple[Any, Tensor, int]


@dataclass
class Work:
    """This is one batch, with the version of the weights that both its passes use."""

    micro_batches: Sequence[Batch]
    scales: Mapping[str, float]
    seed: int
    weights: dict[Tensor, nn.Parameter]
    """This maps each trained parameter to its stand-in, which collects the batch's gradient."""
    sums: dict[str, Tensor] = field(default_factory=dict)


class Stream:
    def __init__(self, stage: Any, number: int, ranks: Sequence[int], group: Any, device: Any):
        self._stage, self._number, self._ranks, self._group = stage, number, ranks, group
        self._device, self._delay = device, 2 * (len(ranks) - 1)
        self._places = [
            (module, name, value)
            for module in stage.modules()
            for name, value in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._tick = self._added = 0
        self.batches: deque[Work] = deque()
        self._waiting: deque[tuple[Work, int]] = deque()
        self._under_way: deque[tuple[Work, Tensor, Tensor]] = deque()
        self._input = self._gradient = torch.zeros(())

    def add(self, work: Work) -> None:
        self.batches.append(work)
        self._waiting += ((work, number) for number in range(len(work.micro_batches)))
        self._added += len(work.micro_batches)

    def finish_oldest(self) -> Work:
        """The stream must hold two batches."""
        end = self._added - len(self.batches[1].micro_batches) + self._delay
        while self._tick < end:
            output = self._forward() if self._tick >= self._number else None
            gradient = self._backward() if self._tick >= self._delay - self._number else None
            self._exchange(output, gradient)
            self._tick += 1
        return self.batches.popleft()

    def _forward(self) -> Tensor:
        work, number = self._waiting.popleft()
        devices.seed(self._device, derive_seed(work.seed, number))
        hidden = self._input.requires_grad_()
        with self._using(work):
            output = self._stage(hidden, **work.micro_batches[number])
        if self._stage.is_last:
            sums = dict(zip(self._stage.terms, output[0], strict=True))
            work.sums = {term: work.sums.get(term, 0) + sums[term].detach() for term in work.scales}
            output = torch.stack([sums[term] * scale for term, scale in work.scales.items()]).sum()
        self._under_way.append((work, hidden, output))
        return output.detach().contiguous()

    def _backward(self) -> Tensor | None:
        work, hidden, output = self._under_way.popleft()
        with self._using(work):  # A block may be computed again.
            output.backward(None if self._stage.is_last else self._gradient)
        return hidden.grad

    @contextmanager
    def _using(self, work: Work) -> Iterator[None]:
        for module, name, value in self._places:
            module._parameters[name] = work.weights.get(value, value)
        try:
            yield
        finally:
            for module, name, value in self._places:
                module._parameters[name] = value

    def _exchange(self, output: Tensor | None, gradient: Tensor | None) -> None:
        """A stage is first told the shape of its next input."""
        tick, number, is_first, is_last = (
            self._tick,
            self._number,
            not self._number,
            self._stage.is_last,
        )
        gets_input = not is_first and tick + 1 >= number
        header = torch.zeros(2 + _MOST_AXES, dtype=torch.long, device=self._device)
        shapes: list[_Message] = [(dist.irecv, header, -1)] * gets_input
        values: list[_Message] = []
        if output is not None and not is_last:
            facts = [_DTYPES.index(output.dtype), output.ndim, *output.shape, *[0] * _MOST_AXES]
            shapes.append((dist.isend, header.new_tensor(facts[: len(header)]), 1))
            values.append((dist.isend, output, 1))
        self._communicate(shapes)
        if gets_input:
            kind, axes, *sizes = header.tolist()
            self._input = torch.empty(sizes[:axes], dtype=_DTYPES[kind], device=self._device)
            values.append((dist.irecv, self._input, -1))
        if gradient is not None and not is_first:
            values.append((dist.isend, gradient.contiguous(), -1))
        if not is_last and tick + 1 >= self._delay - number:
            oldest = self._under_way[0][2]
            self._gradient = oldest.new_empty(oldest.shape)
            values.append((dist.irecv, self._gradient, 1))
        self._communicate(values)

    def _communicate(self, messages: Sequence[_Message]) -> None:
        """Each message goes to or comes from the stage that is so many further on."""
        operations = [
            dist.P2POp(how, value, self._ranks[self._number + offset], self._group)
            for how, value, offset in messages
        ]
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()

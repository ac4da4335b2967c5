"""`ddp`: every process has the whole model, and a part of each batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lmp.parallel.distributed import Distributed
from lmp.parallel.replicas import GradientSum, map_in_shares
from lmp.parallel.single import Collate


class Replicated(Distributed):
    def forward_backward(
        self, examples: Sequence[Any], collate: Collate, scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        sums = super().forward_backward(examples, collate, scales)
        self._gradients.wait()
        return self._add_up(sums)

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        return map_in_shares(function, stack)

    def _place(self) -> dict[str, Tensor]:
        parameters = super()._place()
        by_first_use = dict.fromkeys(p for used in self.module.parameters_by_layer() for p in used)
        self._gradients = GradientSum(list(reversed(by_first_use)))
        return parameters

    def _begin_micro_batch(self, *, last: bool) -> None:
        if last:
            self._gradients.overlap()

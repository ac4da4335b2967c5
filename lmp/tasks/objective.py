"""A backbone with its losses, in one module, so that wrappers and compilers see them all."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

Batch = dict[str, Tensor]


class Objective(nn.Module):
    ragged: ClassVar[bool] = True
    """Whether its batches differ in shape."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Each loss term summed over the batch, and whatever else the scores need.

        That is more sums or, outside a pipeline and training, tensors with an entry for each row.
        """

    @abstractmethod
    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """In the order of use. A tied table appears twice."""


class LayeredObjective(Objective):
    """`embed`, then `through` each of `blocks`, then `finish`. A pipeline cuts between those."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        hidden = self.embed(batch)
        for block in self.blocks:
            hidden = self.through(block, hidden, batch)
        return self.finish(hidden, batch)

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor: ...

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.backbone.blocks

    def through(self, block: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
        return block(hidden)

    @abstractmethod
    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]: ...

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """What `embed`, each block and `finish` use."""
        before, after = self.backbone.outer_parameters()
        return [before, *([*block.parameters()] for block in self.blocks), after]


class EncoderObjective(LayeredObjective):
    def embed(self, batch: Batch) -> Tensor:
        return self.backbone.embed(batch["inputs"], batch["segments"])

    def through(self, block: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
        return block(hidden, batch["lengths"])

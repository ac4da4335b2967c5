"""What the loop and the strategies may assume about any task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from lmp.config.schema import Settings
from lmp.data.dataset import Streams
from lmp.data.tokenizers import Tokenizer

Batch = dict[str, Tensor]
Sums = Mapping[str, float]
Example = TypeVar("Example")


class Objective(nn.Module):
    """A backbone with its losses, in one module, so that wrappers and compilers see them all.

    It is `embed`, then `blocks`, then `finish`: FSDP2 shards each block, and a pipeline cuts
    between them.
    """

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        hidden = self.embed(batch)
        for block in self.blocks:
            hidden = block(hidden)
        return self.finish(hidden, batch)

    def embed(self, batch: Batch) -> Tensor:
        return self.backbone.embed(batch["inputs"])

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.backbone.blocks

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        return self.sums(self.backbone.finish(hidden), batch)

    @abstractmethod
    def sums(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Each loss term, and whatever else the scores need, summed over the batch."""

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """What `embed`, each block and `finish` use. A tied table appears twice."""
        before, after = self.backbone.outer_parameters()
        return [before, *([*block.parameters()] for block in self.blocks), after]


class Task(ABC, Generic[Example]):
    """Examples are cheap descriptions, so that a rank makes tensors of its own rows alone."""

    module: Objective

    def __init__(self, settings: Settings, tokenizer: Tokenizer, streams: Streams) -> None:
        self.settings, self.tokenizer, self.streams = settings, tokenizer, streams

    @abstractmethod
    def examples(self, step: int) -> Sequence[Example]:
        """The global batch of a step: a pure function of the seed and the step."""

    @abstractmethod
    def counts(self, examples: Sequence[Example]) -> dict[str, int]:
        """What each loss term is divided by."""

    @abstractmethod
    def tokens(self, examples: Sequence[Example]) -> int: ...

    @abstractmethod
    def collate(self, examples: Sequence[Example | None]) -> Batch:
        """One row for each example. None gives a filler that adds nothing to any sum."""

    @abstractmethod
    def validation(self) -> Mapping[str, Sequence[Example]]:
        """The examples to score, for each validation set."""

    @abstractmethod
    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        """The joint scores of some validation sets, from the sums of each."""

    @abstractmethod
    def sample(self) -> str:
        """Something for people to read that shows what the model can do."""

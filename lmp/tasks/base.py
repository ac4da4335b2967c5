"""What the loop and the strategies may assume about any task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.data.tokenizers import Tokenizer
from lmp.tasks.objective import Batch, Objective

Sums = Mapping[str, Any]
"""Numbers that are totals over a validation set, and lists with an entry for each example."""
Example = TypeVar("Example")


def as_batch(arrays: Mapping[str, np.ndarray]) -> Batch:
    return {key: torch.from_numpy(value) for key, value in arrays.items()}


def total(sums: Mapping[str, Sums], key: str) -> Any:
    """Over all the sets."""
    first, *rest = (part[key] for part in sums.values())
    return sum(rest, first)


class Task(ABC, Generic[Example]):
    """Examples are cheap descriptions, so that a rank makes tensors of its own rows alone.

    `data` may lack a training part, if the task is only to score.
    """

    module: Objective
    weights: Mapping[str, float] = {}
    """Of the loss terms that do not count once."""
    writes: ClassVar[bool] = False
    """Whether its scores need `write`."""
    length_step = 1
    """Rows are padded to a multiple of this, where each new shape has a cost."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, data: Any, backbone: Any) -> None:
        self.settings, self.tokenizer, self.data = settings, tokenizer, data
        self.context = chosen(settings.model.context)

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
    def scores(self, sums: Mapping[str, Sums]) -> dict[str, Any]:
        """The joint scores of some validation sets, from the sums of each."""

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Of a parameter that no earlier model gives."""
        return self.module.backbone.initial_value(name, self.settings.train.seed)

    def measures(self, step: int) -> dict[str, float]:
        """What else is worth logging of that step's batch."""
        return {}

    def write(self, model: Any) -> Mapping[str, Sums]:
        """More for each validation set, made by a whole model that writes text."""
        raise NotImplementedError

    def sample(self, model: Any | None) -> str | None:
        """Something for people to read. There is no `model` if this process has only a part."""
        return None

    def room(self, longest: int) -> int:
        return min(self.context, -(-longest // self.length_step) * self.length_step)

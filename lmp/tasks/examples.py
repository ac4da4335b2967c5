"""What tasks share whose rows are the user's own examples, and so of many lengths."""

import math
from functools import cached_property

import numpy as np

from lmp.data.batching import Batches, padding_share
from lmp.data.order import picked
from lmp.tasks.base import Example, Task


class ExampleTask(Task[Example]):
    @cached_property
    def _lengths(self) -> np.ndarray:
        return self.data.lengths

    @cached_property
    def batches(self) -> Batches:
        train = self.settings.train
        sizes = train.batch_size, train.batch_tokens
        return Batches(self._lengths, self.settings.task, *sizes, train.seed)

    def examples(self, step: int) -> list[Example]:
        return [self.data.train[number] for number in self.batches[step]]

    def measures(self, step: int) -> dict[str, float]:
        return {"padding": padding_share(self._lengths[self.batches[step]])}

    def scored_numbers(self, count: int, tokens: int) -> np.ndarray:
        """Those of a validation set's examples that `train.eval_tokens` allows."""
        return picked(
            count, math.ceil(count * (self.settings.train.eval_tokens or tokens) / tokens)
        )

"""This is the interface that a task offers the training loop, `lmp eval` and `lmp generate`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lmp.data.order import picked
from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch, Collate, Strategy
from lmp.errors import InputError
from lmp.settings import Overrides, Settings
from lmp.tasks.examples import Batches, BatchingSettings, padding_share
from lmp.terminal import progress

BATCH_TOKENS = 4096
"""Outside training, a model reads about this many tokens at once."""

Sums = Mapping[str, Any]
"""These are totals over a validation set, and lists with an entry for each of its examples."""
Example = TypeVar("Example")


class Objective(nn.Module):
    """This module joins a model and its losses, so that wrappers and compilers see both."""

    ragged = True
    """If true, the batches differ in shape."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each loss term summed over the batch, and whatever else the scores need.

        Those extras are more sums or, outside a pipeline and training, tensors with an entry for
        each sequence.
        """

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """Return the parameters in the order of their use. A tied embedding appears twice."""
        return [list(self.parameters())]


class LayeredObjective(Objective):
    """This objective runs `embed`, `through` for each of `blocks`, and then `finish`.

    A pipeline can be split between any two of those steps.
    """

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        hidden = self.embed(batch)
        for block in self.blocks:
            hidden = self.through(block, hidden, batch)
        return self.finish(hidden, batch)

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor: ...

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.model.blocks

    def through(self, block: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
        return block(hidden)

    @abstractmethod
    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]: ...

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """Return the parameters of `embed`, of each block and of `finish`."""
        before, after = self.model.outer_parameters()
        return [before, *([*block.parameters()] for block in self.blocks), after]


class EncoderObjective(LayeredObjective):
    def embed(self, batch: Batch) -> Tensor:
        return self.model.embed(batch["inputs"], batch["segments"], batch["lengths"])

    def through(self, block: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
        return block(hidden, batch["lengths"])


@dataclass(frozen=True)
class EvalRequest:
    """This is what `lmp eval` was asked to score."""

    sources: list[str]
    """This is the DATA that was given. Without any, the run's validation data is meant."""
    overrides: Overrides
    load: Callable[[], Any]
    """This reads and tokenizes that data, as the validation part of the task's data."""


class Task(ABC, Generic[Example]):
    """A task defines the batches, the losses, the scores and the answers to prompts.

    Examples are cheap descriptions, so that each rank makes tensors only for its own part of a
    batch. For scoring, `data` may lack its training part. For generating, it is None.
    """

    objective_class: type[Objective]
    generates_for_scores = False
    """If true, the scores need the results of `generate_for_scores`."""
    length_multiple = 1
    """Sequences are padded to a multiple of this, where each new shape has a cost."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, data: Any, model: Any) -> None:
        self.settings, self.tokenizer, self.data, self.model = settings, tokenizer, data, model
        self.context, self.objective = settings.model.context, self.objective_class(model)

    # Training

    @abstractmethod
    def examples(self, step: int) -> Sequence[Example]:
        """Return the global batch of a step, as a pure function of the seed and the step."""

    @abstractmethod
    def counts(self, examples: Sequence[Example]) -> dict[str, int]:
        """Return what each loss term of these examples is divided by."""

    @abstractmethod
    def tokens(self, examples: Sequence[Example]) -> int:
        """Return how many tokens of the budget these examples use."""

    @abstractmethod
    def collate(self, examples: Sequence[Example | None]) -> Batch:
        """Make one sequence of each example. None gives a filler that adds nothing to any sum."""

    def coupled(
        self, micro_batches: Sequence[Batch], forward: Callable[[Batch], Batch], strategy: Strategy
    ) -> Sequence[Batch]:
        """If the loss ties the examples together, give each micro-batch what it needs of the rest.

        `forward` draws the same random numbers as the pass that follows.
        """
        return micro_batches

    def loss_weights(self) -> Mapping[str, float]:
        """Return the weights of the loss terms whose weight is not 1."""
        return self.model.loss_weights

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return the initial value of a parameter that is not loaded from an earlier model."""
        return self.model.initial_value(name, self.settings.train.seed)

    def inherits(self, name: str, parent: Settings) -> bool:
        """Say whether a parameter means the same here as in the model that the run starts from."""
        return True

    def batch_metrics(self, step: int) -> dict[str, float]:
        """Return any extra metrics to log about that step's batch."""
        return {}

    def positions(self, step: int) -> range:
        """Return the positions in the data order of a step's `train.batch_size` examples."""
        size = self.settings.train.batch_size or 0
        return range(step * size, (step + 1) * size)

    def padded_length(self, longest: int) -> int:
        return min(self.context, -(-longest // self.length_multiple) * self.length_multiple)

    # Scoring

    @property
    @abstractmethod
    def validation(self) -> Mapping[str, Sequence[Example]]:
        """These are the examples to score, for each validation set."""

    @abstractmethod
    def scores(self, sums: Mapping[str, Sums]) -> dict[str, Any]:
        """Return the joint scores of some validation sets, from the sums of each."""

    def generate_for_scores(self, model: Any) -> Mapping[str, Sums]:
        """Return the text that each validation set's scores need, from an unsharded model."""
        return {}

    def sample(self, model: Any | None) -> str | None:
        """Return a sample of the model's output to log. `model` is None if it is sharded."""
        return None

    def validation_sums(
        self, strategy: Strategy, collate: Collate, generated: Mapping[str, Sums]
    ) -> dict[str, Sums]:
        return {
            name: {**strategy.evaluate(examples, collate), **generated.get(name, {})}
            for name, examples in self.validation.items()
        }

    def score(self, request: EvalRequest) -> dict[str, Any]:
        """Return what `lmp eval` prints. A subclass takes its own options as keywords."""
        self.data, train, strategy = request.load(), self.settings.train, Strategy()
        train.device, train.precision = str(self.model.device), "fp32"
        train.compile, train.eval_tokens = False, 0
        train.micro_batch_size = max(1, BATCH_TOKENS // self.context)
        strategy.prepare(self.objective.eval(), train)
        generated, done = self.generate_for_scores(self.model), 0
        with progress("Scoring", count := sum(map(len, self.validation.values()))) as report:

            def collate(examples: Sequence[Example | None]) -> Batch:
                nonlocal done
                report(done := done + len(examples), f"{done / count:.0%}")
                return self.collate(examples)

            sums = self.validation_sums(strategy, collate, generated)
        return self.scores(sums) | each_set(
            {name: self.scores({name: sums[name]}) for name in sums}
        )

    # Generating

    def generate(self, prompts: list[str]) -> list[dict[str, Any]]:
        """Return a "prompt", "text" and "ids" for each prompt. A subclass may add options."""
        raise InputError(f"A model of --task {self.settings.task.kind} answers no prompts.")


class ExampleTask(Task[Example]):
    """In this kind of task, the sequences are the user's own examples and vary in length."""

    settings: Settings[BatchingSettings, Any]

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

    def batch_metrics(self, step: int) -> dict[str, float]:
        return {"padding": padding_share(self._lengths[self.batches[step]])}

    def scored_numbers(self, count: int, tokens: int) -> np.ndarray:
        """Return the indices of the validation examples that fit in `train.eval_tokens`."""
        allowed = self.settings.train.eval_tokens or tokens
        return picked(count, math.ceil(count * allowed / tokens))


def as_batch(arrays: Mapping[str, np.ndarray]) -> Batch:
    return {key: torch.from_numpy(value) for key, value in arrays.items()}


def total(sums: Mapping[str, Sums], key: str) -> Any:
    """Add up the values of `key` over all the validation sets. Lists are concatenated."""
    first, *rest = (part[key] for part in sums.values())
    return sum(rest, first)


def each_set(scores: dict[str, Any]) -> dict[str, Any]:
    """Return what `lmp eval` adds to the joint scores if there are several validation sets."""
    return {"sets": scores} if len(scores) > 1 else {}


def share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def no_effect(option: str, settings: Settings) -> InputError:
    return InputError(
        f"--{option.replace('_', '-')} has no effect on a model of --task {settings.task.kind} "
        f"--model {settings.model.kind}. Leave it out."
    )

"""The sizing rule turns a budget of tokens into a model, a batch and learning rates.

It does not depend on time or hardware. A task may override any part of it, and a model's spec gives
the parts that depend on the architecture. docs/performance.md says what the constants were fitted
to, and benchmarks/sweep.py tests them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from lmp.models.spec import ModelSpec, multiple, power_of_two
from lmp.settings import Draft
from lmp.tasks import rates

if TYPE_CHECKING:
    from lmp.data.dataset import Prepared

# However often a text is repeated, it teaches no more than this many epochs of new text would.
_MAX_USEFUL_EPOCHS = 16
_MIN_DEFAULT_STEPS = 50
LARGE_VOCABULARY = 2048
"""With fewer tokens than this, neither a sampled softmax nor a start from counts is chosen."""
BYTES_PER_TOKEN = 4
"""This is assumed while the vocabulary is being chosen."""


@dataclass(frozen=True)
class DataStats:
    """The sizing rule depends on these statistics of the data, as well as on the settings."""

    train_tokens: int
    valid_tokens: int
    vocab_size: int
    data: "Prepared | None" = None
    """Without the data, every sequence is taken to fill the context."""

    @classmethod
    def of(cls, data: "Prepared", vocab_size: int) -> Self:
        return cls(data.train_tokens, data.valid_tokens, vocab_size, data)

    @cached_property
    def lengths(self) -> np.ndarray | None:
        return self.data.lengths if self.data else None


class BatchShape(NamedTuple):
    tokens: float
    """An average batch has this many tokens of the corpus."""
    max_sequences: int
    max_length: int


class Sizing:
    """This fills in the settings that a draft lacks. By default it assumes running text."""

    scoring_cost = 1 / 3
    """Scoring a token takes this share of the time that training on it with a full softmax does."""
    lr_share = 1.0
    """From another task's model, the default learning rates are this share of the usual ones."""

    def __init__(self, draft: Draft, stats: DataStats, model_spec: ModelSpec) -> None:
        self.draft = draft
        self.stats = stats
        self.model_spec = model_spec

    @property
    def is_fresh_muon_run(self) -> bool:
        """The methods for a large vocabulary are measured, and so chosen, only for such runs."""
        return self.draft.optim.kind == "muon" and not self.draft.train.init_from

    def max_epochs(self) -> float:
        """A time budget never repeats the data more often than this."""
        return math.inf

    def fill(self) -> BatchShape:
        """This is the whole rule. Each step fills in only what the user has left open."""
        train = self.draft.train

        # 1. The budget, in tokens. Repeated text counts for less (Muennighoff et al., 2023).
        given = self.given_tokens()
        budget = given or self.default_tokens()
        useful = self.useful_tokens(budget)
        batch_tokens = self._step_tokens(train.steps) if train.steps else train.batch_tokens

        # 2. The model, with a parameter for so many useful tokens (Hoffmann et al., 2022).
        self.fill_model(useful)

        # 3. The batch, which grows with the square root of the budget.
        self.fill_batch(batch_tokens or self.batch_tokens(budget))
        shape = self.batch_shape()

        # 4. The steps that spend the budget.
        steps = math.ceil(budget / shape.tokens - 1e-9)
        train.fill(steps=max(steps, 1 if given else _MIN_DEFAULT_STEPS))
        epochs = train.steps * shape.tokens / self.stats.train_tokens

        # 5. The learning rates of rates.py, and weight decay and dropout against repeated text.
        if self.draft.lora.rank:
            share = self.lr_share * rates.share_for_repeats(self.recitals(epochs))
            self.draft.optim.fill(**rates.for_adapters(self.draft, share).settings())
        self.fill_optimizer(epochs)
        return shape

    def recitals(self, epochs: float) -> float:
        """Return how often the model learns to write each text. One that judges never does."""
        return 0

    def given_tokens(self) -> float | None:
        """Return the budget in tokens, whether it was given as steps, epochs or tokens."""
        train = self.draft.train
        if train.steps:
            return train.steps * self._step_tokens(train.steps)
        return train.epochs * self.stats.train_tokens if train.epochs else train.tokens

    def _step_tokens(self, steps: int) -> float:
        train = self.draft.train
        given = train.batch_size and train.batch_size * self.sequence_tokens()
        return given or train.batch_tokens or self.batch_tokens_for_steps(steps)

    def default_tokens(self) -> int:
        """Without a budget, take a few epochs of a small corpus, or a part of a large one."""
        corpus = self.stats.train_tokens
        return round(min(8 * corpus, 3e6 * (corpus / 1e6) ** 0.25))

    def useful_tokens(self, tokens: float) -> float:
        """Return how many new tokens a budget is worth, as each epoch adds less than the last."""
        corpus, most = self.stats.train_tokens, _MAX_USEFUL_EPOCHS - 1
        repeats = tokens / corpus - 1
        return tokens if repeats <= 0 else corpus * (1 - most * math.expm1(-repeats / most))

    def vocabulary_factor(self) -> int:
        """Return what to multiply the usual vocabulary size by, which is the one in `stats`."""
        return 1

    def max_vocab_size(self, tokens: float) -> int:
        """Return the largest vocabulary that can be learned from this many training tokens."""
        return power_of_two(4096 * (tokens / 2e6) ** 0.25, 1024, 32768)

    def ladder(self) -> Sequence[tuple[int, int]]:
        """Return the (layers, width) to choose from."""
        return self.model_spec.ladder

    def parameters(self, tokens: float) -> float:
        """Return how many parameters the blocks should have, for this many useful tokens."""
        return tokens / self.model_spec.tokens_per_parameter

    def fill_model(self, tokens: float) -> None:
        """Take the size on the ladder that is nearest to what this many useful tokens want."""
        model = self.draft.model
        spec = self.model_spec

        def misfit(size: tuple[int, int]) -> tuple[float, float]:
            count = spec.layer_size * (model.layers or size[0]) * (model.width or size[1]) ** 2
            off_given = _distance(size[0], model.layers) + _distance(size[1], model.width)
            off_budget = _distance(count, self.parameters(tokens))
            # Given a width or a depth, sizes of like proportions tie. The budget then decides.
            return round(off_budget + off_given, 9), off_budget

        layers, width = min(self.ladder(), key=misfit)
        context = spec.context(model, tokens)
        most = min(self.stats.train_tokens // 4, self.draft.train.batch_tokens or context)
        context = min(context, 2 ** int(math.log2(max(8, most))))
        model.fill(layers=layers, width=multiple(width, model.width_multiple()), context=context)
        self.fill_shape()

    def fill_shape(self) -> None:
        """Fill in what follows from the layers, the width and the context."""
        self.model_spec.fill_shape(self.draft.model)

    def batch_tokens(self, tokens: float) -> int:
        return power_of_two(4096 * (self.useful_tokens(tokens) / 6e6) ** 0.5, 512, 2**21)

    def batch_tokens_for_steps(self, steps: int) -> int:
        return power_of_two(2048 * (steps / 500) ** 0.5, 512, 2**19)

    def sequence_tokens(self) -> float:
        """Return how many tokens of the corpus an average sequence has."""
        return self.draft.model.context or 128

    def fill_batch(self, tokens: float) -> None:
        self.draft.train.fill(batch_size=max(1, int(tokens // self.draft.model.context)))

    def batch_shape(self) -> BatchShape:
        sequences = self.draft.train.batch_size or 0
        return BatchShape(sequences * self.sequence_tokens(), sequences, self.draft.model.context)

    def fill_optimizer(self, epochs: float) -> None:
        optim = self.draft.optim
        train = self.draft.train
        if optim.kind == "muon":
            # A short run needs less momentum, which averages over fewer steps.
            optim.fill(momentum=0.9 if train.steps < 1500 else 0.95, betas=[0.8, 0.99])
        else:
            optim.fill(momentum=0.9, betas=[0.9, 0.95])
        usual = rates.from_scratch(self.draft, self.model_spec, epochs).settings()
        optim.fill(**usual, sparse_tables=False)
        # The rule is for decoupled weight decay, and would erase what an earlier run has learned.
        decays = optim.kind in ("muon", "adamw") and not train.init_from
        decay = self.weight_decay(max(usual["lr"], optim.lr), train.steps, epochs)
        optim.fill(weight_decay=decay if decays else 0.0)
        self.draft.model.fill(dropout=self.dropout(epochs))

    def dropout(self, epochs: float) -> float:
        """Return a dropout rate that grows with the epochs, since repeated text is memorised."""
        return round(min(0.3, max(0.0, 0.05 * math.log2(epochs / 4))), 2)

    def weight_decay(self, lr: float, steps: int, epochs: float) -> float:
        """Return the weight decay whose timescale is the whole run, or at most 1.5 epochs.

        The timescale, over which weights forget an update, is 1 / (lr × decay) steps.
        """
        timescale = steps * min(1, 1.5 / epochs)
        return rates.rounded(min(0.5, 1 / (lr * timescale)))


def _distance(value: float, wanted: float | None) -> float:
    return abs(math.log(value / wanted)) if wanted else 0.0

"""What the sizing rules of all models share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from lmp.config.layers import Layer
from lmp.data.datasets import Prepared
from lmp.distributed.layout import Layout

# However often a text is repeated, it teaches no more than this many epochs of new text would.
_MOST_USEFUL_EPOCHS = 16


@dataclass(frozen=True)
class Facts:
    """What the choices depend on, beside the settings."""

    corpus_tokens: int
    valid_tokens: int
    vocab_size: int
    layout: Layout = field(default_factory=Layout)
    data: Prepared | None = None
    """Without it, every row is taken to be full."""

    @cached_property
    def lengths(self) -> np.ndarray | None:
        return self.data.lengths if self.data else None


class Load(NamedTuple):
    """How large the batches are."""

    tokens: float
    """Of the corpus, in an average batch."""
    rows: int
    row_tokens: int
    """These two are the most that a batch can have."""


class Rule(ABC):
    """Each method keeps what its layer gives. Unless one says otherwise, rows are running text."""

    # (layers, width). Narrow models win short budgets, since the head costs them less.
    ladder: ClassVar[Sequence[tuple[int, int]]] = (
        *[(1, 64), (2, 64), (3, 64), (4, 64), (3, 96), (4, 96), (4, 128), (6, 128), (5, 192)],
        *[(6, 256), (8, 320), (9, 384), (10, 512), (12, 640), (14, 768), (18, 1024), (22, 1280)],
        *[(26, 1536), (30, 2048)],
    )
    squares_per_layer = 13
    """A layer's weights, in units of width²."""
    scoring_cost = 1 / 3
    """Of a token, against training on it."""
    most_epochs = math.inf
    """That spare time is spent on."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    @abstractmethod
    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        """The rest of a model of that size, which will see so many useful tokens."""

    def default_tokens(self, given: Layer) -> int:
        """A short run: some epochs of a small corpus, and a slowly growing part of a large one."""
        corpus = self.facts.corpus_tokens
        return round(min(8 * corpus, 3e6 * (corpus / 1e6) ** 0.25))

    def useful_tokens(self, tokens: float) -> float:
        """How many new tokens a budget is worth, as each repetition adds less than the last."""
        corpus, most = self.facts.corpus_tokens, _MOST_USEFUL_EPOCHS - 1
        repeats = tokens / corpus - 1
        return tokens if repeats <= 0 else corpus * (1 - most * math.expm1(-repeats / most))

    def vocabulary(self, tokens: float) -> int:
        """The most pieces that so many training tokens can teach."""
        return power_of_two(4096 * (tokens / 2e6) ** 0.25, 1024, 32768)

    def weights(self, tokens: float) -> float:
        """How many the blocks should have, for so many useful tokens."""
        return tokens / 16

    def model(self, given: Layer, tokens: float) -> Layer:
        layers, width = given.get("model.layers"), given.get("model.width")
        tokens = self.useful_tokens(tokens)

        def misfit(rung: tuple[int, int]) -> float:
            weights = self.squares_per_layer * (layers or rung[0]) * (width or rung[1]) ** 2
            off_given = _distance(rung[0], layers) + _distance(rung[1], width)
            return _distance(weights, self.weights(tokens)) + off_given

        rung = min(self.ladder, key=misfit)
        unit = 2 * given.get("model.heads", 1) * given.get("model.cells", 1)
        layers, width = layers or rung[0], width or multiple(rung[1], unit)
        size = {"model.layers": layers, "model.width": width}
        return size | self.shape(given, layers, width, tokens) | given

    def context(self, given: Layer, wanted: int) -> int:
        most = min(self.facts.corpus_tokens // 4, given.get("train.batch_tokens", wanted))
        return given.get("model.context") or min(wanted, 2 ** int(math.log2(max(8, most))))

    def batch_tokens(self, tokens: float) -> int:
        return power_of_two(4096 * (self.useful_tokens(tokens) / 6e6) ** 0.5, 512, 2**21)

    def batch_tokens_for_steps(self, steps: int) -> int:
        return power_of_two(2048 * (steps / 500) ** 0.5, 512, 2**19)

    def row_tokens(self, layer: Layer) -> float:
        """Of the corpus, in an average row."""
        return layer.get("model.context", 128)

    def batch(self, layer: Layer, tokens: float) -> Layer:
        """The settings for batches of about so many tokens."""
        return {"train.batch_size": max(1, int(tokens // layer["model.context"]))} | layer

    def load(self, layer: Layer) -> Load:
        rows = layer["train.batch_size"]
        return Load(rows * self.row_tokens(layer), rows, layer["model.context"])

    def optimisation(self, layer: Layer, epochs: float) -> Layer:
        kind, steps = layer.get("optim.kind", "muon"), layer["train.steps"]
        choice = self.rates(kind, layer["model.width"], steps)
        # The rule is for decay that is apart from the gradient, and would erase earlier training.
        decays = kind in ("muon", "adamw") and "train.init_from" not in layer
        lr = max(choice["optim.lr"], layer.get("optim.lr", 0))
        decay = self.weight_decay(lr, steps, epochs) if decays else 0.0
        return choice | {"optim.weight_decay": decay, "model.dropout": self.dropout(epochs)} | layer

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        """Of matrices, embeddings, heads and vectors."""
        narrowness = math.sqrt(min(1, 256 / width))
        small = 0.008 * narrowness
        return 0.03 if width <= 128 else 0.02, 0.2 * narrowness, small, small

    def rates(self, kind: str, width: int, steps: int) -> Layer:
        keys = [f"optim.{role}_lr_scale" for role in ("embedding", "head", "vector")]
        if kind != "muon":
            lr = 0.3 if kind == "sgd" else min(3e-3, 0.5 / width)
            return {"optim.lr": rounded(lr), "optim.momentum": 0.9, **dict.fromkeys(keys, 1.0)}
        lr, *others = self.muon_rates(width)
        return {
            "optim.lr": rounded(lr),
            **{key: rounded(rate / lr) for key, rate in zip(keys, others, strict=True)},
            # A short run has no time for a long memory.
            "optim.momentum": 0.9 if steps < 1500 else 0.95,
            "optim.betas": [0.8, 0.99],
        }

    def warmup_steps(self, kind: str, steps: int) -> int:
        """Muon needs few, since its steps have a bounded size from the start."""
        return min(steps // 100, 200) if kind == "muon" else min(steps // 20, 2000)

    def dropout(self, epochs: float) -> float:
        """Text seen again and again is memorised, unless something stands in the way."""
        return round(min(0.3, max(0.0, 0.05 * math.log2(epochs / 4))), 2)

    def weight_decay(self, lr: float, steps: int, epochs: float) -> float:
        """Weights forget in 1 / (lr × decay) steps: the whole run, or at most 1.5 epochs."""
        memory = steps * min(1, 1.5 / epochs)
        return rounded(min(0.5, 1 / (lr * memory)))


def usual_head_width(width: int) -> int:
    return 128 if width >= 1024 else 64 if width % 64 == 0 and width > 128 else 32


def dividing_heads(width: int, head_width: int) -> int:
    """The most heads of at least that width, and of an even one, that `width` divides into."""
    counts = range(max(1, width // head_width), 0, -1)
    return next((count for count in counts if width % (2 * count) == 0), 1)


def multiple(value: float, unit: int) -> int:
    return unit * max(1, round(value / unit))


def power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _distance(value: float, wanted: float | None) -> float:
    return abs(math.log(value / wanted)) if wanted else 0.0

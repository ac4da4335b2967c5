"""A `ModelSpec` tells the rest of lmp a model's settings, its network and how to size it."""

import math
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, Generic

from typing_extensions import TypeVar

from lmp.errors import InputError
from lmp.settings import AboveZero, Draft, ModelSettings, Positive, automatic

Own = TypeVar("Own", bound=ModelSettings, default=ModelSettings)


class Lazy:
    """This class attribute imports "module:name" when it is read, so a spec needs no torch."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return resolve_name(self._name)


class ModelSpec(Generic[Own]):
    """Only `network` must be given. The defaults of the rest suit a causal Transformer."""

    network: Any
    """This `Network` class is the model."""
    settings: type[ModelSettings] = ModelSettings
    format: Any = None
    """This `Format` class exports and imports the model, if transformers has an equivalent."""
    compiles_well = False
    """If true, `torch.compile` speeds the model up enough to be the default of long runs."""
    takes_adapters = False
    """If true, the model can be trained with LoRA."""
    needs_parent = False
    """If true, the model cannot be trained from scratch."""
    imported_context = 1024
    """A run that starts from a published model has at most this context, unless it is given."""

    ladder: Sequence[tuple[int, int]] = (
        *[(1, 64), (2, 64), (3, 64), (4, 64), (3, 96), (4, 96), (4, 128), (6, 128), (5, 192)],
        *[(6, 256), (8, 320), (9, 384), (10, 512), (12, 640), (14, 768), (18, 1024), (22, 1280)],
        *[(26, 1536), (30, 2048)],
    )
    """The sizing rule picks one of these (layers, width). Narrow models win short budgets, since
    their output head costs less."""
    layer_size = 13
    """A layer has about this many times width² parameters."""
    tokens_per_parameter = 16

    def set_defaults(self, draft: Draft[Any, Own]) -> None:
        """Fill in the defaults that differ from the declared ones."""

    def context(self, model: Own, tokens: float) -> int:
        """Return the context length that suits training on this many tokens."""
        return power_of_two(128 * (tokens / 3.3e6) ** (1 / 3), 64, 2048)

    def longest_context(self, model: Own) -> int:
        """Return the most that the context is raised to, unasked, for long examples."""
        return 4096

    def fill_shape(self, model: Own) -> None:
        """Fill in the model's own automatic settings, now that it has layers, width and context."""

    def can_start_from_counts(self, model: Own) -> bool:
        """Say whether the tables suit a start from counts.

        An untrained causal model's logits must be `head` times the normalised `embedding`. An
        encoder-decoder's head must be tied to its `embedding`.
        """
        return False

    def narrow_feed_forward(self, model: Own) -> None:
        """Choose a narrower feed-forward layer than usual, if the model has one."""

    def muon_rates(self, width: int) -> tuple[float, float, float, float] | None:
        """Return the `Rates` under Muon, if those of a causal Transformer do not suit."""
        return None

    def warmup_steps(self, optimizer: str, steps: int) -> int:
        """Return the warmup's length. Muon needs little, since its updates are bounded in size."""
        return min(steps // 100, 200) if optimizer == "muon" else min(steps // 20, 2000)


# Several models take these settings.


class AttentionSettings(ModelSettings):
    heads: Positive = automatic()
    """Attention has this many heads."""
    ffn_width: Positive = automatic()
    """The feed-forward layer has this many hidden features."""
    norm_eps: AboveZero = 1e-6
    """Each norm adds this to the variance."""

    def width_multiple(self) -> int:
        return 2 * (self.heads or 1)

    def check(self) -> None:
        if self.width and self.heads and self.width % (2 * self.heads):
            raise InputError(
                f"model.width ({self.width}) must be a multiple of twice model.heads "
                f"({self.heads}). Only a causal model can have a model.head_width of its own."
            )


class TyingSettings(ModelSettings):
    tied: bool = True
    """The embedding also serves as the output head."""


class EmbeddingSettings(ModelSettings):
    embedding_width: Positive = automatic()
    """The embeddings have this many features, by default `width`, and are projected to `width`.
    For an encoder of the family `bert`, it must equal `width`."""


def usual_head_width(width: int) -> int:
    return 128 if width >= 1024 else 64 if width % 64 == 0 and width > 128 else 32


def dividing_heads(width: int, head_width: int) -> int:
    """Return the most heads that split `width` into even widths of at least `head_width`."""
    counts = range(max(1, width // head_width), 0, -1)
    return next((count for count in counts if width % (2 * count) == 0), 1)


def multiple(value: float, unit: int) -> int:
    return unit * max(1, round(value / unit))


def power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))

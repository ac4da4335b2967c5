"""Make a Transformer whose attention or feed-forward layer is a plug-in's."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from lmp.errors import InputError
from lmp.models.base import LanguageModel, Prefixes
from lmp.models.parameters import keep_own_values
from lmp.models.transformer import TransformerSettings
from lmp.models.transformer.model import Attention, Block, FeedForward, Rope, Transformer
from lmp.models.wrapped import sees_too_much
from lmp.settings import Settings

_MOST_PROBED_TOKENS, _PROBE_VOCABULARY = 1024, 16


class Variant(Transformer):
    attention: ClassVar[type[Attention]]
    feed_forward: ClassVar[Any]
    gathers_in_16_bits = False
    _suits_cache: ClassVar[bool | None] = None

    def __init__(self, settings: Settings[Any, TransformerSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        if self._suits_cache is None:
            try:
                self._probe(settings)
            except (RuntimeError, TypeError) as error:
                type(self)._suits_cache = None
                raise InputError(
                    f"The plug-in's layer fails on a first batch: {error}. docs/plugins.md shows "
                    "the arguments and shapes of each method."
                ) from error

    @classmethod
    def new_block(cls, model: TransformerSettings, rope: Rope) -> Block:
        block = Block(model, cls.attention(model, rope), cls.feed_forward(model))
        keep_own_values(block)
        return block

    def start(self, padding: Tensor, capacity: int) -> Any:
        return (Transformer if self._suits_cache else LanguageModel).start(self, padding, capacity)

    def step(self, ids: Tensor, state: Any) -> Tensor:
        return (LanguageModel if isinstance(state, Prefixes) else Transformer).step(
            self, ids, state
        )

    @classmethod
    def _probe(cls, settings: Settings[Any, TransformerSettings]) -> None:
        """Find out on one random block whether the parts see later tokens, or need earlier ones.

        A part that mixes tokens outside `Attention.attend` cannot use the key-value cache.
        """
        one_block = settings.model.model_copy(update={"layers": 1})
        with torch.device("cpu"), torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.default_generator.manual_seed(0)
            cls._suits_cache = True
            model = cls(replace(settings, model=one_block), _PROBE_VOCABULARY)
            model.eval().requires_grad_(False)
            for value in filter(Tensor.is_floating_point, model.parameters()):
                value.normal_(0, value.shape[-1] ** -0.5 if value.ndim > 1 else 1)
            length = min(max(3, settings.model.context), _MOST_PROBED_TOKENS)
            ids = torch.randint(_PROBE_VOCABULARY, (2, length))
            if sees_too_much(model, length):
                cls.warning = (
                    "The plug-in's layer lets a position see later tokens, or other sequences of "
                    "the batch, so the loss would be too good to be true. In attend, use only the "
                    "keys that span.visible allows."
                )
            cls._suits_cache = _decodes_alike(model, ids)


def _decodes_alike(model: Transformer, ids: Tensor) -> bool:
    """Compare the logits after a padded prompt, read in two parts, with those of training."""
    expected = model.logits(model(ids[:1, 1:]))[0, -1]
    cache = model.start(torch.tensor([1, 0]), ids.shape[1])
    model.step(ids[:, :-1], cache)
    return torch.allclose(model.step(ids[:, -1:], cache)[0], expected, rtol=1e-3, atol=1e-4)


def variant(attention: type | None, feed_forward: type | None) -> type[Variant]:
    """Return the network with these parts, and the stock one for each that is None."""
    parts = {"attention": attention or Attention, "feed_forward": feed_forward or FeedForward}
    return type("Variant", (Variant,), parts)

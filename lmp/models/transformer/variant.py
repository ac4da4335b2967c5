"""Make a Transformer whose attention or feed-forward layer is a plug-in's."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from lmp.models.base import LanguageModel, Prefixes
from lmp.models.transformer import TransformerSettings
from lmp.models.transformer.model import Attention, Block, FeedForward, Rope, Transformer
from lmp.models.wrapped import sees_too_much
from lmp.settings import Settings

_PROBE_TOKENS, _PROBE_VOCABULARY = 8, 16


class Variant(Transformer):
    attention: ClassVar[type[Attention]]
    feed_forward: ClassVar[Any]
    gathers_in_16_bits = False
    _suits_cache: ClassVar[bool | None] = None

    def __init__(self, settings: Settings[Any, TransformerSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        if self._suits_cache is None:
            self._probe(settings)

    @classmethod
    def new_block(cls, model: TransformerSettings, rope: Rope) -> Block:
        return Block(model, cls.attention(model, rope), cls.feed_forward(model))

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
            for value in model.parameters():
                value.normal_(0, value.shape[-1] ** -0.5 if value.ndim > 1 else 1)
            ids = torch.randint(_PROBE_VOCABULARY, (2, _PROBE_TOKENS))
            if sees_too_much(model, _PROBE_TOKENS):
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

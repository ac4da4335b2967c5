"""This module holds the settings and sizing of the encoder that BERT and ELECTRA share.

The encoder is in model.py. Each task names one of the networks of heads.py in its own spec.
"""

import math
from typing import Any, Literal

from typing_extensions import TypeVar

from lmp.errors import InputError
from lmp.models.spec import (
    AttentionSettings,
    EmbeddingSettings,
    ModelSpec,
    dividing_heads,
    power_of_two,
    usual_head_width,
)
from lmp.settings import Draft, Positive, automatic

_SHORTEST_CONTEXT = 8
# This leaves room for a second phase, or for fine-tuning, at a longer context.
_POSITIONS = 512

Family = Literal["bert", "electra"]


class EncoderSettings(AttentionSettings, EmbeddingSettings):
    family: Family = "bert"
    """The encoder, and those that are fine-tuned from it, are exported as this family's classes."""
    positions: Positive = automatic()
    """The model has this many position embeddings, by default 512. No model that starts from it
    can have a longer context."""

    def check(self) -> None:
        super().check()
        if self.context and self.positions and self.context > self.positions:
            raise InputError(
                f"model.context ({self.context}) is more than the {self.positions} positions that "
                "the model has. Lower it, or pretrain with more model.positions."
            )


Own = TypeVar("Own", bound=EncoderSettings, default=EncoderSettings)


class EncoderSpec(ModelSpec[Own]):
    settings: type[EncoderSettings] = EncoderSettings
    compiles_well = takes_adapters = True
    imported_context = 128
    layer_size = 12

    def set_defaults(self, draft: Draft[Any, Own]) -> None:
        draft.model.fill(norm_eps=1e-12)

    def context(self, model: Own, tokens: float) -> int:
        wanted = power_of_two(64 * (tokens / 2e7) ** 0.5, 64, 128)
        return min(wanted, model.positions or wanted)

    def longest_context(self, model: Own) -> int:
        return model.positions or _POSITIONS

    def fill_shape(self, model: Own) -> None:
        model.fill(
            heads=dividing_heads(model.width, min(64, usual_head_width(model.width))),
            ffn_width=4 * model.width,
            embedding_width=model.width,
            positions=max(_POSITIONS, model.context),
        )
        if model.context < _SHORTEST_CONTEXT:
            raise InputError(f"An encoder needs a model.context of at least {_SHORTEST_CONTEXT}.")
        if model.family == "bert" and model.embedding_width != model.width:
            raise InputError(
                "BERT's embeddings are as wide as its layers. Leave out model.embedding_width, "
                "or use --set model.family=electra."
            )

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        narrowness = math.sqrt(min(1, 128 / width))
        return 0.01 * narrowness, 0.004 * narrowness, 0.016 * narrowness, 0.008 * narrowness

    def warmup_steps(self, optimizer: str, steps: int) -> int:
        """Warm up slowly, since post-norm layers can otherwise learn to ignore their input."""
        return min(steps // 10, 10_000)

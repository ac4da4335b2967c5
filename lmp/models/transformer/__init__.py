"""This module holds the causal Transformer's settings and sizing. The model is in model.py."""

from typing import Annotated, Any

from pydantic import Field

from lmp.errors import InputError
from lmp.models.spec import (
    AttentionSettings,
    Lazy,
    ModelSpec,
    TyingSettings,
    multiple,
    usual_head_width,
)
from lmp.settings import AboveZero, Draft, Positive, automatic


class TransformerSettings(AttentionSettings, TyingSettings):
    kv_heads: Positive = automatic()
    """Keys and values have this many heads, by default `heads`. Fewer give grouped-query
    attention."""
    head_width: Positive = automatic()
    """Each attention head has this many features, by default `width` / `heads`."""
    qk_norm: bool = True
    """Queries and keys are normalised, as in Qwen3. Without that, the model is a Llama."""
    rope_base: AboveZero = automatic()
    """This is the base of the rotary position embedding, also called theta."""
    rope_scaling: Annotated[list[AboveZero], Field(min_length=4, max_length=4)] | None = None
    """The slow rotary frequencies are scaled as in Llama 3.1. The numbers are its `factor`,
    `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`."""
    qkv_bias: bool = False
    """Queries, keys and values have biases, as in Qwen2."""
    chat_template: str | None = None
    """This Jinja template lays out a conversation. A published model keeps its own, and
    `--task chat` gives one to a model that has none."""

    def check(self) -> None:
        if self.qk_norm + self.qkv_bias + bool(self.rope_scaling) > 1:
            raise InputError(
                "No stock architecture has more than one of model.qk_norm, model.qkv_bias and "
                "model.rope_scaling."
            )
        if self.rope_scaling and self.rope_scaling[1] >= self.rope_scaling[2]:
            raise InputError("model.rope_scaling needs a low_freq_factor below high_freq_factor.")
        if self.heads and self.kv_heads and self.heads % self.kv_heads:
            raise InputError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})."
            )
        if not self.head_width:
            super().check()
        elif self.head_width % 2:
            raise InputError("model.head_width must be even, since rotary positions rotate pairs.")


class TransformerSpec(ModelSpec[TransformerSettings]):
    settings = TransformerSettings
    network = Lazy("lmp.models.transformer.model:Transformer")
    format = Lazy("lmp.interop.decoder:DecoderFormat")
    compiles_well = takes_adapters = True
    attention: type | None = None
    feed_forward: type | None = None
    """A plug-in may name a class for each of these, in place of the stock one."""

    def set_defaults(self, draft: Draft[Any, TransformerSettings]) -> None:
        draft.model.fill(tied=False)

    def can_start_from_counts(self, model: TransformerSettings) -> bool:
        return not model.tied

    def narrow_feed_forward(self, model: TransformerSettings) -> None:
        model.fill(ffn_width=multiple(2 * model.width, 32))

    def fill_shape(self, model: TransformerSettings) -> None:
        head_width = model.head_width or usual_head_width(model.width)
        model.fill(heads=multiple(model.width / head_width, model.kv_heads or 1))
        model.fill(
            kv_heads=model.heads,
            head_width=multiple(model.width / model.heads, 2),
            ffn_width=multiple(3 * model.width, 32),
            # Frequencies that barely rotate within the context carry no position information.
            rope_base=float(min(10000, 8 * model.context)),
        )

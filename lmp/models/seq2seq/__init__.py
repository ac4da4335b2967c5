"""This module holds the settings and sizing of the encoder-decoder Transformer."""

import math

from lmp.models.spec import (
    AttentionSettings,
    Lazy,
    ModelSpec,
    TyingSettings,
    dividing_heads,
    usual_head_width,
)


class Seq2SeqSettings(AttentionSettings, TyingSettings):
    norm_first: bool = True
    """Each sublayer normalises its input (pre-norm). Otherwise the norm follows the residual sum
    (post-norm), as in the original Transformer."""


class Seq2SeqSpec(ModelSpec[Seq2SeqSettings]):
    settings = Seq2SeqSettings
    network = Lazy("lmp.models.seq2seq.model:Seq2Seq")
    ladder = (
        *[(1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (3, 192), (3, 256), (4, 256), (4, 384)],
        *[(6, 384), (6, 512), (6, 768), (6, 1024)],
    )
    layer_size = 20

    def fill_shape(self, model: Seq2SeqSettings) -> None:
        narrow = model.width <= 256
        head_width = 32 if narrow else min(64, usual_head_width(model.width))
        model.fill(heads=dividing_heads(model.width, head_width))
        model.fill(ffn_width=(2 if narrow else 4) * model.width)

    def can_start_from_counts(self, model: Seq2SeqSettings) -> bool:
        return model.tied

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        narrowness = math.sqrt(min(1, 256 / width))
        return 0.01 * narrowness, 0.008 * narrowness, 0.008 * narrowness, 0.004 * narrowness

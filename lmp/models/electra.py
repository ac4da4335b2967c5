"""ELECTRA: a small generator, and an encoder that tells its tokens from the original ones."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from lmp.config.schema import ModelSettings, Settings, chosen
from lmp.models.encoder import MaskedHead, MaskedModel, Stack
from lmp.models.layers import LayerShape, Linear
from lmp.models.parameters import normal


def generator_shape(model: ModelSettings) -> LayerShape:
    shape, ratio = LayerShape.of(model, gelu=True), chosen(model.generator_ratio)
    heads = max(1, round(shape.heads * ratio))
    width = 2 * heads * max(1, round(shape.width * ratio / (2 * heads)))
    ffn_width = max(1, round(shape.ffn_width * ratio))
    return replace(shape, width=width, heads=heads, ffn_width=ffn_width)


class Electra(MaskedModel):
    """`encoder` is the discriminator. Both networks read the same `embeddings`."""

    guess_bias = "generator_head.bias"

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        model, small = settings.model, generator_shape(settings.model)
        super().__init__(settings, vocab_size, small)
        width = self.shape.width
        self.detector = Linear(width, width)
        # At first nearly every chosen token is replaced.
        share = chosen(settings.task.mask_ratio)
        self.verdict = Linear(width, 1, normal(0.02), "head", math.log(share / (1 - share)))
        self.generator = Stack(self.embeddings, small, chosen(model.layers))
        self.generator_head = MaskedHead(small.width, model, vocab_size)

    @property
    def units(self) -> Sequence[nn.Module]:
        return [*self.generator.blocks, *self.blocks]

    def guess(self, ids: Tensor, segments: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
        ops = self.primitives()
        hidden = self.generator(self.embeddings(ids, segments, ops), lengths, ops)
        return self.generator_head(hidden, positions, self.embeddings.tokens, ops)

    def detect(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        """For each token, the logit of its having been replaced."""
        ops, hidden = self.primitives(), self(ids, segments, lengths)
        return self.verdict(ops.gelu(self.detector(hidden, ops)), ops).squeeze(-1).float()

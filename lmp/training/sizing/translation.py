"""Sizing translation models. Their budgets count the tokens of the targets."""

import math

import numpy as np

from lmp.config.layers import Layer
from lmp.errors import InputError
from lmp.training.sizing.base import dividing_heads, power_of_two, usual_head_width
from lmp.training.sizing.examples import ExampleRule


class TranslationRule(ExampleRule):
    usual_batching = "tokens"
    scoring_cost = 3.0  # most of it is the beam search

    def weights(self, tokens: float) -> float:
        """Parallel text is scarce and rich, so a model has many more for each token."""
        return 2.2e6 * (tokens / 4e6) ** 0.65

    def batch_tokens(self, tokens: float) -> int:
        return power_of_two(2048 * (self.useful_tokens(tokens) / 4e6) ** 0.5, 512, 2**17)

    def batch(self, layer: Layer, tokens: float) -> Layer:
        lengths = self.facts.lengths
        familiar = layer["model.context"] if lengths is None else np.quantile(lengths[:, 0], 0.999)
        return {"task.split_length": int(familiar)} | super().batch(layer, tokens)

    def dropout(self, epochs: float) -> float:
        return round(min(0.3, max(0.0, 0.08 * math.log2(epochs / 3))), 2)


class TranslatorRule(TranslationRule):
    ladder = (
        *[(1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (3, 192), (3, 256), (4, 256), (4, 384)],
        *[(6, 384), (6, 512), (6, 768), (6, 1024)],
    )
    squares_per_layer = 20

    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        return {
            "model.heads": dividing_heads(
                width, 32 if width <= 256 else min(64, usual_head_width(width))
            ),
            "model.ffn_width": (2 if width <= 256 else 4) * width,
        }

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        narrowness = math.sqrt(min(1, 256 / width))
        return 0.01 * narrowness, 0.008 * narrowness, 0.008 * narrowness, 0.004 * narrowness


class GnmtRule(TranslationRule):
    ladder = (
        (2, 64),
        (2, 96),
        (2, 128),
        (2, 192),
        (2, 256),
        (3, 384),
        (4, 512),
        (4, 768),
        (4, 1024),
    )
    squares_per_layer = 24

    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        if layers < 2:
            raise InputError("GNMT needs at least 2 model.layers, since its first only attends.")
        return {}

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        narrowness = math.sqrt(min(1, 256 / width))
        return 0.02 * narrowness, 0.05 * narrowness, 0.02 * narrowness, 0.02 * narrowness

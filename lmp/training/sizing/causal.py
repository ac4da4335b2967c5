"""Sizing the models that predict each next token."""

from lmp.config.layers import Layer
from lmp.training.sizing.base import Rule, multiple, power_of_two, usual_head_width


class DecoderRule(Rule):
    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        head_width = given.get("model.head_width") or usual_head_width(width)
        groups = given.get("model.kv_heads", 1)
        heads = given.get("model.heads") or multiple(width / head_width, groups)
        context = self.context(given, power_of_two(128 * (tokens / 3.3e6) ** (1 / 3), 64, 2048))
        return {
            "model.heads": heads,
            "model.kv_heads": heads,
            "model.head_width": multiple(width / heads, 2),
            "model.ffn_width": multiple(3 * width, 32),
            "model.context": context,
            # Rotations that are too slow to show within the context say nothing of position.
            "model.rope_base": float(min(10000, 8 * context)),
        }


class RecurrentRule(Rule):
    ladder = (
        *[(1, 64), (1, 96), (1, 128), (1, 192), (1, 256), (2, 256), (2, 384), (2, 512), (3, 768)],
        *[(3, 1024), (3, 1536), (4, 2048)],
    )
    squares_per_layer = 8

    def weights(self, tokens: float) -> float:
        return tokens / 10

    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        context = self.context(given, power_of_two(64 * (tokens / 1e7) ** 0.25, 32, 256))
        cells = {"model.cells": 1} if given["model.kind"].startswith("lstm-") else {}
        return {"model.embedding_width": width, "model.context": context, **cells}

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        return 0.02, 0.05, 0.02, 0.008

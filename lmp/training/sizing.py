"""The rule that turns a budget into a model, a batch and rates. It knows no clock.

The constants are fitted to `benchmarks/sweep.py`; docs/performance.md says over what range.
"""

import math

from lmp.config.layers import Layer
from lmp.config.schema import ModelSettings
from lmp.models.shape import Shape

# (layers, width), each about twice the weights of the one before.
LADDER = [
    *[(1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (3, 192), (4, 224), (4, 256), (6, 320)],
    *[(8, 384), (8, 512), (10, 640), (12, 768), (16, 1024), (20, 1280), (24, 1536), (28, 2048)],
]
_TOKENS_PER_WEIGHT = 8


def default_tokens(corpus_tokens: int) -> int:
    """A short run: some epochs of a small corpus, and a slowly growing part of a large one."""
    return round(min(8 * corpus_tokens, 3e6 * (corpus_tokens / 1e6) ** 0.25))


def vocabulary(tokens: float) -> int:
    """The most pieces that so many training tokens can teach."""
    return _power_of_two(4096 * (tokens / 1e7) ** 0.4, 1024, 32768)


def batch_tokens(tokens: float) -> int:
    return _power_of_two(4096 * (tokens / 3.3e6) ** 0.5, 512, 2**21)


def batch_tokens_for_steps(steps: int) -> int:
    """The batch that `batch_tokens` would choose for the budget that it leads to."""
    return _power_of_two(4096 * steps / 800, 512, 2**19)


def model(given: Layer, tokens: float, corpus_tokens: int) -> Layer:
    """All of the model's shape, keeping what is `given`."""
    layers, width = given.get("model.layers"), given.get("model.width")

    def misfit(rung: tuple[int, int]) -> tuple[float, float]:
        weights = 13 * (layers or rung[0]) * (width or rung[1]) ** 2
        off_given = _distance(rung[0], layers) + _distance(rung[1], width)
        return off_given, _distance(weights * _TOKENS_PER_WEIGHT, tokens)

    rung = min(LADDER, key=misfit)
    heads, head_width = given.get("model.heads"), given.get("model.head_width")
    layers, width = layers or rung[0], width or _multiple(rung[1], 2 * (heads or 1))
    usual = head_width or (128 if width >= 1024 else 64 if width % 64 == 0 and width > 128 else 32)
    heads = heads or _multiple(width / usual, given.get("model.kv_heads", 1))
    context = _power_of_two(128 * (tokens / 3.3e6) ** (1 / 3), 64, 2048)
    most_context = min(corpus_tokens // 4, given.get("train.batch_tokens", context))
    return {
        "model.layers": layers,
        "model.width": width,
        "model.heads": heads,
        "model.kv_heads": heads,
        "model.head_width": _multiple(width / heads, 2),
        "model.ffn_width": _multiple(3 * width, 32),
        "model.context": min(context, 2 ** int(math.log2(max(8, most_context)))),
    } | {key: value for key, value in given.items() if key.startswith("model.")}


def regularisation(epochs: float) -> Layer:
    """Text seen again and again is memorised, unless something stands in the way."""
    doublings = max(0.0, math.log2(epochs / 3))
    return {
        "model.dropout": round(min(0.3, 0.05 * doublings), 2),
        "optim.weight_decay": round(min(0.2, 0.05 * doublings), 2),
    }


def rates(kind: str, width: int) -> Layer:
    if kind == "muon":
        narrowness = math.sqrt(min(1, 256 / width))
        lr, scales = 0.02, (10 * narrowness, 0.4 * narrowness, 0.4 * narrowness)
    else:
        lr, scales = 0.3 if kind == "sgd" else min(3e-3, 0.5 / width), (1.0, 1.0, 1.0)
    return {
        "optim.lr": _round(lr),
        "optim.embedding_lr_scale": _round(scales[0]),
        "optim.head_lr_scale": _round(scales[1]),
        "optim.vector_lr_scale": _round(scales[2]),
        "optim.momentum": 0.95 if kind == "muon" else 0.9,
    }


def parameter_count(settings: ModelSettings, vocab_size: int) -> int:
    shape = Shape.of(settings)
    gains = shape.layers * 2 * (shape.width + shape.qk_norm * shape.head_width) + shape.width
    return matrix_weights(shape) + (1 if shape.tied else 2) * vocab_size * shape.width + gains


def matrix_weights(shape: Shape) -> int:
    attention = (sum(shape.qkv_heads) + shape.heads) * shape.head_width
    return shape.layers * shape.width * (attention + 3 * shape.ffn_width)


def flops_per_token(settings: ModelSettings, vocab_size: int) -> int:
    shape = Shape.of(settings)
    attention = shape.layers * shape.heads * shape.head_width * shape.context
    return 6 * (matrix_weights(shape) + vocab_size * shape.width) + 12 * attention


def _distance(value: float, wanted: float | None) -> float:
    return abs(math.log(value / wanted)) if wanted else 0.0


def _multiple(value: float, unit: int) -> int:
    return unit * max(1, round(value / unit))


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))


def _round(value: float) -> float:
    return float(f"{value:.2g}")

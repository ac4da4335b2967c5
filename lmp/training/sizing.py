"""The rule that turns a budget into a model, a batch and rates. It knows no clock.

docs/performance.md says what its constants were fitted to, and `benchmarks/sweep.py` tests them.
"""

import math

from lmp.config.layers import Layer
from lmp.config.schema import ModelSettings
from lmp.models.shape import Shape

# (layers, width). Narrow models win short budgets, since the head costs them less.
LADDER = [
    *[(1, 64), (2, 64), (3, 64), (4, 64), (3, 96), (4, 96), (4, 128), (6, 128), (5, 192), (6, 256)],
    *[(8, 320), (9, 384), (10, 512), (12, 640), (14, 768), (18, 1024), (22, 1280), (26, 1536)],
    (30, 2048),
]
_TOKENS_PER_WEIGHT = 16
# However often a text is repeated, it teaches no more than this many epochs of new text would.
_MOST_USEFUL_EPOCHS = 16


def default_tokens(corpus_tokens: int) -> int:
    """A short run: some epochs of a small corpus, and a slowly growing part of a large one."""
    return round(min(8 * corpus_tokens, 3e6 * (corpus_tokens / 1e6) ** 0.25))


def useful_tokens(tokens: float, corpus_tokens: int) -> float:
    """How many new tokens a budget is worth, as each repetition adds less than the one before."""
    repeats, most = tokens / corpus_tokens - 1, _MOST_USEFUL_EPOCHS - 1
    return tokens if repeats <= 0 else corpus_tokens * (1 - most * math.expm1(-repeats / most))


def vocabulary(tokens: float) -> int:
    """The most pieces that so many training tokens can teach."""
    return _power_of_two(4096 * (tokens / 2e6) ** 0.25, 1024, 32768)


def batch_tokens(tokens: float, corpus_tokens: int) -> int:
    return _power_of_two(4096 * (useful_tokens(tokens, corpus_tokens) / 6e6) ** 0.5, 512, 2**21)


def batch_tokens_for_steps(steps: int) -> int:
    return _power_of_two(2048 * (steps / 500) ** 0.5, 512, 2**19)


def model(given: Layer, tokens: float, corpus_tokens: int) -> Layer:
    """All of the model's shape, keeping what is `given`."""
    layers, width = given.get("model.layers"), given.get("model.width")
    tokens = useful_tokens(tokens, corpus_tokens)

    def misfit(rung: tuple[int, int]) -> float:
        weights = 13 * (layers or rung[0]) * (width or rung[1]) ** 2
        off_given = _distance(rung[0], layers) + _distance(rung[1], width)
        return _distance(weights * _TOKENS_PER_WEIGHT, tokens) + off_given

    rung = min(LADDER, key=misfit)
    heads, head_width = given.get("model.heads"), given.get("model.head_width")
    layers, width = layers or rung[0], width or _multiple(rung[1], 2 * (heads or 1))
    usual = head_width or (128 if width >= 1024 else 64 if width % 64 == 0 and width > 128 else 32)
    heads = heads or _multiple(width / usual, given.get("model.kv_heads", 1))
    context = _power_of_two(128 * (tokens / 3.3e6) ** (1 / 3), 64, 2048)
    most_context = min(corpus_tokens // 4, given.get("train.batch_tokens", context))
    context = given.get("model.context") or min(context, 2 ** int(math.log2(max(8, most_context))))
    return {
        "model.layers": layers,
        "model.width": width,
        "model.heads": heads,
        "model.kv_heads": heads,
        "model.head_width": _multiple(width / heads, 2),
        "model.ffn_width": _multiple(3 * width, 32),
        "model.context": context,
        # Rotations that are too slow to show within the context say nothing of position.
        "model.rope_base": float(min(10000, 8 * context)),
    } | {key: value for key, value in given.items() if key.startswith("model.")}


def rates(kind: str, width: int, steps: int) -> Layer:
    if kind != "muon":
        lr = 0.3 if kind == "sgd" else min(3e-3, 0.5 / width)
        scales = {f"optim.{role}_lr_scale": 1.0 for role in ("embedding", "head", "vector")}
        return {"optim.lr": _round(lr), "optim.momentum": 0.9, **scales}
    lr, narrowness = 0.03 if width <= 128 else 0.02, math.sqrt(min(1, 256 / width))
    return {
        "optim.lr": lr,
        "optim.embedding_lr_scale": _round(0.2 * narrowness / lr),
        "optim.head_lr_scale": _round(0.008 * narrowness / lr),
        "optim.vector_lr_scale": _round(0.008 * narrowness / lr),
        # A short run has no time for a long memory.
        "optim.momentum": 0.9 if steps < 1500 else 0.95,
        "optim.betas": [0.8, 0.99],
    }


def dropout(epochs: float) -> float:
    """Text seen again and again is memorised, unless something stands in the way."""
    return round(min(0.3, max(0.0, 0.05 * math.log2(epochs / 4))), 2)


def weight_decay(lr: float, steps: int, epochs: float) -> float:
    """Weights forget in 1 / (lr × decay) steps: the whole run, or 1.5 epochs if that is less."""
    memory = steps * min(1, 1.5 / epochs)
    return _round(min(0.5, 1 / (lr * memory)))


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

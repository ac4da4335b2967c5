"""Which settings each task and each architecture takes, and those defaults that need no text."""

import math

from lmp.config.layers import KEYS, Layer
from lmp.errors import InputError

FINE_TUNING = ("classify", "tag", "span")
ENCODER_TASKS = ("bert", "electra", *FINE_TUNING)
# Their rows are cut from running text. Those of the others are the user's own examples.
RUNNING_TEXT = ("causal", "bert", "electra")

# In these tables, None stands for a setting that the sizing rule or the data decides, or is off.
_TEXT: Layer = dict.fromkeys(("data.weights", "data.max_bytes", "data.field", "data.document"))
_MASKING = _TEXT | {"task.mask_ratio": 0.15, "task.max_predictions": None}
_BATCHING: Layer = dict.fromkeys(("task.batching", "task.buckets", "task.bucket_widths"))
_TASKS: dict[str, Layer] = {
    "causal": _TEXT,
    "bert": _MASKING | {"task.whole_words": True, "task.short_ratio": 0.1, "task.pairs": "next"},
    "electra": {
        **_MASKING,
        "task.whole_words": False,
        "task.short_ratio": 0.05,
        "task.generator_weight": 1.0,
        "task.discriminator_weight": 50.0,
        "task.temperature": 1.0,
        "model.family": "electra",
        "model.generator_ratio": None,
    },
    "classify": {
        **_BATCHING,
        **dict.fromkeys(("data.field", "data.pair_field", "data.label_field", "task.labels")),
        "task.paired": None,
        "model.context": 128,
    },
    "tag": _BATCHING | {"task.labels": None, "task.scheme": "bio", "model.context": 128},
    "span": {
        **_BATCHING,
        "task.doc_stride": 128,
        "task.max_question": 64,
        "task.max_answer": 30,
        "task.unanswerable": None,
        "model.context": 384,
    },
    "translate": {
        **_BATCHING,
        **dict.fromkeys(("data.field", "data.pair_field", "tokenizer.separate")),
        **dict.fromkeys(("task.split_length", "task.bleu_tokenizer", "task.bleu_lowercase")),
        "task.label_smoothing": 0.1,
        "task.min_length": 1,
        "model.context": 128,
    },
}
_ATTENDING: Layer = dict.fromkeys(("model.heads", "model.ffn_width"))
_ARCHITECTURES: dict[str, Layer] = {
    "decoder": {
        **_ATTENDING,
        **dict.fromkeys(("model.kv_heads", "model.head_width", "model.rope_base")),
        "model.tied": False,
        "model.qk_norm": True,
        "model.norm_eps": 1e-6,
    },
    "recurrent": {"model.embedding_width": None, "model.tied": True, "model.residual": False},
    "encoder": {
        **_ATTENDING,
        **dict.fromkeys(("model.embedding_width", "model.positions")),
        "model.family": "bert",
        "model.norm_eps": 1e-12,
    },
    "translator": {
        **_ATTENDING,
        "model.tied": True,
        "model.norm_first": True,
        "model.norm_eps": 1e-6,
        "task.beam": 4,
        "task.length_penalty": 1.0,
        "task.coverage_penalty": 0.0,
    },
    "gnmt": {
        "model.tied": True,
        "task.beam": 5,
        "task.length_penalty": 0.6,
        "task.coverage_penalty": 0.1,
    },
}
_BLOCK_GATED: Layer = {"model.cells": None}
_SPECIAL = {
    key for table in (*_TASKS.values(), *_ARCHITECTURES.values(), _BLOCK_GATED) for key in table
} - {"model.context"}
# A stored run has these values, whatever its task.
_OFF = {"data.weights": [], "data.document": "file", "tokenizer.separate": False}

# What can choose the best checkpoint or be a target. The first is the default.
SCORES = {
    "causal": ("loss", "perplexity", "bits_per_byte"),
    "bert": ("loss", "mlm_loss", "mlm_accuracy"),
    # A better generator raises the discriminator's loss, so their sum does not show progress.
    "electra": ("mlm_loss", "loss", "mlm_accuracy", "rtd_accuracy", "rtd_auc"),
    "classify": ("accuracy", "macro_f1", "mcc", "loss"),
    "tag": ("f1", "precision", "recall", "loss"),
    "span": ("f1", "exact_match", "loss"),
    "translate": ("bleu", "chrf", "wer", "loss", "perplexity"),
}
_UNBOUNDED = ("loss", "mlm_loss", "perplexity", "bits_per_byte")
_LOWER_IS_BETTER = (*_UNBOUNDED, "wer")


def shortfall(name: str, score: float, wanted: float) -> float:
    """By how much `score` is worse than `wanted`; below zero if it is better."""
    return score - wanted if name in _LOWER_IS_BETTER else wanted - score


def architecture(task: str, model: str) -> str:
    if model == "transformer":
        return {"causal": "decoder", "translate": "translator"}.get(task, "encoder")
    if task != (needed := "translate" if model == "gnmt" else "causal"):
        raise InputError(
            f"The model {model} is for --task {needed}, not {task}. Change one of the two."
        )
    return "gnmt" if model == "gnmt" else "recurrent"


def named(layer: Layer) -> tuple[str, str]:
    """The task and the model."""
    return layer.get("task.kind", "causal"), layer.get("model.kind", "transformer")


def takes(task: str, model: str) -> set[str]:
    """The settings that have an effect."""
    return {*KEYS} - _SPECIAL | _own(task, model).keys()


def with_defaults(given: Layer) -> Layer:
    """`given` over the defaults. A setting that would have no effect is refused."""
    task, model = named(given)
    taken = takes(task, model)
    for key in sorted(_SPECIAL & given.keys() - taken):
        if given[key] != _OFF.get(key):
            raise InputError(f"{key} has no effect on --task {task} --model {model}. Leave it out.")
    defaults = {key: value for key, value in _own(task, model).items() if value is not None}
    defaults["train.best_by"] = SCORES[task][0]
    if "model.context" in defaults and "model.positions" in given:
        defaults["model.context"] = min(defaults["model.context"], given["model.positions"])
    if task == "bert" and given.get("model.family") == "electra":
        defaults["task.pairs"] = "none"
    layer = defaults | given
    _refuse_aimless(layer, task)
    if task == "electra" and layer["model.family"] != "electra":
        raise InputError("--task electra trains the family electra. Leave out model.family.")
    return layer


def _refuse_aimless(layer: Layer, task: str) -> None:
    name, target = layer["train.best_by"], layer.get("train.target")
    if name not in SCORES[task]:
        raise InputError(
            f'train.best_by cannot be "{name}" for --task {task}. '
            f"Choose from: {', '.join(SCORES[task])}."
        )
    most = 100 if name in ("bleu", "chrf") else math.inf if name in _UNBOUNDED else 1
    if target is not None and not 0 <= target <= most:
        limits = "above 0" if most == math.inf else f"from 0 to {most}"
        raise InputError(f"train.target is a score of {name}, so it is {limits}, not {target:g}.")


def refuse_strategy(task: str, stages: int) -> None:
    if stages > 1 and task in ("electra", *FINE_TUNING):
        raise InputError(f"--task {task} cannot run as a pipeline. Use --strategy ddp or fsdp.")
    if stages > 2 and task == "translate":
        raise InputError(
            f"A translation model is cut between encoder and decoder, so it has 2 stages, not "
            f"{stages}. Give --stages 2, with an even number of processes."
        )


def _own(task: str, model: str) -> Layer:
    cells = _BLOCK_GATED if model.startswith("lstm-") else {}
    return _ARCHITECTURES[architecture(task, model)] | cells | _TASKS[task]

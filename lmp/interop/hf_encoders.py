"""Our encoders as the stock classes of BERT and ELECTRA: their settings and weights' names."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from lmp import models
from lmp.config import kinds, layers
from lmp.config.schema import Settings, chosen
from lmp.data.rows import special_tokens_of
from lmp.data.tokenizers import Tokenizer
from lmp.interop import hf_config
from lmp.interop.layout import Part
from lmp.models.encoder import SEGMENTS

FAMILIES = ("bert", "electra")
_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "embedding_width": "embedding_size",
    "positions": "max_position_embeddings",
    "norm_eps": "layer_norm_eps",
}
# With any other value the model computes something that ours cannot.
_FIXED = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "type_vocab_size": SEGMENTS,
    "is_decoder": False,
    "tie_word_embeddings": True,
    "quantization_config": None,
}
_FINE_TUNED = {
    "classify": "SequenceClassification",
    "tag": "TokenClassification",
    "span": "QuestionAnswering",
}
# The start of each of our names, and what transformers has in its place. ~ is the family.
_BODY = {
    "embeddings.tokens": "~.embeddings.word_embeddings.weight",
    "embeddings.positions": "~.embeddings.position_embeddings.weight",
    "embeddings.segments": "~.embeddings.token_type_embeddings.weight",
    "embeddings.norm": "~.embeddings.LayerNorm",
    "encoder.projection": "~.embeddings_project",
    "encoder.blocks": "~.encoder.layer",
    "output": "classifier",
}
_HEADS = {
    "bert": {
        "masked.dense": "cls.predictions.transform.dense",
        "masked.norm": "cls.predictions.transform.LayerNorm",
        "masked.bias": "cls.predictions.bias",
        "pooler": "bert.pooler.dense",
        "pair": "cls.seq_relationship",
    },
    "electra": {
        "masked.dense": "generator_predictions.dense",
        "masked.norm": "generator_predictions.LayerNorm",
        "masked.bias": "generator_lm_head.bias",
        "detector": "discriminator_predictions.dense",
        "verdict": "discriminator_predictions.dense_prediction",
        "pooler": "classifier.dense",
    },
}
_IN_BLOCK = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention_out": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    "ffn_in": ("intermediate.dense",),
    "ffn_out": ("output.dense",),
    "ffn_norm": ("output.LayerNorm",),
}
_BY_TOKEN = ("embeddings.tokens", "masked.bias")


def stock_class(settings: Settings) -> str:
    task = settings.task
    head = _FINE_TUNED.get(task.kind) or ("MaskedLM" if task.pairs == "none" else "PreTraining")
    return f"{chosen(settings.model.family).capitalize()}For{head}"


def parts(settings: Settings, vocab_size: int) -> Iterator[Part]:
    """Of an ELECTRA run, those of the discriminator."""
    family, task = chosen(settings.model.family), settings.task.kind
    starts = _BODY | _HEADS[family]
    if task == "span":
        starts["output"] = "qa_outputs"
    elif (family, task) == ("electra", "classify"):
        starts["output"] = "classifier.out_proj"
    for name, (size, _, _) in models.outline(settings, vocab_size).declarations().items():
        if name.startswith("generator"):
            continue
        start = next(start for start in starts if name.startswith(start))
        theirs = starts[start].replace("~", family) + name.removeprefix(start)
        inner = name.split(".")[-2]
        pieces = _IN_BLOCK[inner] if start == "encoder.blocks" else (inner,)
        rows = vocab_size if name in _BY_TOKEN else size[0] // len(pieces)
        for number, piece in enumerate(pieces):
            own = theirs.replace(inner, piece) if start == "encoder.blocks" else theirs
            yield Part(own, "", name, size, slice(number * rows, (number + 1) * rows))


def to_config(settings: Settings, tokenizer: Tokenizer) -> dict[str, Any]:
    model, labels = settings.model, settings.task.labels
    config = {
        "architectures": [stock_class(settings)],
        "model_type": model.family,
        "vocab_size": tokenizer.vocab_size,
        **{theirs: getattr(model, ours) for ours, theirs in _CONFIG_KEYS.items()},
        "hidden_act": "gelu",
        "type_vocab_size": SEGMENTS,
        "pad_token_id": special_tokens_of(tokenizer).pad,
        "dtype": "float32",
    }
    if model.family == "bert":
        del config["embedding_size"]
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    return config


def to_settings(config: dict[str, Any]) -> Settings:
    """All but the task, which only the weights can tell."""
    family = config["model_type"]
    assumed = {"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "embedding_size": 128}
    config = assumed | hf_config.without_nulls(config)
    if family == "bert":
        config["embedding_size"] = config.get("hidden_size")
    more = {"model.family": family, "task.kind": "bert"}
    return hf_config.read(config, _CONFIG_KEYS, _FIXED, more)


def with_task(settings: Settings, config: dict[str, Any], names: Collection[str]) -> Settings:
    """The task whose head is among the weights; or BERT's, though its head may be missing."""

    def has(start: str) -> bool:
        return any(name.startswith(start) for name in names)

    layer = _fine_tuned_task(config)
    if not layer:
        layer = {"task.kind": "bert"}
        paired = has(_HEADS["bert"]["pooler"]) and (has("cls.seq") or not has("cls."))
        layer |= {"task.pairs": "next" if paired else "none", "task.max_predictions": 80}
        layer["model.context"] = settings.model.positions
    known = hf_config.without_nulls(layers.as_layer(settings))
    return layers.validate(kinds.with_defaults(known | layer))


def _fine_tuned_task(config: dict[str, Any]) -> layers.Layer:
    """Nothing for a head that gives numbers, several labels at once, or tags that are not BIO."""
    classes, named = str(config.get("architectures")), config.get("id2label")
    task = next((kind for kind, head in _FINE_TUNED.items() if head in classes), None)
    if task in (None, "span"):
        return {"task.kind": task} if task else {}
    named = named if isinstance(named, dict) else {"0": "LABEL_0", "1": "LABEL_1"}
    labels = [str(named.get(str(number), f"LABEL_{number}")) for number in range(len(named))]
    usable = len(labels) > 1 and config.get("problem_type") in (None, "single_label_classification")
    if task == "tag":
        usable &= all(label == "O" or label.startswith(("B-", "I-")) for label in labels)
    return {"task.kind": task, "task.labels": labels} if usable else {}


def possible_parts(settings: Settings, vocab_size: int) -> list[Part]:
    """Those of its task, and the head that a published discriminator may have besides."""
    found = list(parts(settings, vocab_size))
    if settings.model.family == "electra":
        joint = settings.model_copy(deep=True)
        joint.task.kind, joint.task.mask_ratio, joint.model.generator_ratio = "electra", 0.15, 1.0
        found += [part for part in parts(joint, vocab_size) if part.hf.startswith("discriminator")]
    return found


def usual_name(name: str, family: str) -> str:
    """Older files call a norm's weights gamma and beta, and a bare encoder's lack the family."""
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return f"{family}.{name}" if name.startswith(("embeddings", "encoder.", "pooler.")) else name

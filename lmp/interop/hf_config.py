"""A `config.json` of the Llama or Qwen3 family as our settings, and the other way."""

import json
import re
from typing import Any

from lmp.config import layers
from lmp.config.schema import Settings
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.interop.layout import CONFIG_KEYS, FAMILIES
from lmp.models.shape import Shape

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# What transformers assumes where a file says nothing.
_ASSUMED = {"tie_word_embeddings": False, "rope_theta": 10000.0, "rms_norm_eps": 1e-6}
_ASSUMED_BY_FAMILY = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
}
# With any other value the model computes something that ours cannot.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "quantization_config": None,
    "rope_type": "default",
    "partial_rotary_factor": 1,
}


def to_config(shape: Shape, tokenizer: Tokenizer) -> dict[str, Any]:
    family = FAMILIES[shape.qk_norm]
    if family == "llama" and shape.width % shape.heads:
        raise InputError(
            f"transformers' Llama needs model.heads ({shape.heads}) to divide model.width "
            f"({shape.width}). Only a model with model.qk_norm is free of that."
        )
    return {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": tokenizer.vocab_size,
        **{theirs: getattr(shape, ours) for ours, theirs in CONFIG_KEYS.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": tokenizer.end_id,
        "dtype": "float32",
    }


def to_settings(config: dict[str, Any]) -> Settings:
    family: Any = config.get("model_type")
    if family not in FAMILIES.values():
        found = json.dumps(family)
        raise InputError(f"model_type is {found}. Only llama, qwen3, bert and electra can be read.")
    config = _ASSUMED | _ASSUMED_BY_FAMILY[family] | without_nulls(config) | _rotary(config)
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    settings = read(config, CONFIG_KEYS, _FIXED, {"model.qk_norm": family == "qwen3"})
    model = settings.model
    model.head_width = model.head_width or (model.width or 0) // (model.heads or 1)
    return settings


def read(
    config: dict[str, Any], keys: dict[str, str], fixed: dict[str, Any], more: layers.Layer
) -> Settings:
    """`keys` has their name for each of our model's settings. Errors use their names."""
    for key, value in fixed.items():
        if config.get(key, value) != value:
            found = json.dumps(config[key])[:100]
            raise InputError(f"{key} is {found}. Only {json.dumps(value)} is supported.")
    for key in ("vocab_size", *keys.values()):
        if config.get(key) is None and key != "head_dim":
            raise InputError(f"{key} is missing.")
    layer = {f"model.{ours}": config.get(theirs) for ours, theirs in keys.items()}
    layer |= {"tokenizer.kind": "imported", "tokenizer.vocab_size": config["vocab_size"]}
    try:
        return layers.validate(layer | {"model.dropout": 0.0} | more)
    except InputError as error:
        names = r"\b(?:model|tokenizer)\.(\w+)"
        raise InputError(
            re.sub(names, lambda name: keys.get(name[1], name[1]), str(error))
        ) from None


def without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


def _rotary(config: dict[str, Any]) -> dict[str, Any]:
    """The rotary settings, whose table has had two names, as has its type."""
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, dict):
        raise InputError("rope_scaling and rope_parameters must be JSON objects.")
    kind = table.get("rope_type", table.get("type"))
    others = {key: table.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return without_nulls({"rope_type": kind, **others})

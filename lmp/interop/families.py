"""Each family of models that lmp shares with transformers is one table.

In `tensors`, our stored names are on the left, and `{}` is a block's number. Several names on the
right are the parts of one fused tensor, in order. A name may leave out `.weight` and `.bias`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

TensorNames = Mapping[str, str | tuple[str, ...]]


@dataclass(frozen=True)
class Family:
    class_prefix: str
    """The stock classes are named like this, as in LlamaForCausalLM."""
    settings: Mapping[str, Any]
    """Every model of the family has these of our model's settings."""
    config_keys: Mapping[str, str]
    """This gives the name in config.json of each other setting."""
    defaults: Mapping[str, Any]
    """transformers takes these values for the keys that a config.json lacks."""
    required: Mapping[str, Any]
    """A config.json must have these values, or the model computes something else."""
    tensors: TensorNames
    heads: Mapping[str, TensorNames] = field(default_factory=dict)
    """These are the tensors of each stock class, as in BertForMaskedLM, beside the encoder's."""


LLAMA = Family(
    class_prefix="Llama",
    settings={"qk_norm": False, "qkv_bias": False},
    config_keys={
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "ffn_width": "intermediate_size",
        "context": "max_position_embeddings",
        "tied": "tie_word_embeddings",
        "rope_base": "rope_theta",
        "norm_eps": "rms_norm_eps",
    },
    defaults={
        "tie_word_embeddings": False,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "head_dim": None,
    },
    required={
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "use_sliding_window": False,
        "quantization_config": None,
        "rope_type": "default",
        "partial_rotary_factor": 1,
    },
    tensors={
        "embedding": "model.embed_tokens.weight",
        "blocks.{}.attention_norm": "model.layers.{}.input_layernorm.weight",
        "blocks.{}.qkv": (
            "model.layers.{}.self_attn.q_proj.weight",
            "model.layers.{}.self_attn.k_proj.weight",
            "model.layers.{}.self_attn.v_proj.weight",
        ),
        "blocks.{}.attention_out": "model.layers.{}.self_attn.o_proj.weight",
        "blocks.{}.ffn_norm": "model.layers.{}.post_attention_layernorm.weight",
        "blocks.{}.gate_up": (
            "model.layers.{}.mlp.gate_proj.weight",
            "model.layers.{}.mlp.up_proj.weight",
        ),
        "blocks.{}.ffn_out": "model.layers.{}.mlp.down_proj.weight",
        "final_norm": "model.norm.weight",
        "head": "lm_head.weight",
    },
)

MISTRAL = replace(
    LLAMA,
    class_prefix="Mistral",
    defaults={**LLAMA.defaults, "max_position_embeddings": 131072, "sliding_window": 4096},
)

QWEN2 = replace(
    LLAMA,
    class_prefix="Qwen2",
    settings={"qk_norm": False, "qkv_bias": True},
    defaults={**LLAMA.defaults, "max_position_embeddings": 32768},
    tensors={
        **LLAMA.tensors,
        "blocks.{}.qkv_bias": (
            "model.layers.{}.self_attn.q_proj.bias",
            "model.layers.{}.self_attn.k_proj.bias",
            "model.layers.{}.self_attn.v_proj.bias",
        ),
    },
)

QWEN3 = replace(
    LLAMA,
    class_prefix="Qwen3",
    settings={"qk_norm": True, "qkv_bias": False},
    defaults={**LLAMA.defaults, "max_position_embeddings": 32768, "head_dim": 128},
    tensors={
        **LLAMA.tensors,
        "blocks.{}.q_norm": "model.layers.{}.self_attn.q_norm.weight",
        "blocks.{}.k_norm": "model.layers.{}.self_attn.k_norm.weight",
    },
)

BERT = Family(
    class_prefix="Bert",
    settings={"family": "bert"},
    config_keys={
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "embedding_width": "hidden_size",
        "heads": "num_attention_heads",
        "ffn_width": "intermediate_size",
        "positions": "max_position_embeddings",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
    },
    defaults={"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "hidden_dropout_prob": 0.1},
    required={
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "type_vocab_size": 2,
        "is_decoder": False,
        "tie_word_embeddings": True,
        "quantization_config": None,
    },
    tensors={
        "embeddings.tokens": "bert.embeddings.word_embeddings.weight",
        "embeddings.positions": "bert.embeddings.position_embeddings.weight",
        "embeddings.segments": "bert.embeddings.token_type_embeddings.weight",
        "embeddings.norm": "bert.embeddings.LayerNorm",
        "encoder.blocks.{}.qkv": (
            "bert.encoder.layer.{}.attention.self.query",
            "bert.encoder.layer.{}.attention.self.key",
            "bert.encoder.layer.{}.attention.self.value",
        ),
        "encoder.blocks.{}.attention_out": "bert.encoder.layer.{}.attention.output.dense",
        "encoder.blocks.{}.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
        "encoder.blocks.{}.ffn_in": "bert.encoder.layer.{}.intermediate.dense",
        "encoder.blocks.{}.ffn_out": "bert.encoder.layer.{}.output.dense",
        "encoder.blocks.{}.ffn_norm": "bert.encoder.layer.{}.output.LayerNorm",
    },
    heads={
        "PreTraining": {
            "masked.dense": "cls.predictions.transform.dense",
            "masked.norm": "cls.predictions.transform.LayerNorm",
            "masked.bias": "cls.predictions.bias",
            "pooler": "bert.pooler.dense",
            "pair": "cls.seq_relationship",
        },
        "SequenceClassification": {"pooler": "bert.pooler.dense", "output": "classifier"},
        "TokenClassification": {"output": "classifier"},
        "QuestionAnswering": {"output": "qa_outputs"},
    },
)

ELECTRA = replace(
    BERT,
    class_prefix="Electra",
    settings={"family": "electra"},
    config_keys={**BERT.config_keys, "embedding_width": "embedding_size"},
    defaults={**BERT.defaults, "embedding_size": 128},
    tensors={
        "embeddings.tokens": "electra.embeddings.word_embeddings.weight",
        "embeddings.positions": "electra.embeddings.position_embeddings.weight",
        "embeddings.segments": "electra.embeddings.token_type_embeddings.weight",
        "embeddings.norm": "electra.embeddings.LayerNorm",
        "encoder.projection": "electra.embeddings_project",
        "encoder.blocks.{}.qkv": (
            "electra.encoder.layer.{}.attention.self.query",
            "electra.encoder.layer.{}.attention.self.key",
            "electra.encoder.layer.{}.attention.self.value",
        ),
        "encoder.blocks.{}.attention_out": "electra.encoder.layer.{}.attention.output.dense",
        "encoder.blocks.{}.attention_norm": "electra.encoder.layer.{}.attention.output.LayerNorm",
        "encoder.blocks.{}.ffn_in": "electra.encoder.layer.{}.intermediate.dense",
        "encoder.blocks.{}.ffn_out": "electra.encoder.layer.{}.output.dense",
        "encoder.blocks.{}.ffn_norm": "electra.encoder.layer.{}.output.LayerNorm",
    },
    heads={
        **BERT.heads,
        "PreTraining": {
            "masked.dense": "generator_predictions.dense",
            "masked.norm": "generator_predictions.LayerNorm",
            "masked.bias": "generator_lm_head.bias",
            "detector": "discriminator_predictions.dense",
            "verdict": "discriminator_predictions.dense_prediction",
        },
        "SequenceClassification": {"pooler": "classifier.dense", "output": "classifier.out_proj"},
    },
)

# These are by `model_type`. A model is exported as the first family that has its settings.
DECODERS = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3}
ENCODERS = {"bert": BERT, "electra": ELECTRA}

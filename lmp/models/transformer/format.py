"""Convert the causal Transformer to and from its stock classes in transformers, and to GGUF."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmp.data.tokenizers.base import Tokenizer
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.errors import InputError
from lmp.interop import tokenizer_json
from lmp.interop.chat_template import ChatTemplate
from lmp.interop.format import FAST_CONFIG, PROBE_TEXTS, GgufFormat, mismatch
from lmp.interop.hf_files import Files, Part, Weights
from lmp.models.parameters import padded_vocab_size
from lmp.models.transformer import TransformerSettings
from lmp.models.transformer.model import Rope, Transformer
from lmp.settings import Draft, Overrides, Settings, without_none
from lmp.terminal import log

# transformers uses these defaults for the keys that a config.json lacks.
_ASSUMED = {"tie_word_embeddings": False, "rope_theta": 10000.0, "rms_norm_eps": 1e-6}
_ASSUMED_BY_FAMILY: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048, "head_dim": None},
    "mistral": {"max_position_embeddings": 131072, "head_dim": None},
    "qwen2": {"max_position_embeddings": 32768, "head_dim": None},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
}
_MISTRAL_WINDOW = 4096
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CONTROL_TEXT = "<unk> <s> </s> <pad> [MASK]"
_MOST_POSITIONS = 512


class DecoderFormat(GgufFormat):
    settings: Settings[Any, TransformerSettings]
    network = Transformer
    model_types = tuple(_ASSUMED_BY_FAMILY)
    pipeline = "text-generation"
    config_keys = {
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
    }
    required = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "use_sliding_window": False,
        "quantization_config": None,
        "rope_type": "default",
        "partial_rotary_factor": 1,
    }

    @cached_property
    def chat(self) -> ChatTemplate | None:  # type: ignore[override]
        source = self.settings.model.chat_template
        try:
            return ChatTemplate(source, self.tokenizer) if source else None
        except InputError as error:
            log.warning(f"{error} The export has it as it is, unchecked.")
            return None

    @property
    def purpose(self) -> str:  # type: ignore[override]
        return "replies in a conversation" if self.chat else "continues text"

    @property
    def example(self) -> str:  # type: ignore[override]
        prompt = '[{"role": "user", "content": "Hello!"}]' if self.chat else '"Once upon a time"'
        return f"{prompt}, max_new_tokens=50"

    def family(self) -> str:
        """Return the family that computes the same. A Mistral without a window is a Llama."""
        model = self.settings.model
        return "qwen3" if model.qk_norm else "qwen2" if model.qkv_bias else "llama"

    def stock_class(self) -> str:
        return "AutoModelForCausalLM"

    def files(self) -> dict[str, Any]:
        model, tokenizer = self.settings.model, (self.chat or self).tokenizer
        description = tokenizer_json.describe(tokenizer)
        names = tokenizer_json.token_names(description)
        if self.family() == "llama" and model.width % model.heads:
            raise InputError(
                f"transformers' Llama needs model.heads ({model.heads}) to divide model.width "
                f"({model.width}). Only a model with model.qk_norm is free of that."
            )
        end = tokenizer.end_ids if tokenizer.other_end_ids else tokenizer.end_id
        ends = {"bos_token_id": tokenizer.start_id, "eos_token_id": end}
        return {
            "config.json": {
                "architectures": [f"{self.family().capitalize()}ForCausalLM"],
                **self.config(),
                "hidden_act": "silu",
                "attention_bias": False,
                **ends,
            },
            # Sampling is left unset: transformers warns of a stored temperature when it is greedy.
            "generation_config.json": {
                **ends,
                "pad_token_id": tokenizer.end_id,
                "suppress_tokens": tokenizer.suppressed_ids,
            },
            "tokenizer.json": description,
            "tokenizer_config.json": {
                **FAST_CONFIG,
                "bos_token": names.get(tokenizer.start_id),
                "eos_token": names.get(tokenizer.end_id),
                "pad_token": names.get(tokenizer.end_id),
                "padding_side": "left",
                "model_max_length": model.context,
                "model_input_names": ["input_ids", "attention_mask"],
                # transformers encodes a conversation as one text, with its special tokens in it.
                "split_special_tokens": not model.chat_template,
                **({"chat_template": model.chat_template} if model.chat_template else {}),
            },
        }

    def config(self) -> dict[str, Any]:
        if not (numbers := self.settings.model.rope_scaling):
            return super().config()
        scaling = dict(zip(_SCALING, (*numbers[:3], round(numbers[3])), strict=True))
        return super().config() | {"rope_scaling": {"rope_type": "llama3", **scaling}}

    def parts(self) -> Iterator[Part]:
        model, vocab_size = self.settings.model, self.tokenizer.vocab_size
        matrix = padded_vocab_size(vocab_size), model.width
        used = slice(0, vocab_size)
        yield Part("model.embed_tokens.weight", "token_embd.weight", "embedding", matrix, used)
        for layer in range(model.layers):
            for ours, (columns, splits) in _block_parts(model).items():
                whole, start = (sum(rows for _, _, rows in splits), *columns), 0
                kind = "bias" if ours.endswith("bias") else "weight"
                for hf, gguf, rows in splits:
                    names = f"model.layers.{layer}.{hf}.{kind}", f"blk.{layer}.{gguf}.{kind}"
                    yield Part(*names, f"blocks.{layer}.{ours}", whole, slice(start, start + rows))
                    start += rows
        norm = slice(0, model.width)
        yield Part("model.norm.weight", "output_norm.weight", "final_norm", (model.width,), norm)
        if not model.tied:
            yield Part("lm_head.weight", "output.weight", "head", matrix, used)

    def probe(self, model: Transformer, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
        for text in (*PROBE_TEXTS, _CONTROL_TEXT):
            ids = theirs.encode(text, verbose=False, split_special_tokens=True)
            if ids != self.tokenizer.encode_prompt(text):
                raise mismatch(f"gives other ids for {text!r}")
        length = min(_MOST_POSITIONS, model.context)
        batch = torch.tensor(
            [(self.tokenizer.encode_prompt("".join(PROBE_TEXTS)) * length)[:length]]
        )
        return {"input_ids": batch}, model.logits(model(batch))

    def add_gguf_shape(self, writer: Any) -> None:
        model = self.settings.model
        if model.qkv_bias and model.heads * model.head_width != model.width:
            raise InputError(
                "llama.cpp's Qwen2 needs the heads together to be as wide as the model. "
                "Use --format hf."
            )
        if model.chat_template:
            writer.add_chat_template(model.chat_template)
        writer.add_vocab_size(self.tokenizer.vocab_size)
        writer.add_context_length(model.context)
        writer.add_block_count(model.layers)
        writer.add_embedding_length(model.width)
        writer.add_feed_forward_length(model.ffn_width)
        writer.add_head_count(model.heads)
        writer.add_head_count_kv(model.kv_heads)
        writer.add_key_length(model.head_width)
        writer.add_value_length(model.head_width)
        writer.add_rope_dimension_count(model.head_width)
        writer.add_rope_freq_base(model.rope_base)
        writer.add_layer_norm_rms_eps(model.norm_eps)

    def gguf_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        model = self.settings.model
        for part in self.parts():
            values = self.tensor(part)
            if self.family() == "llama" and part.gguf.endswith(("attn_q.weight", "attn_k.weight")):
                # llama.cpp's Llama rotates neighbouring features, where we rotate i with i + half.
                halves = values.reshape(-1, 2, model.head_width // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            yield part.gguf, values
        if model.rope_scaling:
            rope = Rope(model)
            yield "rope_freqs.weight", (rope.frequencies(scaled=False) / rope.frequencies()).numpy()

    def for_ollama(self) -> GgufFormat:
        has_byte_fallback = tokenizer_json.describe(self.tokenizer)["model"].get("byte_fallback")
        return Dots1Format(self) if self.family() == "qwen3" and has_byte_fallback else self

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        family, window = config["model_type"], config.get("sliding_window", _MISTRAL_WINDOW)
        config = _ASSUMED | _ASSUMED_BY_FAMILY[family] | without_none(config) | _rope(config)
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        if family == "mistral" and window not in (None, config["max_position_embeddings"]):
            raise InputError(f"sliding_window is {window!r:.100}. Only null is supported.")
        return super().overrides(config) | {
            "model.qk_norm": family == "qwen3",
            "model.qkv_bias": family == "qwen2",
            "model.rope_scaling": config.get("llama3_scaling"),
        }

    @classmethod
    def read(
        cls, files: Files, config: dict[str, Any], draft: Draft[Any, TransformerSettings]
    ) -> tuple[Tokenizer, Weights]:
        tokenizer = _read_tokenizer(files, draft)
        model, weights = draft.model, Weights(files)
        model.fill(head_width=model.width // model.heads)
        model.fill(chat_template=_read_chat_template(files, tokenizer))
        if model.tied and {_EMBEDDING, _HEAD} <= weights.names:
            # transformers, too, leaves two matrices that differ untied, whatever the config says.
            model.tied = torch.equal(weights.read(_EMBEDDING), weights.read(_HEAD))
        # Older files also hold the rotary frequencies, which follow from the settings.
        parts = cls(draft, tokenizer, weights.fetch).parts()
        weights.expect(parts, spare=lambda name: name == _HEAD or name.endswith("inv_freq"))
        return tokenizer, weights


class Dots1Format(DecoderFormat):
    """This is a Qwen3 as llama.cpp's dots1 without experts, which computes the same.

    Ollama 0.24 reads the vocabulary of any `qwen3` as byte-level BPE, and so drops the spaces of
    ours. It leaves `dots1` to llama.cpp, where that has neither grouped queries nor a tied head.
    """

    def __init__(self, qwen3: DecoderFormat) -> None:
        old = self._qwen3 = qwen3.settings.model
        model = old.model_copy(update={"kv_heads": old.heads, "tied": False})
        super().__init__(replace(qwen3.settings, model=model), qwen3.tokenizer, qwen3.fetch)

    def family(self) -> str:
        return "dots1"

    def add_gguf_shape(self, writer: Any) -> None:
        super().add_gguf_shape(writer)
        writer.add_leading_dense_block_count(self._qwen3.layers)
        writer.add_expert_feed_forward_length(0)
        writer.add_expert_shared_count(0)
        writer.add_expert_weights_scale(1.0)

    def tensor(self, part: Part) -> np.ndarray:
        old = self._qwen3
        if part.ours == "head" and old.tied:
            return super().tensor(part._replace(ours="embedding"))
        if not part.ours.endswith(".qkv"):
            return super().tensor(part)
        counts = old.heads, old.kv_heads, old.kv_heads
        qkv = self.fetch(part.ours, (sum(counts) * old.head_width, old.width))
        heads = qkv.unflatten(0, (-1, old.head_width)).split(counts)
        repeated = [own.repeat_interleave(old.heads // len(own), 0) for own in heads]
        return torch.cat(repeated).flatten(0, 1)[part.rows].numpy()


def _block_parts(
    model: TransformerSettings,
) -> dict[str, tuple[list[int], list[tuple[str, str, int]]]]:
    """Map each weight of a block to its columns and to the tensors that it is split into.

    Each of those has a name in transformers, a name in GGUF and a number of rows.
    """
    width, ffn, head = model.width, model.ffn_width, model.head_width
    rows = {"q": model.heads * head, "k": model.kv_heads * head, "v": model.kv_heads * head}
    qkv = [(f"self_attn.{x}_proj", f"attn_{x}", rows[x]) for x in "qkv"]
    return {
        "attention_norm": ([], [("input_layernorm", "attn_norm", width)]),
        "qkv": ([width], qkv),
        **({"qkv_bias": ([], qkv)} if model.qkv_bias else {}),
        **{
            f"{x}_norm": ([], [(f"self_attn.{x}_norm", f"attn_{x}_norm", head)])
            for x in ("qk" if model.qk_norm else "")
        },
        "attention_out": ([rows["q"]], [("self_attn.o_proj", "attn_output", width)]),
        "ffn_norm": ([], [("post_attention_layernorm", "ffn_norm", width)]),
        "gate_up": ([width], [(f"mlp.{x}_proj", f"ffn_{x}", ffn) for x in ("gate", "up")]),
        "ffn_out": ([ffn], [("mlp.down_proj", "ffn_down", width)]),
    }


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config's RoPE settings. Their key has had two names, and so has their type's."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError("rope_scaling and rope_parameters must be JSON objects.")
    kind = rope.get("rope_type", rope.get("type"))
    others = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if kind == "llama3":
        kind, others["llama3_scaling"] = None, [rope.get(key) for key in _SCALING]
    return without_none({"rope_type": kind, **others})


def _read_chat_template(files: Files, tokenizer: ImportedTokenizer) -> str | None:
    config = files.json("tokenizer_config.json") if files.find("tokenizer_config.json") else {}
    match config.get("chat_template"):
        case _ if path := files.find("chat_template.jinja"):
            template = path.read_text("utf-8-sig", "replace")
        case str(template) if template:
            pass
        case list(named):
            usual = (own for own in named if type(own) is dict and own.get("name") == "default")
            template = str(next(usual, {}).get("template", ""))
        case _:
            return None
    # A template means the tokenizer's start and end tokens, which may not be the model's.
    names = {token["id"]: token["content"] for token in tokenizer.description["added_tokens"]}
    for key, token in (("bos_token", tokenizer.start_id), ("eos_token", tokenizer.end_id)):
        name = config.get(key, names.get(token)) or ""
        name = name.get("content") if isinstance(name, dict) else name
        if key in template and name != names.get(token):
            template = f"{{% set {key} = {json.dumps(name)} %}}{template}"
    return template or None


def _read_tokenizer(files: Files, draft: Draft) -> ImportedTokenizer:
    vocab_size = draft.tokenizer.vocab_size or 0

    def ids(key: str, name: str = "config.json") -> list[int]:
        value = files.json(name).get(key) if files.find(name) else None
        values = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int and 0 <= token < vocab_size for token in values):
            raise InputError(f"{key} in the {name} of {files.label} is not one of its ids.")
        return values

    ends = [*dict.fromkeys(ids("eos_token_id") + ids("eos_token_id", "generation_config.json"))]
    if not ends:
        raise InputError(f"The config.json of {files.label} has no eos_token_id. Add one.")
    start = (ids("bos_token_id") + ends)[0]
    description = files.json("tokenizer.json")
    try:
        return ImportedTokenizer.of(description, vocab_size, start, ends[0], None, ends[1:])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"The tokenizer.json of {files.label} is unusable: {error}.") from error

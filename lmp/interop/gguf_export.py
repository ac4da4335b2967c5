"""Write a GGUF file that stock llama.cpp runs.

llama.cpp has fixed ways to tokenize, so one of them must fit the model's tokenizer.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType

from lmp.data.chat_template import ChatTemplate
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.imported import BYTE_NAME, SPACE, stages
from lmp.errors import InputError
from lmp.interop import tokenizer_json
from lmp.interop.decoder import DecoderFormat
from lmp.interop.families import TensorNames
from lmp.models.transformer.model import Rope
from lmp.terminal import log

_FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
    "q4_0": LlamaFileType.MOSTLY_Q4_0,
}
_BLOCK = 32
_TENSORS: TensorNames = {
    "embedding": "token_embd.weight",
    "blocks.{}.attention_norm": "blk.{}.attn_norm.weight",
    "blocks.{}.qkv": ("blk.{}.attn_q.weight", "blk.{}.attn_k.weight", "blk.{}.attn_v.weight"),
    "blocks.{}.qkv_bias": ("blk.{}.attn_q.bias", "blk.{}.attn_k.bias", "blk.{}.attn_v.bias"),
    "blocks.{}.q_norm": "blk.{}.attn_q_norm.weight",
    "blocks.{}.k_norm": "blk.{}.attn_k_norm.weight",
    "blocks.{}.attention_out": "blk.{}.attn_output.weight",
    "blocks.{}.ffn_norm": "blk.{}.ffn_norm.weight",
    "blocks.{}.gate_up": ("blk.{}.ffn_gate.weight", "blk.{}.ffn_up.weight"),
    "blocks.{}.ffn_out": "blk.{}.ffn_down.weight",
    "final_norm": "output_norm.weight",
    "head": "output.weight",
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# These are llama.cpp's names for the pre-tokenizers of byte-level tokenizers.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}


def write_file(model: DecoderFormat, name: str, path: Path, dtype: str) -> None:
    with closing(GGUFWriter(path, model.model_type)) as writer:
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, model)
        _add_vocabulary(writer, model.tokenizer)
        _add_special_tokens(writer, model.tokenizer, model.chat)
        for tensor, values in _tensors(model):
            kind = _storage(tensor, values, dtype)
            writer.add_tensor(tensor, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_shape(writer: GGUFWriter, exported: DecoderFormat) -> None:
    model = exported.settings.model
    if model.qkv_bias and model.heads * model.head_width != model.width:
        raise _refusal("needs the heads of a Qwen2 together to be as wide as the model")
    if model.chat_template:
        writer.add_chat_template(model.chat_template)
    writer.add_vocab_size(exported.tokenizer.vocab_size)
    writer.add_context_length(exported.positions)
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
    if exported.model_type == "dots1":
        writer.add_leading_dense_block_count(model.layers)
        writer.add_expert_feed_forward_length(0)
        writer.add_expert_shared_count(0)
        writer.add_expert_weights_scale(1.0)


def _tensors(exported: DecoderFormat) -> Iterator[tuple[str, np.ndarray]]:
    model = exported.settings.model
    for name, ours, shape, rows in exported.parts(_TENSORS):
        values = exported.fetch(ours, shape)[rows].float().numpy()
        if exported.model_type == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp's Llama rotates neighbouring features, where we rotate i with i + half.
            halves = values.reshape(-1, 2, model.head_width // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        yield name, values
    if model.rope_scaling:
        rope = Rope(model)
        yield "rope_freqs.weight", (rope.frequencies(scaled=False) / rope.frequencies()).numpy()


def _storage(name: str, values: np.ndarray, dtype: str) -> GGMLQuantizationType:
    if dtype == "f32" or values.ndim == 1:
        return GGMLQuantizationType.F32
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise InputError(f"{name} has values too large for {dtype}. Use --dtype f32.")
    if dtype == "f16" or values.shape[1] % _BLOCK:
        return GGMLQuantizationType.F16
    # As in llama.cpp's own files, the embedding and the head keep more bits.
    return GGMLQuantizationType[dtype.upper() if name.startswith("blk.") else "Q8_0"]


def _add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    description = tokenizer_json.describe(tokenizer)
    model = description["model"]
    normalizers = {step["type"] for step in stages(description.get("normalizer"))}
    if normalizers == {"NFC"}:
        log.warning("llama.cpp does not compose accents as this tokenizer does. Give it NFC text.")
    elif normalizers:
        raise _refusal("does not lower-case or normalise text, as this tokenizer does")
    if model["type"] != "BPE":
        raise _refusal(f"has no match for a {model['type']} tokenizer")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    known = tokenizer_json.token_names(description)
    names = [known.get(token, "") for token in range(tokenizer.vocab_size)]

    if model.get("byte_fallback"):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(name, len(merges))) for name in names])
        writer.add_add_space_prefix(tokenizer.adds_space)
        names = _with_marked_spaces(names)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(description))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    added = {token["id"]: token["special"] for token in description["added_tokens"]}
    writer.add_token_list([name or f"<unused {token}>" for token, name in enumerate(names)])
    writer.add_token_types([_type(name, added.get(token)) for token, name in enumerate(names)])


def adds_start(tokenizer: Tokenizer, chat: ChatTemplate | None) -> bool:
    """Say whether llama.cpp is to put the start token before each prompt, even in a chat."""
    return tokenizer.starts_prompts and (not chat or chat.prompt().startswith(chat.bos))


def _add_special_tokens(
    writer: GGUFWriter, tokenizer: Tokenizer, chat: ChatTemplate | None
) -> None:
    if chat:
        tokenizer = chat.tokenizer
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(tokenizer.end_id)
    if tokenizer.other_end_ids:
        # llama.cpp stops at these two, and at the end tokens that it knows by name.
        writer.add_eom_token_id(tokenizer.other_end_ids[0])
        writer.add_eot_token_id(tokenizer.other_end_ids[-1])
        writer.add_array("tokenizer.ggml.eos_token_ids", tokenizer.end_ids)  # Ollama reads this.
    writer.add_add_bos_token(adds_start(tokenizer, chat))
    writer.add_add_eos_token(False)


def _with_marked_spaces(names: list[str]) -> list[str]:
    """Write spaces as U+2581, as llama.cpp does, and drop tokens that contain that character."""
    if " " not in names:
        return names
    # llama.cpp looks up every ASCII byte's token by number, or failing that by the character.
    return ["" if SPACE in name else name.replace(" ", SPACE) for name in names]


def _pre_tokenizer(description: dict[str, Any]) -> str:
    steps = stages(description.get("pre_tokenizer"))
    key = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)
    # ByteLevel splits as GPT-2 does, unless it is told to leave that to a pattern before it.
    usual = {"individual_digits": True, "add_prefix_space": False, "invert": False}
    options = usual | {"behavior": "Isolated", "use_regex": not any("pattern" in s for s in steps)}
    unusual = any(s.get(name, value) != value for s in steps for name, value in options.items())
    if key not in _PRE_TOKENIZERS or unusual:
        raise _refusal("is not known to cut text into words as this tokenizer does")
    return _PRE_TOKENIZERS[key]


def _type(name: str, special: bool | None) -> TokenType:
    if not name:
        return TokenType.UNUSED
    if special is not None:
        return TokenType.CONTROL if special else TokenType.USER_DEFINED
    return TokenType.BYTE if BYTE_NAME.fullmatch(name) else TokenType.NORMAL


def _refusal(reason: str) -> InputError:
    return InputError(
        f"This model cannot be exported as GGUF: llama.cpp {reason}. Use --format hf."
    )

"""Writing one file that stock llama.cpp runs."""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType

from lmp.errors import InputError
from lmp.interop import layout
from lmp.interop.gguf_vocabulary import add_vocabulary
from lmp.interop.stored import StoredModel
from lmp.models.shape import Shape

_FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
}
_Q8_BLOCK = 32


def write_file(stored: StoredModel, path: Path, dtype: str) -> None:
    shape, vocab_size = Shape.of(stored.settings.model), stored.tokenizer.vocab_size
    with closing(GGUFWriter(path, layout.FAMILIES[shape.qk_norm])) as writer:
        writer.add_name(stored.name)
        writer.add_file_type(_FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, shape, vocab_size)
        add_vocabulary(writer, stored.tokenizer)
        for part in layout.parts(shape, vocab_size):
            values = part.read(stored).numpy()
            if not shape.qk_norm and part.gguf.endswith(("attn_q.weight", "attn_k.weight")):
                values = _interleaved(values, shape.head_width)
            kind = _storage(part, values, dtype)
            writer.add_tensor(part.gguf, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_shape(writer: GGUFWriter, shape: Shape, vocab_size: int) -> None:
    writer.add_vocab_size(vocab_size)
    writer.add_context_length(shape.context)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_rope_dimension_count(shape.head_width)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


def _interleaved(weight: np.ndarray, head_width: int) -> np.ndarray:
    """llama.cpp's Llama turns neighbouring features; we, like its Qwen3, turn i with i + half."""
    halves = weight.reshape(-1, 2, head_width // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _storage(part: layout.Part, values: np.ndarray, dtype: str) -> GGMLQuantizationType:
    if dtype == "f32" or values.ndim == 1:
        return GGMLQuantizationType.F32
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise InputError(f"{part.ours} has values too large for {dtype}. Use --dtype f32.")
    whole_blocks = values.shape[1] % _Q8_BLOCK == 0
    return GGMLQuantizationType["Q8_0" if dtype == "q8_0" and whole_blocks else "F16"]

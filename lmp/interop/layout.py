"""What our weights and settings are called in transformers and in GGUF."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from lmp.models.parameters import table_rows
from lmp.models.shape import Shape

if TYPE_CHECKING:
    from lmp.interop.stored import StoredModel

# By whether queries and keys are normalised, which is all that tells the two apart.
FAMILIES = {True: "qwen3", False: "llama"}
CONFIG_KEYS = {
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


class Part(NamedTuple):
    """One of their tensors: some rows of one of ours, which may be fused or padded."""

    hf: str
    gguf: str
    ours: str
    whole: tuple[int, ...]
    rows: slice

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.stop - self.rows.start, *self.whole[1:]

    def read(self, stored: "StoredModel") -> Tensor:
        return stored.weight(self.ours, self.whole)[self.rows]


def parts(shape: Shape, vocab_size: int) -> Iterator[Part]:
    table = table_rows(vocab_size), shape.width
    used = slice(0, vocab_size)
    yield Part("model.embed_tokens.weight", "token_embd.weight", "embedding", table, used)
    for layer in range(shape.layers):
        for ours, (columns, pieces) in _block(shape).items():
            whole, start = (sum(rows for _, _, rows in pieces), *columns), 0
            for hf, gguf, rows in pieces:
                names = f"model.layers.{layer}.{hf}.weight", f"blk.{layer}.{gguf}.weight"
                yield Part(*names, f"blocks.{layer}.{ours}", whole, slice(start, start + rows))
                start += rows
    gains = slice(0, shape.width)
    yield Part("model.norm.weight", "output_norm.weight", "final_norm", (shape.width,), gains)
    if not shape.tied:
        yield Part("lm_head.weight", "output.weight", "head", table, used)


def _block(shape: Shape) -> dict[str, tuple[list[int], list[tuple[str, str, int]]]]:
    """For each of a block's weights, its columns, and the names and rows of its pieces."""
    width, ffn, head = shape.width, shape.ffn_width, shape.head_width
    rows = dict(zip("qkv", (heads * head for heads in shape.qkv_heads), strict=True))
    return {
        "attention_norm": ([], [("input_layernorm", "attn_norm", width)]),
        "qkv": ([width], [(f"self_attn.{x}_proj", f"attn_{x}", rows[x]) for x in "qkv"]),
        **{
            f"{x}_norm": ([], [(f"self_attn.{x}_norm", f"attn_{x}_norm", head)])
            for x in ("qk" if shape.qk_norm else "")
        },
        "attention_out": ([rows["q"]], [("self_attn.o_proj", "attn_output", width)]),
        "ffn_norm": ([], [("post_attention_layernorm", "ffn_norm", width)]),
        "gate_up": ([width], [(f"mlp.{x}_proj", f"ffn_{x}", ffn) for x in ("gate", "up")]),
        "ffn_out": ([ffn], [("mlp.down_proj", "ffn_down", width)]),
    }

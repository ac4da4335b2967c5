"""The causal Transformer: stock Qwen3, or without `qk_norm` stock Llama or Qwen2."""

import math
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.kernels.block import block_kernel, edit_of, suits
from lmp.kernels.plain import Ops, compute_dtype
from lmp.models.base import LanguageModel, Module
from lmp.models.parameters import constant, normal, parameter, vocab_matrix
from lmp.models.transformer import TransformerSettings
from lmp.settings import Settings


class Transformer(LanguageModel):
    gathers_in_16_bits = True

    def __init__(self, settings: Settings[Any, TransformerSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        model, width = settings.model, settings.model.width
        self.settings, self.norm_eps, rope = model, model.norm_eps, Rope(model)
        # With tied weights, a token's own logit starts near width × std, so that must stay small.
        std = min(0.02, 4 / width) if model.tied else 0.5
        self.embedding = vocab_matrix("embedding", normal(std), vocab_size, width)
        self.blocks = nn.ModuleList(Block(model, rope) for _ in range(model.layers))
        self.final_norm = parameter("vector", constant(1), width)
        small = normal(0.2 * width**-0.5)
        self.head = None if model.tied else vocab_matrix("head", small, vocab_size, width)
        self._rope, self._suits_kernels = rope, suits(model)

    @classmethod
    def code_edit(cls) -> str | None:
        return edit_of(Block)

    def build_tables(self) -> None:
        self._rope(self.context, self.device)

    def embed(self, ids: Tensor) -> Tensor:
        return self.ops().embed(ids, self.embedding, self.dropout_rate)

    def finish(self, hidden: Tensor) -> Tensor:
        return self.ops().rms_norm(hidden, self.final_norm, self.norm_eps)

    def start(self, padding: Tensor, capacity: int) -> "KVCache":
        return KVCache(self, padding, capacity)

    @torch.no_grad()
    def step(self, ids: Tensor, state: "KVCache") -> Tensor:
        state.check(self, ids)
        hidden = state.ops.embed(ids, self.embedding, 0.0)
        for block, past in zip(self.blocks, state.layers, strict=True):
            hidden = block.forward(hidden, past)  # not block(...), which may be compiled
        state.length += ids.shape[1]
        hidden = state.ops.rms_norm(hidden[:, -1], self.final_norm, self.norm_eps)
        return self.logits(hidden, state.ops)

    def ops(self, *, frozen: bool = False) -> Ops:
        return super().ops(frozen=frozen) if self._suits_kernels else Ops()

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self.embedding], [self.final_norm, self.output_weight]

    def flops_per_token(self) -> int:
        model = self.settings
        attention = model.layers * model.heads * model.head_width * model.context
        return super().flops_per_token() + 12 * attention

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        model = self.settings
        attention = (3 * model.heads + 4 * model.kv_heads) * model.head_width
        size = 2 * (4 + value_bytes) * model.width + value_bytes * (attention + 3 * model.ffn_width)
        return size if fused else 2 * size  # Unfused operations keep intermediate results too.


class Block(Module):
    """Attention, then a SwiGLU feed-forward layer, each normalised first and added to its input."""

    def __init__(self, model: TransformerSettings, rope: "Rope") -> None:
        super().__init__(model.dropout)
        self.width, self.ffn_width, self.norm_eps = model.width, model.ffn_width, model.norm_eps
        self.heads, self.kv_heads, self.head_width = model.heads, model.kv_heads, model.head_width
        self.rope, width, head_width = rope, model.width, model.head_width
        # With output projections of zero, every block starts as the identity.
        unit, zero, one = normal(width**-0.5), constant(0), constant(1)
        self.attention_norm = parameter("vector", one, width)
        self.qkv = parameter("matrix", unit, (self.heads + 2 * self.kv_heads) * head_width, width)
        self.qkv_bias = parameter("vector", zero, len(self.qkv)) if model.qkv_bias else None
        self.q_norm = parameter("vector", one, head_width) if model.qk_norm else None
        self.k_norm = parameter("vector", one, head_width) if model.qk_norm else None
        self.attention_out = parameter("matrix", zero, width, self.heads * head_width)
        self.ffn_norm = parameter("vector", one, width)
        self.gate_up = parameter("matrix", unit, 2 * self.ffn_width, width)
        self.ffn_out = parameter("matrix", zero, width, self.ffn_width)

    def forward(self, x: Tensor, past: "LayerCache | None" = None) -> Tensor:
        rope = self.rope(past.cache.capacity if past else x.shape[1], x.device)
        # On a CPU, a kernel computes all that follows. Edit this class, and it steps aside.
        if self.kernels and (output := block_kernel(self, x, rope, past)) is not None:
            return output
        dropout = 0.0 if past else self.dropout_rate

        qkv = F.linear(self.rms_norm(x, self.attention_norm), self.qkv, self.qkv_bias)
        x = x + F.dropout(F.linear(self.attention(qkv, rope, past), self.attention_out), dropout)

        gate, up = F.linear(self.rms_norm(x, self.ffn_norm), self.gate_up).chunk(2, -1)
        return x + F.dropout(F.linear(F.silu(gate) * up, self.ffn_out), dropout)

    def attention(self, qkv: Tensor, rope: Tensor, past: "LayerCache | None") -> Tensor:
        """Apply QK-norm, rotary positions and causal attention to [batch, time, features]."""
        time, mask = qkv.shape[1], None
        heads = self.heads, self.kv_heads, self.kv_heads
        q, k, v = qkv.unflatten(-1, (-1, self.head_width)).split(heads, 2)
        if past:
            rope, mask = rope[past.cache.positions(time)], past.cache.mask(time)
        q = self.rotate(self.rms_norm(q, self.q_norm), rope).to(v.dtype)
        k = self.rotate(self.rms_norm(k, self.k_norm), rope).to(v.dtype)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if past:
            k, v = past.extend(k, v)
        causal, grouped = not past or (mask is None and time > 1), self.heads != self.kv_heads
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
        return mixed.transpose(1, 2).flatten(2)

    def rms_norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, self.norm_eps)

    def rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        """Rotate each pair of features (i, i + half) of a head by its position's angle."""
        (first, second), (cos, sin) = x.chunk(2, -1), rope.unsqueeze(-2).chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


class Rope:
    """The cosines, then the sines, of every position. It is no buffer, so nothing casts it."""

    def __init__(self, model: TransformerSettings) -> None:
        self.base, self.head_width, self.context = model.rope_base, model.head_width, model.context
        self.scaling, self.table = model.rope_scaling, torch.empty(0)

    def __call__(self, length: int, device: torch.device) -> Tensor:
        if len(self.table) < length or self.table.device != device:
            # A table made while generating must still be usable for training.
            with torch.inference_mode(False):
                angles = torch.arange(max(length, self.context))[:, None] * self.frequencies()
                self.table = torch.cat((angles.cos(), angles.sin()), -1).to(device)
        return self.table[:length]

    def frequencies(self, *, scaled: bool = True) -> Tensor:
        frequencies = 1 / self.base ** (torch.arange(0, self.head_width, 2) / self.head_width)
        if not (scaled and self.scaling):
            return frequencies
        # A frequency is kept if it makes `high` turns in the original context, slowed by `factor`
        # if it makes fewer than `low`, and blended in between.
        factor, low, high, context = self.scaling
        kept = ((context * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / factor, frequencies, kept)


class KVCache:
    """The keys and values that attention keeps between decoding steps. Padding is on the left."""

    def __init__(self, model: Transformer, padding: Tensor, capacity: int) -> None:
        if padding.ndim != 1 or (padding < 0).any():
            raise ValueError("Padding must be one count for each sequence, and none negative")
        self.model, self.ops = model, model.ops(frozen=True)
        self.padding, self.padded = padding.to(model.device, torch.long), bool(padding.any())
        self.capacity, self.length = capacity, 0
        size = 2, len(padding), model.settings.kv_heads, capacity, model.settings.head_width
        new = partial(model.embedding.new_empty, size, dtype=compute_dtype(model.embedding))
        # Without a reference cycle, the memory is freed as soon as the decoding ends.
        self.layers = [LayerCache(weakref.proxy(self), new()) for _ in model.blocks]

    def check(self, model: Transformer, ids: Tensor) -> None:
        """Refuse what would make a kernel write outside the cache."""
        (batch, time), free = ids.shape, self.capacity - self.length
        if model is not self.model:
            raise ValueError("This decoding state was started by another model")
        if batch != len(self.padding) or not 0 < time <= free:
            raise ValueError(
                f"{batch} sequences of {time} tokens do not fit a cache of {len(self.padding)} "
                f"sequences with {free} free positions"
            )

    def positions(self, time: int) -> Tensor:
        """Return where the next `time` tokens stand in their own sequences, as [batch, time]."""
        slots = torch.arange(self.length, self.length + time, device=self.padding.device)
        return (slots - self.padding[:, None]).clamp_min(0)

    def mask(self, time: int) -> Tensor | None:
        """Return the attention mask of the next `time` tokens, or None if causality says it all."""
        if not self.padded and (time == 1 or self.length == 0):
            return None
        keys = torch.arange(self.length + time, device=self.padding.device)
        queries = keys[self.length :, None]
        # Padding sees itself, because a query that sees nothing gives NaN on some devices.
        first = torch.minimum(self.padding[:, None, None, None], queries)
        return (first <= keys) & (keys <= queries)

    def reorder(self, rows: Tensor) -> None:
        """Keep these sequences of the batch, in this order. One may be kept several times."""
        rows = rows.to(self.padding.device)
        for layer in self.layers:
            filled = layer.store[..., : self.length, :].index_select(1, rows)
            if len(rows) != len(self.padding):
                layer.store = filled.new_empty(*filled.shape[:3], *layer.store.shape[3:])
            layer.store[..., : self.length, :] = filled
        self.padding = self.padding[rows]


@dataclass
class LayerCache:
    """One block's part of a cache."""

    cache: KVCache
    store: Tensor
    """This holds the keys and the values, as [2, batch, kv_heads, capacity, head_width]."""
    kernel: Any = None
    """The block's kernel keeps its packed weights here until the decoding ends."""

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all that there are so far."""
        known = self.cache.length
        all_keys, all_values = self.store[..., : known + keys.shape[2], :]
        all_keys[:, :, known:] = keys
        all_values[:, :, known:] = values
        return all_keys, all_values

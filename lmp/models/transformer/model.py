"""The causal Transformer: stock Qwen3, or without `qk_norm` stock Llama or Qwen2.

This file is the whole model, from the top down. On a CPU, kernels compute those parts of a block
that are as they stand here. A part that is edited, replaced or hooked runs as it is written.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.kernels.block import block_kernel, suits
from lmp.kernels.stock import edit_of, is_stock_class
from lmp.models.base import LanguageModel, Module
from lmp.models.parameters import Initializer, constant, normal, parameter, vocab_matrix
from lmp.models.transformer import TransformerSettings
from lmp.models.transformer.cache import KVCache, LayerCache, Span
from lmp.settings import Settings

# Checkpoints, seeds and exports know a block's parameters by the names on the right.
STORED_NAMES = {
    "attention_norm.weight": "attention_norm",
    "attention.qkv.weight": "qkv",
    "attention.qkv.bias": "qkv_bias",
    "attention.q_norm.weight": "q_norm",
    "attention.k_norm.weight": "k_norm",
    "attention.out.weight": "attention_out",
    "ffn_norm.weight": "ffn_norm",
    "feed_forward.gate_up.weight": "gate_up",
    "feed_forward.out.weight": "ffn_out",
}


class Transformer(LanguageModel):
    gathers_in_16_bits = True

    def __init__(self, settings: Settings[Any, TransformerSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.settings = model = settings.model
        width = model.width
        # With tied weights, a token's own logit starts near width × std, so that must stay small.
        std = min(0.02, 4 / width) if model.tied else 0.5
        self.embedding = vocab_matrix("embedding", normal(std), vocab_size, width)
        self._rope = Rope(model)
        self.blocks = nn.ModuleList(self.new_block(model, self._rope) for _ in range(model.layers))
        self.final_norm = parameter("vector", constant(1), width)
        small = normal(0.2 * width**-0.5)
        self.head = None if model.tied else vocab_matrix("head", small, vocab_size, width)
        self._suits_kernels = suits(model)

    @classmethod
    def new_block(cls, model: TransformerSettings, rope: "Rope") -> "Block":
        return Block(model, Attention(model, rope), FeedForward(model))

    @classmethod
    def code_edit(cls) -> str | None:
        return edit_of(Block, Attention, FeedForward, Linear, RmsNorm, Span)

    def stored_name(self, path: str) -> str:
        within_block = path.split(".", 2)[-1]
        return path.removesuffix(within_block) + STORED_NAMES.get(within_block, within_block)

    def use_kernels(self, wanted: bool = True) -> None:
        super().use_kernels(wanted and self._suits_kernels and is_stock_class(Span, "Span"))

    def is_linear(self, layer: nn.Module) -> bool:
        return type(layer) in (Linear, nn.Linear)

    def parts_of(self, path: str) -> Sequence[int]:
        model, (outputs,) = self.settings, super().parts_of(path)
        if path.endswith("attention.qkv"):
            return [n * model.head_width for n in (model.heads, model.kv_heads, model.kv_heads)]
        return [outputs // 2] * 2 if path.endswith("gate_up") else [outputs]

    def tables(self) -> list[nn.Parameter]:
        return [table for table in (self.embedding, self.head) if table is not None]

    def build_tables(self) -> None:
        self._rope(self.context, self.device)

    def embed(self, ids: Tensor) -> Tensor:
        return self.ops().embed(ids, self.embedding, self.dropout_rate)

    def finish(self, hidden: Tensor) -> Tensor:
        return self.ops().rms_norm(hidden, self.final_norm, self.settings.norm_eps)

    def start(self, padding: Tensor, capacity: int) -> KVCache:
        return KVCache(self, padding, capacity)

    @torch.no_grad()
    def step(self, ids: Tensor, state: KVCache) -> Tensor:
        state.check(self, ids)
        hidden = state.ops.embed(ids, self.embedding, 0.0)
        for block, past in zip(self.blocks, state.layers, strict=True):
            hidden = block.forward(hidden, past)  # not block(...), which may be compiled
        state.length += ids.shape[1]
        hidden = state.ops.rms_norm(hidden[:, -1], self.final_norm, self.settings.norm_eps)
        return self.logits(hidden, state.ops)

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
    """Attention, then a feed-forward layer, each normalised first and added to its input."""

    def __init__(
        self, model: TransformerSettings, attention: nn.Module, feed_forward: nn.Module
    ) -> None:
        super().__init__(model.dropout)
        self.attention_norm = RmsNorm(model.width, model.norm_eps)
        self.attention = attention
        self.ffn_norm = RmsNorm(model.width, model.norm_eps)
        self.feed_forward = feed_forward

    def forward(self, x: Tensor, past: LayerCache | None = None) -> Tensor:
        if self.kernels and (output := block_kernel(self, x, past)) is not None:
            return output
        dropout = 0.0 if past else self.dropout_rate
        x = x + F.dropout(self.attention(self.attention_norm(x), past), dropout)
        return x + F.dropout(self.feed_forward(self.ffn_norm(x)), dropout)


class Attention(nn.Module):
    """Causal self-attention, with rotary positions, grouped queries and optional QK-norm."""

    def __init__(self, settings: TransformerSettings, rope: "Rope") -> None:
        super().__init__()
        self.settings = settings
        self.rope = rope
        width, head_width = settings.width, settings.head_width
        features = (settings.heads + 2 * settings.kv_heads) * head_width
        self.qkv = Linear(width, features, normal(width**-0.5), bias=settings.qkv_bias)
        self.q_norm = RmsNorm(head_width, settings.norm_eps) if settings.qk_norm else None
        self.k_norm = RmsNorm(head_width, settings.norm_eps) if settings.qk_norm else None
        # With output projections of zero, every block starts as the identity.
        self.out = Linear(settings.heads * head_width, width, constant(0))

    def forward(self, x: Tensor, past: LayerCache | None = None) -> Tensor:
        return self.out(self.mix(self.qkv(x), past))

    def mix(self, qkv: Tensor, past: LayerCache | None) -> Tensor:
        """Turn the projected [batch, time, features] into the heads' outputs, side by side."""
        settings, time = self.settings, qkv.shape[1]
        heads = settings.heads, settings.kv_heads, settings.kv_heads
        q, k, v = qkv.unflatten(-1, (-1, settings.head_width)).split(heads, 2)
        q = self.q_norm(q) if self.q_norm else q
        k = self.k_norm(k) if self.k_norm else k

        span = past.cache.span(time) if past else Span(0, time, qkv.device)
        angles = span.of_queries(self.rope(span.end, qkv.device))
        q = self.rotate(q, angles).to(v.dtype)
        k = self.rotate(k, angles).to(v.dtype)

        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if past:
            k, v = past.extend(k, v)
        return self.attend(q, k, v, span).transpose(1, 2).flatten(2)

    def rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        """Rotate each pair of features (i, i + half) of a head by its position's angle."""
        first, second = x.chunk(2, -1)
        cos, sin = angles.unsqueeze(-2).chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
        """Mix the values for each query. All are [batch, heads, tokens, head width]."""
        grouped = self.settings.heads != self.settings.kv_heads
        mask = span.visible if span.needs_mask else None
        causal = mask is None and span.start == 0
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.settings = settings
        self.gate_up = Linear(settings.width, 2 * settings.ffn_width, normal(settings.width**-0.5))
        self.out = Linear(settings.ffn_width, settings.width, constant(0))

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.out(F.silu(gate) * up)


class Linear(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, initializer: Initializer, bias: bool = False
    ) -> None:
        super().__init__()
        self.weight = parameter("matrix", initializer, outputs, inputs)
        self.bias = parameter("vector", constant(0), outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter("vector", constant(1), width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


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

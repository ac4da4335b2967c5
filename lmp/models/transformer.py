"""The causal Transformer: stock Qwen3, or stock Llama when `qk_norm` is off."""

from typing import Self

import torch
from torch import Tensor, nn

from lmp.config.schema import ModelSettings, Settings
from lmp.kernels.operations import fastest
from lmp.models.cache import KeyValueCache, LayerCache
from lmp.models.head import compute_dtype
from lmp.models.network import LanguageModel, Module
from lmp.models.operations import BlockWeights, Operations
from lmp.models.parameters import constant, normal, parameter, table
from lmp.models.shape import Shape


def _gain(width: int) -> nn.Parameter:
    return parameter("vector", constant(1), width)


class Rotary:
    """Cosines, then sines, of every position. Not a buffer, so no wrapper casts or syncs it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.table = torch.empty(0)

    def __call__(self, length: int, device: torch.device) -> Tensor:
        if len(self.table) < length or self.table.device != device:
            # A table made while generating must still be usable for training.
            with torch.inference_mode(False):
                self.table = self._compute(max(length, self.shape.context)).to(device)
        return self.table[:length]

    def _compute(self, length: int) -> Tensor:
        width = self.shape.head_width
        rates = 1 / self.shape.rope_base ** (torch.arange(0, width, 2) / width)
        angles = torch.arange(length)[:, None] * rates
        return torch.cat((angles.cos(), angles.sin()), -1)


class Block(Module):
    """Attention, then a SwiGLU feed-forward layer, each normalised first and added to its input."""

    def __init__(self, shape: Shape, rotary: Rotary) -> None:
        super().__init__(shape.dropout)
        self.shape, self.rotary = shape, rotary
        width, head_width = shape.width, shape.head_width
        # With outputs of zero, every block starts as the identity.
        unit, zero = normal(width**-0.5), constant(0)
        self.attention_norm = _gain(width)
        self.qkv = parameter("matrix", unit, sum(shape.qkv_heads) * head_width, width)
        self.q_norm = _gain(head_width) if shape.qk_norm else None
        self.k_norm = _gain(head_width) if shape.qk_norm else None
        self.attention_out = parameter("matrix", zero, width, shape.heads * head_width)
        self.ffn_norm = _gain(width)
        self.gate_up = parameter("matrix", unit, 2 * shape.ffn_width, width)
        self.ffn_out = parameter("matrix", zero, width, shape.ffn_width)

    def weights(self) -> BlockWeights:
        return BlockWeights(*(getattr(self, name) for name in BlockWeights._fields))

    def forward(self, hidden: Tensor) -> Tensor:
        ops = fastest(self.shape, self.qkv) if self.kernels else Operations(self.shape)
        turns = self.rotary(hidden.shape[1], hidden.device)
        return self.as_block(ops.block, hidden, self.weights(), turns, self.dropout)


class Decoding(KeyValueCache):
    """A cache, with the operations and weights chosen for as long as it is in use."""

    def __init__(
        self,
        ops: Operations,
        blocks: list[BlockWeights],
        padding: Tensor,
        capacity: int,
        like: Tensor,
    ) -> None:
        super().__init__(ops.shape, padding, capacity, like)
        self.ops, self.blocks = ops, blocks


class Transformer(LanguageModel):
    def __init__(self, settings: ModelSettings, vocab_size: int) -> None:
        shape = Shape.of(settings)
        super().__init__(shape.dropout)
        self.shape, self.vocab_size, width = shape, vocab_size, shape.width
        self.context = self.reach = shape.context
        self.rotary = Rotary(shape)
        # A token's own logit starts near width × std in a tied table, so that must stay small.
        start = normal(min(0.02, 4 / width) if shape.tied else 0.5)
        self.embedding = table("head" if shape.tied else "embedding", start, vocab_size, width)
        self.blocks = nn.ModuleList(Block(shape, self.rotary) for _ in range(shape.layers))
        self.final_norm = _gain(width)
        small = normal(0.2 * width**-0.5)
        self.head = None if shape.tied else table("head", small, vocab_size, width)

    @classmethod
    def of(cls, settings: Settings, vocab_size: int) -> Self:
        return cls(settings.model, vocab_size)

    @property
    def output_table(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self.embedding], [self.final_norm, self.output_table]

    def flops_per_token(self) -> int:
        shape = self.shape
        attention = shape.layers * shape.heads * shape.head_width * shape.context
        return 6 * (self.weight_count("matrix") + self.vocab_size * shape.width) + 12 * attention

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        shape = self.shape
        attention = (2 * sum(shape.qkv_heads) + shape.heads) * shape.head_width
        size = 2 * (4 + value_bytes) * shape.width + value_bytes * (attention + 3 * shape.ffn_width)
        return size if fused else 2 * size  # unfused operations keep intermediate results too

    def primitives(self, *, frozen: bool = False) -> Operations:
        if self.kernels:
            return fastest(self.shape, self.final_norm, frozen=frozen)
        return Operations(self.shape)

    def embed(self, ids: Tensor) -> Tensor:
        return self.primitives().embed(ids, self.embedding, self.dropout)

    def finish(self, hidden: Tensor) -> Tensor:
        return self.primitives().fork(hidden, self.final_norm)[1]

    def start(self, padding: Tensor, capacity: int) -> Decoding:
        like = self.embedding.new_empty(0, dtype=compute_dtype(self.embedding))
        blocks = [block.weights() for block in self.blocks if isinstance(block, Block)]
        return Decoding(self.primitives(frozen=True), blocks, padding, capacity, like)

    @torch.no_grad()
    def step(self, ids: Tensor, state: Decoding) -> Tensor:
        if state.ops.shape is not self.shape:
            raise ValueError("This decoding state was started by another model")
        state.check_room(ids)
        ops, turns = state.ops, self.rotary(state.capacity, ids.device)
        hidden = ops.embed(ids, self.embedding, 0.0)
        for weights, store in zip(state.blocks, state.store, strict=True):
            hidden = ops.block(hidden, weights, turns, 0.0, LayerCache(state, store))
        state.length += ids.shape[1]
        return self.logits(ops.fork(hidden[:, -1], self.final_norm)[1], ops)

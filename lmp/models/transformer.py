"""The causal Transformer: stock Qwen3, or stock Llama when `qk_norm` is off."""

import torch
from torch import Tensor, nn

from lmp.config.schema import ModelSettings
from lmp.models.base import Role
from lmp.models.cache import KeyValueCache, LayerCache
from lmp.models.head import compute_dtype
from lmp.models.kernels.operations import fastest
from lmp.models.operations import BlockWeights, Operations
from lmp.models.recompute import recomputed
from lmp.models.shape import Shape
from lmp.seeding import derive_seed

VOCAB_MULTIPLE = 64


def table_rows(vocab_size: int) -> int:
    """Of the embedding and the head, which are padded."""
    return -(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def _parameter(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))


class Rotary:
    """Cosines, then sines, of every position. Not a buffer, so no wrapper casts or syncs it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.table = self._compute(0)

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


class Block(nn.Module):
    """Attention, then a SwiGLU feed-forward layer, each normalised first and added to its input."""

    def __init__(self, shape: Shape, rotary: Rotary) -> None:
        super().__init__()
        self.shape, self.rotary = shape, rotary
        self.recompute = self.kernels = False
        self.attention_norm = _parameter(shape.width)
        self.qkv = _parameter(sum(shape.qkv_heads) * shape.head_width, shape.width)
        self.q_norm = _parameter(shape.head_width) if shape.qk_norm else None
        self.k_norm = _parameter(shape.head_width) if shape.qk_norm else None
        self.attention_out = _parameter(shape.width, shape.heads * shape.head_width)
        self.ffn_norm = _parameter(shape.width)
        self.gate_up = _parameter(2 * shape.ffn_width, shape.width)
        self.ffn_out = _parameter(shape.width, shape.ffn_width)

    def weights(self) -> BlockWeights:
        return BlockWeights(*(getattr(self, name) for name in BlockWeights._fields))

    def forward(self, hidden: Tensor) -> Tensor:
        ops = fastest(self.shape, self.qkv) if self.kernels else Operations(self.shape)
        turns = self.rotary(hidden.shape[1], hidden.device)
        dropout = self.shape.dropout if self.training else 0.0
        if self.recompute and torch.is_grad_enabled():
            return recomputed(ops.block, hidden, self.weights(), turns, dropout)
        return ops.block(hidden, self.weights(), turns, dropout)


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


class Transformer(nn.Module):
    """Parameters start undefined: load them, or fill each from `initial_value`."""

    def __init__(self, settings: ModelSettings, vocab_size: int) -> None:
        super().__init__()
        self.shape = shape = Shape.of(settings)
        self.vocab_size = vocab_size
        rows = table_rows(vocab_size)
        self.rotary = Rotary(shape)
        self.embedding = _parameter(rows, shape.width)
        self.blocks = nn.ModuleList(Block(shape, self.rotary) for _ in range(shape.layers))
        self.final_norm = _parameter(shape.width)
        self.head = None if shape.tied else _parameter(rows, shape.width)
        self._sizes = {name: value.shape for name, value in self.named_parameters()}
        self._recompute = self._kernels = False

    @property
    def recompute(self) -> bool:
        """Whether blocks repeat their forward pass, instead of keeping its results for backward."""
        return self._recompute

    @recompute.setter
    def recompute(self, value: bool) -> None:
        self._recompute = value
        for block in self._blocks():
            block.recompute = value

    @property
    def kernels(self) -> bool:
        """Whether to use the compiled CPU kernels wherever they apply."""
        return self._kernels

    @kernels.setter
    def kernels(self, value: bool) -> None:
        self._kernels = value
        for block in self._blocks():
            block.kernels = value

    @property
    def output_table(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def _blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that are used before the blocks, and those that are used after them."""
        return [self.embedding], [self.final_norm, self.output_table]

    def roles(self) -> dict[str, Role]:
        tables: dict[str, Role] = {
            "embedding": "head" if self.shape.tied else "embedding",
            "head": "head",
        }
        return {
            name: tables.get(name, "matrix" if len(size) == 2 else "vector")
            for name, size in self._sizes.items()
        }

    def initial_value(self, name: str, seed: int) -> Tensor:
        """The start value of one parameter, which depends on no other."""
        size, kind = self._sizes[name], name.rpartition(".")[2]
        if len(size) == 1:
            return torch.ones(size)
        if kind in ("attention_out", "ffn_out"):
            # Every block starts as the identity.
            return torch.zeros(size)
        # A token's own logit starts near width × std in a tied table, so that must stay small.
        embedding_std = min(0.02, 4 / self.shape.width) if self.shape.tied else 0.5
        unit = self.shape.width**-0.5
        std = {"embedding": embedding_std, "head": 0.2 * unit}.get(kind, unit)
        generator = torch.Generator().manual_seed(derive_seed(seed, "init", name))
        value = torch.empty(size).normal_(0, std, generator=generator)
        if kind in ("embedding", "head"):
            value[self.vocab_size :] = 0
        return value

    def flops_per_token(self) -> int:
        """Of one forward and backward pass, counting attention over the whole context."""
        shape, roles = self.shape, self.roles()
        matrices = sum(self._sizes[name].numel() for name in roles if roles[name] == "matrix")
        attention = shape.layers * shape.heads * shape.head_width * shape.context
        return 6 * (matrices + self.vocab_size * shape.width) + 12 * attention

    def _operations(self, *, frozen: bool = False) -> Operations:
        if self.kernels:
            return fastest(self.shape, self.final_norm, frozen=frozen)
        return Operations(self.shape)

    def embed(self, ids: Tensor) -> Tensor:
        dropout = self.shape.dropout if self.training else 0.0
        return self._operations().embed(ids, self.embedding, dropout)

    def finish(self, hidden: Tensor) -> Tensor:
        return self._operations().fork(hidden, self.final_norm)[1]

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.finish(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._operations().linear(hidden, self.output_table)[..., : self.vocab_size].float()

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy summed over the targets that are not `IGNORED`."""
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        return self._operations().cross_entropy(hidden, self.output_table, targets, self.vocab_size)

    def start(self, padding: Tensor, capacity: int) -> Decoding:
        """Begin decoding. The weights and the precision must not change until it ends."""
        like = self.embedding.new_empty(0, dtype=compute_dtype(self.embedding))
        blocks = [block.weights() for block in self._blocks()]
        return Decoding(self._operations(frozen=True), blocks, padding, capacity, like)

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
        _, last = ops.fork(hidden[:, -1], self.final_norm)
        return ops.linear(last, self.output_table)[:, : self.vocab_size].float()

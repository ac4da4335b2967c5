"""Recurrent language models: embedding, projection, stacked layers, projection, head."""

import sys
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from lmp.config.schema import ModelSettings, Settings, chosen
from lmp.models.cells import FUSED, SMALL, BlockGated, Fused
from lmp.models.layers import Linear
from lmp.models.network import LanguageModel, Module
from lmp.models.parameters import table
from lmp.models.primitives import Primitives


class Block(Module):
    def __init__(self, model: ModelSettings) -> None:
        super().__init__(chosen(model.dropout))
        self.residual, kind, width = model.residual, model.kind, chosen(model.width)
        self.layer = (
            Fused(kind, width, width)
            if kind in FUSED
            else BlockGated(kind, width, width, chosen(model.cells))
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.as_block(lambda x: self.carry(x, None)[0], hidden)

    def carry(self, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        output, state = self.layer(hidden, state)
        output = hidden + output if self.residual else output
        return self.primitives().dropout(output, self.dropout).contiguous(), state


@dataclass
class Memory:
    """The state of each layer, once it has read anything."""

    ops: Primitives
    padding: Tensor
    capacity: int
    layers: list[Tensor | None]
    length: int = 0

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.padding.device)
        self.padding = self.padding[rows]
        self.layers = [state if state is None else state[:, rows] for state in self.layers]


class RecurrentModel(LanguageModel):
    reach = sys.maxsize

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        model = settings.model
        super().__init__(chosen(model.dropout))
        self.vocab_size, self.context = vocab_size, chosen(model.context)
        self.width, outer = chosen(model.width), chosen(model.embedding_width)
        self._embedding_width = outer
        self.embedding = table("head" if model.tied else "embedding", SMALL, vocab_size, outer)
        self.entry = Linear(outer, self.width, SMALL)
        self.blocks = nn.ModuleList(Block(model) for _ in range(chosen(model.layers)))
        self.exit = Linear(self.width, outer, SMALL)
        self.head = None if model.tied else table("head", SMALL, vocab_size, outer)

    @property
    def output_table(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        before = [self.embedding, *self.entry.parameters()]
        return [*before], [*self.exit.parameters(), self.output_table]

    def flops_per_token(self) -> int:
        return 6 * (self.weight_count("matrix") + self.vocab_size * self._embedding_width)

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        return 4 * 20 * self.width

    def embed(self, ids: Tensor, ops: Primitives | None = None) -> Tensor:
        ops = ops or self.primitives()
        embedded = ops.embed(ids, self.embedding, self.dropout)
        return ops.dropout(self.entry(embedded, ops).tanh(), self.dropout).float()

    def finish(self, hidden: Tensor, ops: Primitives | None = None) -> Tensor:
        ops = ops or self.primitives()
        return ops.dropout(self.exit(hidden, ops).tanh(), self.dropout)

    def start(self, padding: Tensor, capacity: int) -> Memory:
        ops = self.primitives(frozen=True)
        return Memory(ops, padding.to(self.device), capacity, [None] * len(self.blocks))

    @torch.no_grad()
    def read(self, ids: Tensor, memory: Memory) -> Tensor:
        """What `forward` gives for `ids`, but after all that `memory` has read."""
        begins = memory.padding - memory.length
        edges = {0, ids.shape[1], *begins.clamp(0, ids.shape[1]).tolist()}
        embedded, outputs = self.embed(ids, memory.ops), []
        for first, last in pairwise(sorted(edges)):
            hidden, begun = embedded[:, first:last], (begins < last)[:, None]
            for number, block in enumerate(self.blocks):
                hidden, state = block.carry(hidden, memory.layers[number])  # type: ignore[operator]
                memory.layers[number] = state * begun  # padding leaves no trace
            outputs.append(hidden)
        memory.length += ids.shape[1]
        return self.finish(torch.cat(outputs, 1), memory.ops)

    @torch.no_grad()
    def step(self, ids: Tensor, state: Memory) -> Tensor:
        return self.logits(self.read(ids, state)[:, -1], state.ops)

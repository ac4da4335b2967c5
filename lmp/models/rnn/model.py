"""A recurrent language model is an embedding, layers between two projections, and a head."""

import sys
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lmp.kernels.plain import Ops
from lmp.models.base import LanguageModel, Module
from lmp.models.layers import Linear
from lmp.models.parameters import vocab_matrix
from lmp.models.rnn import BlockLstmSettings, RnnSettings
from lmp.models.rnn.cells import SMALL, BlockGated, Fused
from lmp.settings import Settings


class Block(Module):
    def __init__(self, model: RnnSettings) -> None:
        super().__init__(model.dropout)
        self.residual, sizes = model.residual, (model.kind, model.width, model.width)
        cells = model.cells if isinstance(model, BlockLstmSettings) else None
        self.layer = BlockGated(*sizes, cells) if cells else Fused(*sizes)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.carry(hidden, None)[0]

    def carry(self, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        output, state = self.layer(hidden, state)
        output = hidden + output if self.residual else output
        return self.ops().dropout(output, self.dropout_rate).contiguous(), state


@dataclass
class Memory:
    """This decoding state holds each layer's recurrent state, or None before the first token."""

    ops: Ops
    padding: Tensor
    capacity: int
    layers: list[Tensor | None]
    length: int = 0

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.padding.device)
        self.padding = self.padding[rows]
        self.layers = [state if state is None else state[:, rows] for state in self.layers]


class RecurrentModel(LanguageModel):
    carries_state = True
    max_seq_len = sys.maxsize

    def __init__(self, settings: Settings[Any, RnnSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        model, outer = settings.model, settings.model.embedding_width
        self.embedding = vocab_matrix("embedding", SMALL, vocab_size, outer)
        self.entry = Linear(outer, self.width, SMALL)
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.layers))
        self.exit = Linear(self.width, outer, SMALL)
        self.head = None if model.tied else vocab_matrix("head", SMALL, vocab_size, outer)

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        before = [self.embedding, *self.entry.parameters()]
        return [*before], [*self.exit.parameters(), self.output_weight]

    def embed(self, ids: Tensor, ops: Ops | None = None) -> Tensor:
        ops = ops or self.ops()
        embedded = ops.embed(ids, self.embedding, self.dropout_rate)
        return ops.dropout(self.entry(embedded, ops).tanh(), self.dropout_rate).float()

    def finish(self, hidden: Tensor, ops: Ops | None = None) -> Tensor:
        ops = ops or self.ops()
        return ops.dropout(self.exit(hidden, ops).tanh(), self.dropout_rate)

    def start(self, padding: Tensor, capacity: int) -> Memory:
        ops = self.ops(frozen=True)
        return Memory(ops, padding.to(self.device), capacity, [None] * len(self.blocks))

    @torch.no_grad()
    def read(self, ids: Tensor, memory: Memory) -> Tensor:
        """Return the hidden states of `ids`, continuing from `memory` and updating it."""
        begins = memory.padding - memory.length
        edges = {0, ids.shape[1], *begins.clamp(0, ids.shape[1]).tolist()}
        embedded, outputs = self.embed(ids, memory.ops), []
        for first, last in pairwise(sorted(edges)):
            hidden, begun = embedded[:, first:last], (begins < last)[:, None]
            for number, block in enumerate(self.blocks):
                hidden, state = block.carry(hidden, memory.layers[number])  # type: ignore[operator]
                memory.layers[number] = state * begun  # padding must not change the state
            outputs.append(hidden)
        memory.length += ids.shape[1]
        return self.finish(torch.cat(outputs, 1), memory.ops)

    @torch.no_grad()
    def step(self, ids: Tensor, state: Memory) -> Tensor:
        return self.logits(self.read(ids, state)[:, -1], state.ops)

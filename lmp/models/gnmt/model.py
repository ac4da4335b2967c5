"""GNMT is two residual stacks of LSTMs, joined by normalised Bahdanau attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lmp.kernels.plain import Ops, within
from lmp.models.base import Module, TranslationState, Translator
from lmp.models.layers import Linear
from lmp.models.parameters import constant, parameter
from lmp.models.rnn.cells import SMALL, Fused
from lmp.models.spec import TyingSettings
from lmp.settings import Settings

# Residual connections start at this layer, counted from 0. The layers below it read embeddings
# or the first layer's output, which are not part of the residual stream.
_FIRST_RESIDUAL = 2


class Layer(Module):
    """This is an LSTM with dropout on its input."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__(dropout)
        self.lstm = Fused("lstm", inputs, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.carry(x, None)[0]

    def carry(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.lstm(self.ops().dropout(x, self.dropout_rate), state)


class Attention(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = Linear(width, width, SMALL)
        self.key = parameter("matrix", SMALL, width, width)
        self.direction = parameter("vector", SMALL, width)
        self.gain = parameter("vector", constant(width**-0.5), 1)

    def forward(
        self, queries: Tensor, keys: Tensor, encoded: Tensor, lengths: Tensor, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        """Return the context vectors, and the weights as [batch, queries, source tokens]."""
        features = (self.query(queries, ops)[:, :, None] + keys[:, None]).tanh_()
        scores = features @ (self.direction * (self.gain / self.direction.norm()))
        real = within(lengths, keys.shape[1])[:, None]
        weights = scores.float().masked_fill(~real, -torch.inf).softmax(-1)
        return (weights @ encoded).float(), weights


class Encoder(Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.backwards = Layer(width, width, dropout)
        inputs = [2 * width if number == 1 else width for number in range(layers)]
        self.blocks = nn.ModuleList(Layer(size, width, dropout) for size in inputs)

    def forward(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        # Only each sequence's real tokens are reversed, so its padding stays last and is harmless.
        places = torch.arange(embedded.shape[1], device=embedded.device)
        ends = lengths[:, None]
        flip = torch.where(places < ends, ends - 1 - places, places).unsqueeze(-1)
        backwards = self.backwards(embedded.take_along_dim(flip, 1)).take_along_dim(flip, 1)
        hidden = torch.cat((self.blocks[0](embedded), backwards), -1)
        for number, layer in enumerate(self.blocks[1:], 1):
            hidden = hidden + layer(hidden) if number >= _FIRST_RESIDUAL else layer(hidden)
        return hidden.contiguous()


class Decoder(Module):
    """The first layer's output queries attention. Every higher layer reads that step's context."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width)
        inputs = [2 * width if number else width for number in range(layers)]
        self.blocks = nn.ModuleList(Layer(size, width, dropout) for size in inputs)

    def forward(
        self,
        hidden: Tensor,
        keys: Tensor,
        encoded: Tensor,
        lengths: Tensor,
        ops: Ops,
        states: list[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the top layer's output and the attention weights, and update any `states`."""

        def run(number: int, x: Tensor) -> Tensor:
            if states is None:
                return self.blocks[number](x)
            x, state = self.blocks[number].carry(x, states[number].transpose(0, 1))  # type: ignore[operator]
            states[number] = state.transpose(0, 1)
            return x

        hidden = run(0, hidden)
        context, weights = self.attention(hidden, keys, encoded, lengths, ops)
        for number in range(1, len(self.blocks)):
            output = run(number, torch.cat((hidden, context), -1))
            hidden = hidden + output if number >= _FIRST_RESIDUAL else output
        return hidden, weights


class Gnmt(Translator):
    encoder: Encoder
    decoder: Decoder

    def __init__(self, settings: Settings[Any, TyingSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size, SMALL)
        sizes = self.width, settings.model.layers, settings.model.dropout
        self.encoder, self.decoder = Encoder(*sizes), Decoder(*sizes)

    def all_blocks(self) -> Sequence[nn.Module]:
        return [self.encoder.backwards, *self.encoder.blocks, *self.decoder.blocks]

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """Include a share of attention, which keeps a vector for each source-target token pair."""
        return self.width * (4 * 24 + 2 * value_bytes * self.context // len(self.all_blocks()))

    def encode(self, source: Tensor, lengths: Tensor) -> Tensor:
        return self.encoder(self.ops().embed(source, self.source_weight, 0.0), lengths)

    def decode(self, encoded: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
        ops = self.ops()
        keys = ops.linear(encoded, self.decoder.attention.key)
        return self.decoder(ops.embed(ids, self.embedding, 0.0), keys, encoded, lengths, ops)[0]

    @torch.no_grad()
    def start(self, source: Tensor, lengths: Tensor) -> TranslationState:
        ops, encoded = self.ops(frozen=True), self.encode(source, lengths)
        keys = ops.linear(encoded, self.decoder.attention.key)
        states = [encoded.new_zeros(len(source), 2, self.width) for _ in self.decoder.blocks]
        return TranslationState(ops, lengths, [keys, encoded, *states])

    @torch.no_grad()
    def step(self, ids: Tensor, state: TranslationState) -> Tensor:
        ops, (keys, encoded, *states) = state.ops, state.kept
        embedded = ops.embed(ids, self.embedding, 0.0)
        hidden, weights = self.decoder(embedded, keys, encoded, state.source_lengths, ops, states)
        state.kept, state.attention = [keys, encoded, *states], weights[:, 0]
        state.length += 1
        return self.logits(hidden[:, 0], ops)

"""Recurrent layers. Each reads [batch, tokens, features], and a state of [parts, rows, width]."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.models.base import Module
from lmp.models.parameters import parameter, uniform

SMALL = uniform(-0.1, 0.1)
# The gates of torch's fused layers, and of the LSTMs whose gates serve a block of cells each.
FUSED = {"elman": 1, "gru": 3, "lstm": 4}
BLOCK_GATED = {"lstm-1997": 2, "lstm-2000": 3, "lstm-2002": 3}
_INPUT, _OUTPUT, _FORGET = range(3)

# The weights are separate so that a strategy can shard them. Joining them costs cuDNN little.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")


class Recurrence(Module):
    """Always in its parameters' precision, since rounding builds up along a text."""

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.kind, self.width = kind, width

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x = x.to(next(self.parameters()).dtype)
        if state is None:
            state = x.new_zeros(2 if "lstm" in self.kind else 1, len(x), self.width)
        with torch.autocast(x.device.type, enabled=False):
            return self._run(x, state)

    def _run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Fused(Recurrence):
    """One layer of `nn.RNN`, `nn.GRU` or `nn.LSTM`, with the same weights."""

    def __init__(self, kind: str, inputs: int, width: int) -> None:
        super().__init__(kind, width)
        rows = FUSED[kind] * width
        self.weight_ih = parameter("matrix", SMALL, rows, inputs)
        self.weight_hh = parameter("matrix", SMALL, rows, width)
        self.bias_ih = parameter("vector", SMALL, rows)
        self.bias_hh = parameter("vector", SMALL, rows)

    def _run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        weights: list[Tensor] = [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]
        # With biases, one layer, no dropout; one direction, and rows first.
        options = True, 1, 0.0, torch.is_grad_enabled(), False, True
        if self.kind == "lstm":
            output, *last = torch.lstm(x, state.contiguous().split(1), weights, *options)
            return output, torch.cat(last)
        function = torch.gru if self.kind == "gru" else torch.rnn_tanh
        return function(x, state.contiguous(), weights, *options)


class BlockGated(Recurrence):
    """The LSTMs of 1997, 2000 and 2002, in which `cells` cells share each gate.

    The rows of the weights are the input gates, the output gates, any forget gates, and the cells.
    """

    def __init__(self, kind: str, inputs: int, width: int, cells: int) -> None:
        super().__init__(kind, width)
        self.blocks, self.gates = width // cells, BLOCK_GATED[kind]
        rows = self.gates * self.blocks + width
        self.weight_ih = parameter("matrix", SMALL, rows, inputs)
        self.weight_hh = parameter("matrix", SMALL, rows, width)
        self.bias = parameter("vector", self._first_biases, rows)
        # Of the input, output and forget gates.
        self.peepholes = parameter("vector", SMALL, 3, width) if kind == "lstm-2002" else None

    def _first_biases(self, value: Tensor, generator: torch.Generator) -> Tensor:
        """Cells start rather closed, and rather slow to forget."""
        SMALL(value, generator)
        value[: 2 * self.blocks].uniform_(-1, 0, generator=generator)
        value[2 * self.blocks : self.gates * self.blocks].uniform_(0, 1, generator=generator)
        return value

    def _run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, cell = state[0], self._by_block(state[1])
        outputs = []
        for driven in F.linear(x, self.weight_ih, self.bias).unbind(1):
            sums = torch.addmm(driven, output, self.weight_hh.T)
            *gates, news = map(
                self._by_block, sums.split([self.blocks] * self.gates + [self.width], 1)
            )
            kept = cell * self._open(gates, _FORGET, cell) if self.gates > _FORGET else cell
            cell = kept + self._open(gates, _INPUT, cell) * news.tanh()
            output = (self._open(gates, _OUTPUT, cell) * cell.tanh()).flatten(1)
            outputs.append(output)
        return torch.stack(outputs, 1), torch.stack((output, cell.flatten(1)))

    def _open(self, gates: list[Tensor], number: int, cell: Tensor) -> Tensor:
        gate = gates[number]
        if self.peepholes is not None:
            gate = gate + (cell * self._by_block(self.peepholes[number])).sum(-1, keepdim=True)
        return gate.sigmoid()

    def _by_block(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.blocks, -1))

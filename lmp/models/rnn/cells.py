"""These recurrent layers read [batch, tokens, features] and a state of [parts, batch, width].

An LSTM's state has two parts, the output and the cell. The other layers' state has one.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.models.base import Module
from lmp.models.parameters import parameter, uniform

SMALL = uniform(-0.1, 0.1)
# These count the gates of torch's fused layers, and of the LSTMs whose cells share gates in blocks.
FUSED = {"elman": 1, "gru": 3, "lstm": 4}
BLOCK_GATED = {"lstm-1997": 2, "lstm-2000": 3, "lstm-2002": 3}
_INPUT, _OUTPUT, _FORGET = range(3)

# The weights are separate so that a strategy can shard them. Joining them costs cuDNN little.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")


class Recurrence(Module):
    """A recurrent layer ignores autocast, since rounding errors build up along a sequence."""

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
    """This is one layer of `nn.RNN`, `nn.GRU` or `nn.LSTM`, with the same weights."""

    def __init__(self, kind: str, inputs: int, width: int) -> None:
        super().__init__(kind, width)
        rows = FUSED[kind] * width
        self.weight_ih = parameter("matrix", SMALL, rows, inputs)
        self.weight_hh = parameter("matrix", SMALL, rows, width)
        self.bias_ih = parameter("vector", SMALL, rows)
        self.bias_hh = parameter("vector", SMALL, rows)

    def _run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        weights: list[Tensor] = [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]
        # These are has_biases, num_layers, dropout, train, bidirectional and batch_first.
        options = True, 1, 0.0, torch.is_grad_enabled(), False, True
        if self.kind == "lstm":
            output, *last = torch.lstm(x, state.contiguous().split(1), weights, *options)
            return output, torch.cat(last)
        function = torch.gru if self.kind == "gru" else torch.rnn_tanh
        return function(x, state.contiguous(), weights, *options)


class BlockGated(Recurrence):
    """These are the LSTMs of 1997, 2000 and 2002, in which `cells` cells share each gate.

    The rows of the weights are the input gates, the output gates, any forget gates, and the cells.
    """

    def __init__(self, kind: str, inputs: int, width: int, cells: int) -> None:
        super().__init__(kind, width)
        self.blocks, self.gates = width // cells, BLOCK_GATED[kind]
        rows = self.gates * self.blocks + width
        self.weight_ih = parameter("matrix", SMALL, rows, inputs)
        self.weight_hh = parameter("matrix", SMALL, rows, width)
        self.bias = parameter("vector", self._initial_biases, rows)
        # The input, output and forget gates each have a row of peephole weights.
        self.peepholes = parameter("vector", SMALL, 3, width) if kind == "lstm-2002" else None

    def _initial_biases(self, value: Tensor, generator: torch.Generator) -> Tensor:
        """Bias the input and output gates towards closed, and any forget gates towards open."""
        SMALL(value, generator)
        value[: 2 * self.blocks].uniform_(-1, 0, generator=generator)
        value[2 * self.blocks : self.gates * self.blocks].uniform_(0, 1, generator=generator)
        return value

    def _run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, cell = state[0], self._by_block(state[1])
        outputs = []
        for driven in F.linear(x, self.weight_ih, self.bias).unbind(1):
            sums = torch.addmm(driven, output, self.weight_hh.T)
            *gates, update = map(
                self._by_block, sums.split([self.blocks] * self.gates + [self.width], 1)
            )
            kept = cell * self._gate(gates, _FORGET, cell) if self.gates > _FORGET else cell
            cell = kept + self._gate(gates, _INPUT, cell) * update.tanh()
            output = (self._gate(gates, _OUTPUT, cell) * cell.tanh()).flatten(1)
            outputs.append(output)
        return torch.stack(outputs, 1), torch.stack((output, cell.flatten(1)))

    def _gate(self, gates: list[Tensor], number: int, cell: Tensor) -> Tensor:
        gate = gates[number]
        if self.peepholes is not None:
            gate = gate + (cell * self._by_block(self.peepholes[number])).sum(-1, keepdim=True)
        return gate.sigmoid()

    def _by_block(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.blocks, -1))

"""The recurrent layers against torch's, and the older LSTMs as special cases of the newer."""

import pytest
import torch
from torch import nn

from lmp.models.rnn.cells import BlockGated, Fused

X = torch.randn(3, 9, 5, generator=torch.Generator().manual_seed(0))
WIDTH = 12


def filled(layer):
    generator = torch.Generator().manual_seed(1)
    for value in layer.parameters():
        value.data = torch.randn(value.shape, generator=generator) / 2
    return layer.requires_grad_(False)


@pytest.mark.parametrize(("kind", "stock"), [("elman", nn.RNN), ("gru", nn.GRU), ("lstm", nn.LSTM)])
def test_fused_layers_are_torchs(kind, stock):
    ours, theirs = filled(Fused(kind, 5, WIDTH)), stock(5, WIDTH, batch_first=True)
    theirs.load_state_dict({f"{name}_l0": value for name, value in ours.state_dict().items()})
    torch.testing.assert_close(ours(X)[0], theirs(X)[0])


def test_the_2000_cell_with_one_cell_a_block_is_torchs_lstm():
    ours, theirs = filled(BlockGated("lstm-2000", 5, WIDTH, 1)), nn.LSTM(5, WIDTH, batch_first=True)

    def reordered(value):
        input_gate, output_gate, forget_gate, cell = value.chunk(4)
        return torch.cat((input_gate, forget_gate, cell, output_gate))

    values = ours.weight_ih, ours.weight_hh, ours.bias, 0 * ours.bias
    theirs.load_state_dict(dict(zip(theirs.state_dict(), map(reordered, values), strict=True)))
    output, state = theirs(X)
    torch.testing.assert_close(ours(X), (output, torch.cat(state)))


def test_2002_without_peepholes_is_2000_and_that_without_forgetting_is_1997():
    newest, middle, oldest = (
        filled(BlockGated(f"lstm-{y}", 5, WIDTH, 4)) for y in (2002, 2000, 1997)
    )
    assert not torch.allclose(newest(X)[0], middle(X)[0])
    newest.peepholes.zero_()
    torch.testing.assert_close(newest(X), middle(X))

    oldest.load_state_dict({k: torch.cat((v[:6], v[9:])) for k, v in middle.state_dict().items()})
    middle.bias[6:9] = 100
    torch.testing.assert_close(oldest(X), middle(X))


def test_only_the_output_gate_peeps_at_the_new_state():
    layer = filled(BlockGated("lstm-2002", 5, 4, 4))
    output, cell = state = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(2))
    sums = X[:, 0] @ layer.weight_ih.T + output @ layer.weight_hh.T + layer.bias
    opened, kept = ((sums[:, n] + cell @ layer.peepholes[n]).sigmoid()[:, None] for n in (0, 2))
    cell = kept * cell + opened * sums[:, 3:].tanh()
    output = (sums[:, 1] + cell @ layer.peepholes[1]).sigmoid()[:, None] * cell.tanh()
    torch.testing.assert_close(layer(X[:, :1], state)[1], torch.stack((output, cell)))


def test_gates_start_closed_and_forget_slowly():
    size, _, start, *_ = BlockGated("lstm-2000", 5, 200, 2).bias.declaration
    bias = start(torch.empty(size), torch.Generator().manual_seed(0))
    assert -1 <= bias[:200].min() < -0.9 < bias[:200].max() <= 0 <= bias[200:300].min()
    assert bias[300:].abs().max() <= 0.1

"""The kernels that all models share, against plain torch."""

import pytest
import torch

from lmp.kernels.ops import KernelOps
from lmp.kernels.plain import Ops
from tests.models.helpers import TOLERANCE, assert_near

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
LENGTHS = torch.tensor([70, 1, 32, 33, 64])
OPERATIONS = {
    "gelu": (lambda ops, x: ops.gelu(4 * x), [(5, 7, 64)]),
    "linear": (lambda ops, *x: ops.linear(*x), [(5, 37, 64), (96, 64), (96,)]),
    "deep linear": (lambda ops, *x: ops.linear(*x), [(9, 2336), (32, 2336), (32,)]),
    "linear of odd size": (lambda ops, *x: ops.linear(*x), [(5, 20), (3, 20), (3,)]),
    "padded attention": (lambda ops, x: ops.self_attention(x, 2, LENGTHS), [(5, 70, 192)]),
    "attention to a longer source": (
        lambda ops, *x: ops.cross_attention(*x, 2, LENGTHS),
        [(5, 9, 64), (5, 70, 128)],
    ),
    "attention to a shorter source": (
        lambda ops, *x: ops.cross_attention(*x, 2, LENGTHS),
        [(5, 101, 64), (5, 70, 128)],
    ),
    "causal attention": (lambda ops, x: ops.self_attention(x, 1, None), [(2, 41, 192)]),
}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(name, precision):
    function, sizes = OPERATIONS[name]

    def results(ops):
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(size, generator=generator).requires_grad_() for size in sizes]
        output = function(ops, *inputs).float()
        output.backward(torch.randn(output.shape, generator=generator))
        return dict(enumerate([output.detach(), *(x.grad for x in inputs)]))

    assert_near(results(KernelOps(DTYPES[precision])), results(Ops()), TOLERANCE[precision])


def test_dropout_keeps_the_mean_and_has_the_same_mask_both_ways():
    torch.manual_seed(0)
    x = torch.ones(500, 64, requires_grad=True)
    output = KernelOps(torch.float32).dropout(x, 0.25)
    output.sum().backward()
    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert output.max().item() == pytest.approx(4 / 3)
    assert torch.equal(x.grad, output)

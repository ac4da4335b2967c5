"""The sampled softmax, in plain torch and as a kernel, against torch's own cross-entropy."""

import pytest
import torch
import torch.nn.functional as F

from lmp.kernels.functions import want_sparse_gradient
from lmp.kernels.ops import KernelOps
from lmp.kernels.plain import IGNORED, Ops, Sampled
from tests.models.helpers import TOLERANCE, assert_near, assert_same, autocast

pytestmark = pytest.mark.usefixtures("compiled")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def problem(length=37, count=64, vocab_size=96):
    """So small a vocabulary makes candidates repeat, and hit their targets."""
    torch.manual_seed(0)
    hidden, head = torch.randn(3, length, 64), torch.randn(vocab_size, 64) / 8
    targets, candidates = (torch.randint(vocab_size, (3, size)) for size in (length, count))
    offsets = torch.rand(vocab_size)[torch.cat((candidates, targets), 1)] * 3
    targets[:, 1::7] = IGNORED
    return hidden, head, targets, Sampled(candidates, offsets)


def results(loss, hidden, head, *rest, sparse=False):
    hidden, head = hidden.clone().requires_grad_(), head.clone().requires_grad_()
    want_sparse_gradient(head, sparse)
    value = loss(hidden, head, *rest)
    (value / 3).backward()
    assert head.grad.is_sparse == sparse
    return {"loss": value.detach(), "hidden": hidden.grad, "head": head.grad.to_dense()}


def one_position_at_a_time(hidden, head, targets, sampled):
    total, count = 0, sampled.candidates.shape[1]
    for row, time in (targets != IGNORED).nonzero().tolist():
        others = sampled.candidates[row] != targets[row, time]
        ids = torch.cat((targets[row, time, None], sampled.candidates[row, others]))
        offsets = sampled.offsets[row, [count + time, *others.nonzero().flatten().tolist()]]
        total += F.cross_entropy(head[ids] @ hidden[row, time] + offsets, torch.tensor(0))
    return total


def test_the_gradient_is_that_of_a_softmax_over_the_target_and_the_other_candidates():
    found, wanted = (
        results(loss, *problem()) for loss in (Ops().sampled_cross_entropy, one_position_at_a_time)
    )
    del found["loss"], wanted["loss"]
    assert_near(found, wanted, 1e-5)


def test_with_every_token_as_a_candidate_it_is_the_full_softmax():
    hidden, head, targets, _ = problem()
    everything = Sampled(torch.arange(96).repeat(3, 1), torch.zeros(3, 96 + 37))

    def full(hidden, head):
        return F.cross_entropy((hidden @ head.T).mT, targets, reduction="sum")

    found = results(Ops().sampled_cross_entropy, hidden, head, targets, everything)
    assert_near(found, results(full, hidden, head), 1e-5)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("sizes", [(37, 64), (1, 32), (300, 416), (5, 32, 1)])
def test_the_kernel_equals_its_twin_on_any_number_of_threads(precision, sizes, sparse):
    kernel = KernelOps(DTYPES[precision]).sampled_cross_entropy
    found = results(kernel, *problem(*sizes), sparse=sparse)
    assert_near(found, results(Ops().sampled_cross_entropy, *problem(*sizes)), TOLERANCE[precision])
    torch.set_num_threads(3)
    assert_same(results(kernel, *problem(*sizes), sparse=sparse), found)


def test_the_twin_works_under_autocast():
    def loss(*arguments):
        with autocast("bf16"):
            return Ops().sampled_cross_entropy(*arguments)

    exact = results(Ops().sampled_cross_entropy, *problem())
    assert_near(results(loss, *problem()), exact, TOLERANCE["bf16"])


def test_the_kernel_refuses_what_would_make_it_read_outside_its_tensors():
    hidden, head, targets, sampled = problem()
    loss = KernelOps(torch.float32).sampled_cross_entropy
    with pytest.raises(IndexError):
        loss(hidden, head[:32], targets, sampled)
    with pytest.raises(ValueError, match="differ in shape"):
        loss(hidden, head, targets, sampled._replace(offsets=sampled.offsets[:, 1:]))

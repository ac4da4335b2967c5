import pytest
import torch

from lmp.settings import OptimSettings
from lmp.training.optim import Optimizer, orthogonalize

SCALES = {"embedding_lr_scale": 1.0, "head_lr_scale": 1.0, "vector_lr_scale": 1.0}
ROLES = {"wide": "matrix", "twin": "matrix", "tall": "matrix", "table": "head", "gain": "vector"}
SHAPES = {"wide": (32, 64), "twin": (32, 64), "tall": (96, 32), "table": (20, 8), "gain": (8,)}
MATRICES = ["wide", "twin", "tall"]


def fresh():
    torch.manual_seed(0)
    return {name: torch.randn(shape, requires_grad=True) for name, shape in SHAPES.items()}


def moved(parameters, step, updates=4):
    start = {name: value.detach().clone() for name, value in parameters.items()}
    for update in range(1, updates + 1):
        for value in parameters.values():
            value.grad = torch.randn_like(value)
        step(update)
    return {name: value.detach() - start[name] for name, value in parameters.items()}


def ours(updates=4, precision="fp32", **settings):
    parameters = fresh()
    settings = OptimSettings(
        **SCALES | {"betas": [0.9, 0.95], "momentum": 0.9, "weight_decay": 0.1} | settings
    )
    optimizer = Optimizer(parameters, ROLES, settings, precision)
    return moved(parameters, lambda update: optimizer.step(update, 0.01), updates)


@pytest.mark.parametrize(
    ("kind", "reference", "options"),
    [
        ("adamw", torch.optim.AdamW, {"betas": (0.9, 0.95), "eps": 1e-10}),
        ("adam", torch.optim.Adam, {"betas": (0.9, 0.95), "eps": 1e-10}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_equals_torch_with_no_decay_on_vectors(kind, reference, options):
    parameters = fresh()
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in parameters.values()]
    optimizer = reference(groups, lr=0.01, **options)
    expected = moved(parameters, lambda _: optimizer.step())
    torch.testing.assert_close(ours(kind=kind), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_equals_torch_up_to_its_bf16_rounding(precision):
    parameters = fresh()
    matrices = [parameters[name] for name in MATRICES]
    optimizer = torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, momentum=0.9)
    expected, found = moved(parameters, lambda _: optimizer.step()), ours(precision=precision)
    for name in MATRICES:
        assert (found[name] - expected[name]).norm() < 0.03 * expected[name].norm()


def test_muon_leaves_the_rest_to_adamw():
    muon, adamw = ours(kind="muon"), ours(kind="adamw")
    assert [name for name in SHAPES if torch.equal(muon[name], adamw[name])] == ["table", "gain"]


def test_orthogonalized_singular_values_are_near_one():
    torch.manual_seed(0)
    singular = torch.linalg.svdvals(orthogonalize(torch.randn(3, 64, 160), torch.float32))
    assert singular.min() > 0.5
    assert singular.max() < 1.5


def test_without_bias_correction_the_first_step_is_berts():
    common = {"kind": "adamw", "betas": [0.9, 0.999], "updates": 1}
    ratio = ours(bias_correction=False, **common)["gain"] / ours(**common)["gain"]
    assert ratio.tolist() == pytest.approx([3.162] * 8, abs=1e-3)


def test_a_scale_multiplies_its_groups_rate():
    plain, scaled = ours(), ours(vector_lr_scale=3.0)
    torch.testing.assert_close(scaled["gain"], 3 * plain["gain"])


def table_after(steps, sparse, decay=0.0):
    """Each step has a gradient for a few rows. The last row never has one."""
    torch.manual_seed(0)
    table = torch.randn(20, 32, requires_grad=True)
    start, gradients = table.detach().clone(), torch.randn(steps, 20, 32)
    gradients *= (torch.rand(steps, 20, 1) < 0.3) * (torch.arange(20) < 19)[:, None]
    given = {"betas": [0.9, 0.95], "weight_decay": decay, "sparse_tables": True}
    optimizer = Optimizer({"table": table}, ROLES, OptimSettings(**SCALES | given), "fp32")
    for update, gradient in enumerate(gradients, 1):
        table.grad = gradient.to_sparse(1) if sparse else gradient
        optimizer.step(update, 0.01)
    return start, gradients, table.detach()


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("sparse", [False, True])
def test_a_tables_row_moves_as_adam_without_momentum_moves_its_rms(sparse):
    expected, gradients, found = table_after(8, sparse)
    sizes = torch.zeros(20, 1, requires_grad=True)
    adam = torch.optim.Adam([sizes], 0.01, betas=(0.0, 0.95), eps=1e-10)
    for gradient in gradients:
        sizes.data.zero_()
        sizes.grad = gradient.square().mean(1, keepdim=True).sqrt()
        adam.step()
        expected += sizes.detach() * (gradient / sizes.grad).nan_to_num()
    torch.testing.assert_close(found, expected)


@pytest.mark.usefixtures("compiled")
def test_a_row_without_gradients_only_decays():
    start, _, found = table_after(8, sparse=True, decay=0.5)
    torch.testing.assert_close(found[19], start[19] * (1 - 0.01 * 0.5) ** 8)

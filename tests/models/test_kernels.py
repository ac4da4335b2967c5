import ctypes
import shutil

import pytest
import torch

from lmp import kernels
from lmp.kernels import block, calls, updates
from lmp.kernels.ops import KernelOps
from tests.models.helpers import (
    TOLERANCE,
    assert_near,
    assert_same,
    loss_and_gradients,
    random_batch,
    random_model,
)

pytestmark = pytest.mark.usefixtures("compiled")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SHAPES = {
    "small": {},
    "three tokens": {"context": 3},
    "odd context": {"context": 131},
    "whole panels": {"context": 64, "vocab_size": 128},
    "grouped": {"heads": 6, "kv_heads": 2},
    "one wide key": {"heads": 2, "kv_heads": 1, "head_width": 96},
    "llama, tied": {"qk_norm": False, "tied": True},
    "narrow heads": {"heads": 4, "kv_heads": 2, "head_width": 16},
    "wide": {"layers": 1, "width": 416, "ffn_width": 448, "vocab_size": 700},
    "tiny vocabulary": {"vocab_size": 3},
}


def runs_on_kernels(model):
    first, hidden = model.blocks[0], model.embed(torch.tensor([[1, 2]]))
    return block.block_kernel(first, hidden, None) is not None


@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_kernels_match_plain_torch(fusion, precision, changes):
    model, plain = random_model(**changes), random_model(kernels=False, **changes)
    batch = random_batch(model)
    assert runs_on_kernels(model)
    expected = loss_and_gradients(plain, batch)
    assert_near(loss_and_gradients(model, batch, precision), expected, TOLERANCE[precision])


def test_a_fused_block_equals_its_operations(own_products, precision, monkeypatch):
    own_products(True)
    model = random_model(dropout=0.2)
    batch = random_batch(model, rows=5)
    assert "FusedBlock" in model.blocks[0](model.embed(batch[0])).grad_fn.name()
    fused = loss_and_gradients(model, batch, precision)
    monkeypatch.setattr(block, "multiplies_fast", lambda dtype: False)
    assert_near(loss_and_gradients(model, batch, precision), fused, 1e-6)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_results_are_the_same_on_any_number_of_threads(own_products, precision, threads):
    own_products(True)
    model = random_model(dropout=0.1, heads=4)
    batch = random_batch(model, rows=11)
    expected = loss_and_gradients(model, batch, precision)
    torch.set_num_threads(threads)
    assert_same(loss_and_gradients(model, batch, precision), expected)


@pytest.mark.parametrize("changes", [{"width": 48}, {"ffn_width": 50}, {"head_width": 6}])
def test_other_widths_fall_back(changes):
    model = random_model(**changes)
    assert not runs_on_kernels(model)
    assert loss_and_gradients(model, random_batch(model))["loss"].isfinite()


def test_other_types_fall_back():
    model = random_model()
    assert not runs_on_kernels(random_model().double())
    with torch.autocast("cpu", torch.float16):
        assert not runs_on_kernels(model)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent(precision, rate):
    ops = KernelOps(DTYPES[precision])
    branch = torch.ones(2048, 64, dtype=ops.dtype, requires_grad=True)
    torch.manual_seed(0)
    first, second = (ops.residual_add(torch.zeros(2048, 64), branch, rate) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert (first.mean(0) - 1).abs().max() < 0.1
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(16, 1)):
        assert ((first - 1) * (other - 1)).mean().abs() < 0.012 * first.var()
    assert_same(torch.autograd.grad(first.sum(), branch)[0], first.to(ops.dtype))


def test_dropout_of_embeddings_has_one_mask_in_both_directions():
    ops = KernelOps(torch.float32)
    table = torch.ones(100, 64, requires_grad=True)
    out = ops.embed(torch.arange(100), table, 0.5)
    assert not out.all()
    assert_same(torch.autograd.grad(out.sum(), table)[0], out)


def test_dropout_follows_the_seed_and_stops_for_evaluation(fusion):
    model = random_model(dropout=0.1)
    batch = random_batch(model)
    first, again, other = (loss_and_gradients(model, batch, seed=seed) for seed in (1, 1, 2))
    assert_same(again, first)
    assert other["loss"] != first["loss"]
    assert_same(loss_and_gradients(model.eval(), batch), loss_and_gradients(random_model(), batch))


@pytest.mark.parametrize("token", [-1, 128, 2**40])
def test_tokens_out_of_range_raise(token):
    with pytest.raises(IndexError, match="out of range"):
        random_model()(torch.tensor([[1, token]]))


@pytest.mark.parametrize("target", [-1, 101, 2**40])
def test_targets_out_of_range_raise(target):
    model = random_model()
    with pytest.raises(IndexError, match="out of range"):
        model.loss(model(torch.tensor([[1, 2]])), torch.tensor([[1, target]]))


def test_tensors_of_the_wrong_size_raise(fusion):
    model, narrow = random_model(), torch.zeros(1, 2, 32)
    with pytest.raises(ValueError, match="targets"):
        model.loss(torch.zeros(1, 2, 64), torch.tensor([1]))
    with pytest.raises((ValueError, RuntimeError), match=r"features|shapes"):
        model.loss(narrow, torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="features"):
        model.blocks[0](narrow)
    with pytest.raises(ValueError, match="features"):
        model.finish(narrow)


def test_a_parameter_without_storage_raises():
    model = random_model()
    model.blocks[0].ffn_norm.weight.untyped_storage().resize_(0)  # as FSDP2 leaves it between steps
    with pytest.raises(ValueError, match="whole, contiguous"):
        model(torch.tensor([[1, 2]]))


@pytest.mark.parametrize("name", ["blocks.0.q_norm", "blocks.1.gate_up", "head"])
def test_a_nan_reaches_the_loss(precision, name):
    model = random_model()
    model.weights()[name].data.view(-1)[3] = torch.nan
    assert loss_and_gradients(model, random_batch(model), precision)["loss"].isnan()


def test_sharp_attention_and_logits_stay_accurate():
    model, plain = random_model(), random_model(kernels=False)
    for each in (model, plain):
        each.blocks[0].attention.q_norm.weight.data *= 50
        each.head.data *= 50
    batch = random_batch(model)
    assert_near(loss_and_gradients(model, batch), loss_and_gradients(plain, batch), 1e-3)


@pytest.mark.parametrize("size", [(1, 32, 32), (3, 64, 160), (5, 192, 96)])
def test_orthogonalize_matches_the_formula(precision, size):
    stack, dtype = torch.randn(size, generator=torch.Generator().manual_seed(0)), DTYPES[precision]
    if not updates.can_orthogonalize(stack, dtype):
        pytest.skip("torch multiplies faster on this CPU")
    a, b, c = coefficients = 3.4445, -4.7750, 2.0315
    x = stack.double() / stack.norm(dim=(1, 2), keepdim=True)
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x

    found = updates.orthogonalize(stack, dtype, coefficients, 5)
    assert_near(found, x, TOLERANCE[precision])
    torch.set_num_threads(2)
    assert_same(updates.orthogonalize(stack, dtype, coefficients, 5), found)
    assert not updates.orthogonalize(stack * 0, dtype, coefficients, 5).any()


def test_orthogonalize_refuses_other_widths():
    with pytest.raises(ValueError, match="no kernel"):
        updates.orthogonalize(torch.ones(1, 32, 33), torch.float32, (1, 1, 1), 5)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang_builds_them_without_openmp_as_on_a_mac(own_products, tmp_path, monkeypatch):
    own_products(True)
    model = random_model(dropout=0.1, heads=4)
    batch = random_batch(model, rows=11)
    expected = loss_and_gradients(model, batch)
    monkeypatch.setenv("CXX", "clang++")
    path = kernels.compile_library("fp32", tmp_path)
    assert b"omp_in_parallel" not in path.read_bytes()
    built = ctypes.CDLL(str(path))
    monkeypatch.setattr(calls, "library", lambda _: built)
    assert_near(alone := loss_and_gradients(model, batch), expected, TOLERANCE["fp32"])
    for threads in (2, 5, 3):
        torch.set_num_threads(threads)
        assert_same(loss_and_gradients(model, batch), alone)

"""Small random models, and ways to compare them."""

import torch

from lmp.config.catalog import draft
from lmp.config.overrides import flatten
from lmp.kernels.plain import IGNORED
from lmp.models.transformer.model import Transformer

SMALL = {
    "layers": 2,
    "width": 64,
    "heads": 2,
    "kv_heads": 2,
    "head_width": 32,
    "ffn_width": 96,
    "context": 40,
    "dropout": 0.0,
    "tied": False,
    "qk_norm": True,
    "rope_base": 10000.0,
    "norm_eps": 1e-6,
}
TOLERANCE = {"fp32": 2e-5, "bf16": 4e-2}


def random_model(vocab_size=101, kernels=True, **changes):
    """No weight is zero or one, so that each affects the result."""
    model = Transformer(draft(flatten(SMALL | changes, "model.")), vocab_size)
    generator = torch.Generator().manual_seed(0)
    for value in model.parameters():
        noise = torch.randn(value.shape, generator=generator)
        value.data = 1 + noise / 5 if value.ndim == 1 else noise / value.shape[1] ** 0.5
    model.use_kernels(kernels)
    return model


def random_batch(model, rows=3, length=None):
    size = 2, rows, length or model.context
    ids, targets = torch.randint(model.vocab_size, size, generator=torch.Generator().manual_seed(1))
    targets[:, 1::7] = IGNORED
    return ids, targets


def autocast(precision):
    return torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")


def loss_and_gradients(model, batch, precision="fp32", seed=0):
    ids, targets = batch
    torch.manual_seed(seed)
    model.zero_grad()
    with autocast(precision):
        loss = model.loss(model(ids), targets)
    (loss / 3).backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.weights().items()}


def assert_near(actual, expected, tolerance):
    """By the relative size of the whole difference, for tensors or tables of them."""
    if isinstance(expected, torch.Tensor):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert (actual[name] - value).norm() <= tolerance * value.norm(), name


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

"""An edit of the decoder's block takes effect, though a kernel computes the block as it was."""

from pathlib import Path

import pytest
import torch

from lmp.kernels import stock
from lmp.models.transformer import model as decoder
from tests.models.helpers import assert_near, random_batch, random_model
from tests.support import run, train

pytestmark = pytest.mark.usefixtures("compiled")


@pytest.fixture(autouse=True)
def unwarned():
    stock._warn_of_edit.cache_clear()


def test_the_kernels_were_written_for_these_classes():
    """After changing both, put the new digests in lmp/kernels/stock.py."""
    found = {name: stock.source_digest(getattr(decoder, name)) for name in stock.SOURCES}
    assert found == stock.SOURCES


def outputs(kernels, change=lambda block: None):
    model = random_model(kernels=kernels)
    change(model.blocks[1])
    ids, _ = random_batch(model)
    with torch.no_grad():
        return {"read": model(ids), "decoded": model.step(ids, model.start(torch.zeros(3), 40))}


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("F.silu(gate)", "F.relu(gate)", True),
        ("is_causal=causal,", "is_causal=causal, scale=0.5,", True),
        ("self.weight, self.eps)", "1 + self.weight, self.eps)", True),
        ("x = x + F.dropout(", "x = x - F.dropout(", True),
        ("        dropout = 0.0 if", "        # A remark.\n\n        dropout = 0.0 if", False),
    ],
)
def test_an_edit_changes_the_result_and_says_what_it_costs(
    tmp_path, monkeypatch, caplog, old, new, matters
):
    before, source = outputs(kernels=True), Path(decoder.__file__).read_text(encoding="utf-8")
    assert old in source
    (edited := tmp_path / "edited.py").write_text(source.replace(old, new), encoding="utf-8")
    namespace = {}
    exec(compile(edited.read_bytes(), edited, "exec"), namespace)
    for name in stock.SOURCES:
        monkeypatch.setattr(decoder, name, namespace[name])
    assert bool(decoder.Transformer.code_edit()) == matters
    after = outputs(kernels=True)
    assert_near(after, outputs(kernels=False), 1e-5)
    assert all(torch.allclose(after[key], before[key], atol=1e-3) != matters for key in after)
    assert caplog.text.count("runs in plain torch") == matters


def test_a_method_that_is_replaced_while_running_takes_effect(monkeypatch):
    before = outputs(kernels=True)
    monkeypatch.setattr(decoder.Attention, "rotate", lambda self, x, rope: x)
    assert_near(outputs(kernels=True), outputs(kernels=False), 1e-5)
    assert not torch.allclose(outputs(kernels=True)["read"], before["read"], atol=1e-3)


def with_bias(block):
    block.feed_forward.out.bias = torch.nn.Parameter(torch.linspace(-1, 1, 64))


CHANGES = {
    "hook": lambda block: block.attention.qkv.register_forward_hook(lambda *call: 2 * call[-1]),
    "pre-hook": lambda block: block.feed_forward.register_forward_pre_hook(lambda _, x: -x[0]),
    "method": lambda block: setattr(block.attention, "rotate", lambda x, angles: x),
    "module": lambda block: setattr(block, "ffn_norm", torch.nn.LayerNorm(64)),
    "option": lambda block: setattr(block.attention.k_norm, "eps", 10.0),
    "no norm": lambda block: setattr(block.attention, "q_norm", None),
    "bias": with_bias,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_kernel_skips_a_change_of_one_part(change):
    changed = outputs(True, change)
    assert_near(changed, outputs(False, change), 1e-5)
    assert not torch.allclose(changed["read"], outputs(True)["read"], atol=1e-3)


@pytest.mark.usefixtures("exp")
def test_a_run_remembers_that_its_block_was_edited(text, tmp_path, monkeypatch):
    train(text, "stock")
    with monkeypatch.context() as patch:
        patch.setattr(decoder.Attention, "rotate", lambda self, x, rope: x)
        train(text, "edited")
        assert "code is not what it was" not in run("eval", "edited").stderr
        assert "code is not what it was" in run("eval", "stock").stderr
    assert "code is not what it was" in run("eval", "edited").stderr
    refusal = run("export", "edited", "--format", "hf", "--out", tmp_path / "out", status=2)
    assert "edited model code" in refusal.stderr

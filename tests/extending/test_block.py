"""An edit of the decoder's block takes effect, though a kernel computes the block as it was."""

import inspect
from pathlib import Path

import pytest
import torch

from lmp.kernels import block
from lmp.models.transformer import model as decoder
from tests.models.helpers import assert_near, random_batch, random_model
from tests.support import run, train

pytestmark = pytest.mark.usefixtures("compiled")


@pytest.fixture(autouse=True)
def unwarned():
    block._is_unedited.cache_clear()


def test_the_kernels_were_written_for_this_block():
    """After changing both, put the new digest in lmp/kernels/block.py."""
    methods = filter(inspect.isfunction, vars(decoder.Block).values())
    assert block.source_digest(*methods) == block.BLOCK_SOURCE


def outputs(kernels):
    model = random_model(kernels=kernels)
    ids, _ = random_batch(model)
    with torch.no_grad():
        return {"read": model(ids), "decoded": model.step(ids, model.start(torch.zeros(3), 40))}


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("F.silu(gate)", "F.relu(gate)", True),
        ("is_causal=causal,", "is_causal=causal, scale=0.5,", True),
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
    monkeypatch.setattr(decoder, "Block", namespace["Block"])
    after = outputs(kernels=True)
    assert_near(after, outputs(kernels=False), 1e-5)
    assert all(torch.allclose(after[key], before[key], atol=1e-3) != matters for key in after)
    assert caplog.text.count("runs in plain torch") == matters


def test_a_method_that_is_replaced_while_running_takes_effect(monkeypatch):
    before = outputs(kernels=True)
    monkeypatch.setattr(decoder.Block, "rotate", lambda self, x, rope: x)
    assert_near(outputs(kernels=True), outputs(kernels=False), 1e-5)
    assert not torch.allclose(outputs(kernels=True)["read"], before["read"], atol=1e-3)


@pytest.mark.usefixtures("exp")
def test_a_run_remembers_that_its_block_was_edited(text, tmp_path, monkeypatch):
    train(text, "stock")
    with monkeypatch.context() as patch:
        patch.setattr(decoder.Block, "rotate", lambda self, x, rope: x)
        train(text, "edited")
        assert "code is not what it was" not in run("eval", "edited").stderr
        assert "code is not what it was" in run("eval", "stock").stderr
    assert "code is not what it was" in run("eval", "edited").stderr
    refusal = run("export", "edited", "--format", "hf", "--out", tmp_path / "out", status=2)
    assert "edited model code" in refusal.stderr

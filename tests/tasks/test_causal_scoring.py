import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import lmp
from lmp.kernels.plain import IGNORED
from lmp.tasks.causal import scoring
from tests.support import run, run_json, values


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 99), st.integers(1, 20), st.data())
def test_every_token_is_scored_exactly_once(tokens, context, data):
    stride, ids = data.draw(st.integers(1, context)), np.arange(tokens + 1)
    inputs, targets = scoring.pack(list(scoring.covering(ids, context, stride)), context)
    scored = targets != IGNORED
    assert targets[scored].tolist() == ids[1:].tolist()
    assert (inputs[scored] + 1 == targets[scored]).all()


def test_a_stride_of_one_equals_a_loop_over_the_tokens(trained):
    model, text = lmp.load(trained), "The cat sees the moon. A dog paints the café! Old Tom counts"
    ids = torch.tensor([2, *model.encode(text)])
    network = model._network
    losses = [
        F.cross_entropy(network.logits(network(ids[None, max(0, n - 32) : n]))[0, -1], ids[n])
        for n in range(1, len(ids))
    ]
    result = lmp.score(model, text=text, stride=1)
    assert (result["tokens"], result["bytes"]) == (len(losses), len(text.encode()))
    assert result["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    bits = float(sum(losses)) / math.log(2) / len(text.encode())
    assert result["bits_per_byte"] == pytest.approx(bits, rel=1e-5)


@pytest.mark.parametrize("stride", [None, 7, 32])
@pytest.mark.parametrize("batch_tokens", [32, 4096])
def test_a_zeroed_head_gives_the_vocabulary_size(trained, stride, batch_tokens, monkeypatch):
    monkeypatch.setattr(scoring, "BATCH_TOKENS", batch_tokens)
    model = lmp.load(trained)
    model._network.head.zero_()
    result = lmp.score(model, stride=stride)
    assert result["perplexity"] == pytest.approx(model._network.vocab_size, rel=1e-5)
    assert result["tokens"] == values(trained, "valid/tokens")[-1]


def test_eval_agrees_with_training_and_takes_any_checkpoint(trained, text):
    result = run_json("eval", trained)
    for key in ("loss", "perplexity", "bits_per_byte", "tokens", "bytes"):
        assert result[key] == pytest.approx(values(trained, f"valid/{key}")[-1], rel=1e-5)
    earlier = run_json("eval", trained, "--checkpoint", 60)
    assert (earlier["step"], result["step"]) == (60, 120)
    assert earlier["loss"] > result["loss"]
    assert run_json("eval", trained, text)["bytes"] == text.stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stride", 33], "from 1 to the context"),
        (["--stride", 0], "from 1 to the context"),
        (["--text", ""], "empty"),
        (["--text", "a", "file"], "not both"),
        (["--checkpoint", 7], "kept: 42, 60, 120"),
        (["--checkpoint", "average"], "average_ratio"),
        (["--checkpoint", "../x"], "last, best, average or a step"),
        (["--set", "optim.lr=1"], "optim.lr cannot be set"),
    ],
)
def test_bad_requests(trained, arguments, message):
    assert message in run("eval", trained, *arguments, status=2).stderr

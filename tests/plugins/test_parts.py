"""A plug-in replaces only the attention or only the feed-forward layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmp
from lmp import plugin
from lmp.models.transformer.cache import KVCache
from tests.models.helpers import assert_near
from tests.support import flags, run, run_json, train, weights


def assert_decodes_as_it_trains(name):
    network = lmp.load(name)._network
    ids = torch.randint(network.vocab_size, (2, 12), generator=torch.Generator().manual_seed(0))
    state = network.start(torch.tensor([3, 0]), 12)
    network.step(ids[:, :9], state)
    found = [network.step(ids[:, n : n + 1], state) for n in range(9, 12)][-1]
    expected = [network.logits(network(row[None]))[0, -1] for row in (ids[0, 3:], ids[1])]
    assert_near(found, torch.stack(expected), 1e-4)
    return state


def test_the_example_is_swept_beside_the_stock_model_and_keeps_the_cache(text, examples, tmp_path):
    path = examples / "own_attention.py"
    assert len(path.read_text().splitlines()) < 30
    varied = "--vary=model.kind=transformer,window"
    stock, window = run_json("sweep", text, "--name=s", "--plugin", path, *flags(), varied)
    # The window is as long as the context, so nothing differs but the code that computes it.
    assert window["mean"] == pytest.approx(stock["mean"], rel=1e-4)
    assert weights(window["runs"][0]).keys() == weights(stock["runs"][0]).keys()

    train(text, "narrow", {"model.kind": "window", "model.window": 2})
    assert run_json("eval", "narrow")["loss"] != pytest.approx(stock["mean"], rel=1e-4)
    assert isinstance(assert_decodes_as_it_trains("narrow"), KVCache)
    refusal = run("export", "narrow", "--format=hf", "--out", tmp_path / "out", status=2)
    assert "cannot be exported" in refusal.stderr


def test_a_feed_forward_layer_of_ordinary_modules_trains_and_chats(text, data):
    @plugin.register("gelu")
    class Spec(plugin.TransformerSpec):
        class feed_forward(nn.Sequential):
            def __init__(self, settings):
                width = settings.width
                super().__init__(nn.Linear(width, 48), nn.GELU(), nn.Linear(48, width))

    train(text, "a", {"model.kind": "gelu"})
    assert {"blocks.0.qkv", "blocks.0.feed_forward.2.bias"} <= weights("a").keys()
    assert isinstance(assert_decodes_as_it_trains("a"), KVCache)
    run("train", data / "talks.jsonl", "--task=chat", "--init-from=a", "--name=b", "--steps=2")


def test_a_layer_that_mixes_tokens_itself_decodes_without_the_cache(text):
    @plugin.register("shift")
    class Shift(plugin.FeedForward):
        def forward(self, x):
            return super().forward(x + F.pad(x, (0, 0, 1, -1)))

    train(text, "a", {"model.kind": "shift"})
    assert not isinstance(assert_decodes_as_it_trains("a"), KVCache)


def test_attention_that_sees_later_tokens_is_refused(text):
    @plugin.register("peek")
    class Peek(plugin.Attention):
        def attend(self, q, k, v, span):
            return F.scaled_dot_product_attention(q, k, v)

    assert "span.visible" in train(text, "a", {"model.kind": "peek"}, status=2).stderr


@pytest.mark.parametrize("sees", [lambda d: d % 8 == 0, lambda d: (d >= 0) | (d == -5)])
def test_a_leak_of_any_reach_is_refused(text, sees):
    @plugin.register("leaky")
    class Leaky(plugin.Attention):
        def attend(self, q, k, v, span):
            return F.scaled_dot_product_attention(q, k, v, sees(span.distances))

    assert "later tokens" in train(text, "a", {"model.kind": "leaky"}, status=2).stderr


def test_a_parts_own_initial_values_are_kept(text):
    @plugin.register("constant")
    class Constant(plugin.FeedForward):
        def __init__(self, *given):
            super().__init__(*given)
            nn.init.constant_(self.out.weight, 0.125).requires_grad_(False)

    train(text, "a", {"model.kind": "constant"})
    assert weights("a")["blocks.0.ffn_out"].unique().tolist() == [0.125]

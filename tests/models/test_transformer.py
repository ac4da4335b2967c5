import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lmp.kernels.plain import IGNORED
from tests.models.helpers import (
    TOLERANCE,
    assert_near,
    assert_same,
    autocast,
    loss_and_gradients,
    random_batch,
    random_model,
)


def stock_model(model):
    import transformers

    shape, family = model.settings, "Qwen3" if model.settings.qk_norm else "Llama"
    config = getattr(transformers, f"{family}Config")(
        vocab_size=model.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.ffn_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_width,
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        tie_word_embeddings=shape.tied,
    )
    stock = getattr(transformers, f"{family}ForCausalLM")(config)
    weights = stock_names(model, model.weights())
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    stock.load_state_dict(weights)
    return stock


def stock_names(model, tensors):
    shape, vocab_size = model.settings, model.vocab_size
    renamed = {
        "model.embed_tokens": tensors["embedding"][:vocab_size],
        "model.norm": tensors["final_norm"],
    }
    if not shape.tied:
        renamed["lm_head"] = tensors["head"][:vocab_size]
    for layer in range(shape.layers):
        prefix = f"blocks.{layer}."
        own = {name.removeprefix(prefix): value for name, value in tensors.items()}
        q, k, v = own["qkv"].split(
            [count * shape.head_width for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        )
        gate, up = own["gate_up"].chunk(2)
        parts = {
            "input_layernorm": own["attention_norm"],
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": own["attention_out"],
            "post_attention_layernorm": own["ffn_norm"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": own["ffn_out"],
        }
        if shape.qk_norm:
            parts |= {f"self_attn.{name}": own[name] for name in ("q_norm", "k_norm")}
        renamed |= {f"model.layers.{layer}.{name}": value for name, value in parts.items()}
    return {f"{name}.weight": value for name, value in renamed.items()}


@pytest.mark.parametrize("qk_norm", [True, False], ids=["qwen3", "llama"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"tied": True}, {"heads": 4, "rope_base": 500.0, "norm_eps": 1e-2}],
    ids=["untied", "tied", "grouped"],
)
def test_logits_and_gradients_match_transformers(with_kernels, qk_norm, changes):
    model = random_model(kernels=with_kernels, qk_norm=qk_norm, **changes)
    stock, (ids, targets) = stock_model(model), random_batch(model)
    logits = stock(ids).logits
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    (loss / 3).backward()

    found = loss_and_gradients(model, (ids, targets))
    assert_near(model.logits(model(ids)), logits, TOLERANCE["fp32"])
    assert_near(found["loss"], loss, TOLERANCE["fp32"])
    expected = {name: value.grad for name, value in stock.named_parameters()}
    assert_near(stock_names(model, found), expected, TOLERANCE["fp32"])


def test_recompute_changes_nothing(with_kernels, precision):
    model = random_model(kernels=with_kernels, dropout=0.2)
    batch = random_batch(model)
    expected, state = loss_and_gradients(model, batch, precision), torch.get_rng_state()
    model.recompute_blocks()
    assert_same(loss_and_gradients(model, batch, precision), expected)
    assert_same(torch.get_rng_state(), state)


def test_a_loss_in_chunks_equals_the_whole(with_kernels, precision, monkeypatch):
    model = random_model(kernels=with_kernels)
    batch = random_batch(model)
    expected = loss_and_gradients(model, batch, precision)
    monkeypatch.setattr("lmp.models.loss.chunk_rows", lambda table: 50)
    assert_near(loss_and_gradients(model, batch, precision), expected, TOLERANCE[precision])


@pytest.mark.parametrize("tied", [False, True])
def test_log_probabilities_and_their_gradients_match_the_full_softmax(
    with_kernels, precision, tied, monkeypatch
):
    monkeypatch.setattr("lmp.models.loss.chunk_rows", lambda table: 50)
    model, plain = (
        random_model(kernels=with_kernels, tied=tied),
        random_model(kernels=False, tied=tied),
    )
    ids, targets = random_batch(model)
    token_weights = torch.randn(targets.shape, generator=torch.Generator().manual_seed(2))

    def results(network, log_probs):
        (log_probs * token_weights).sum().backward()
        gradients = {name: value.grad for name, value in network.weights().items()}
        return gradients | {"log_probs": log_probs.detach()}

    expected = -F.cross_entropy(plain.logits(plain(ids)).mT, targets, reduction="none")
    with autocast(precision):
        found = model.log_probs(model(ids), targets)
    assert not found[targets == IGNORED].any()
    assert_near(results(model, found), results(plain, expected), TOLERANCE[precision])


def test_a_blocks_parameters_keep_their_stored_names():
    stored = ["attention_norm", "qkv", "q_norm", "k_norm", "attention_out", "ffn_norm", "gate_up"]
    block = [f"blocks.0.{name}" for name in [*stored, "ffn_out"]]
    assert [*random_model(layers=1).weights()] == ["embedding", "final_norm", "head", *block]
    assert "blocks.1.qkv_bias" in random_model(qk_norm=False, qkv_bias=True).weights()


def test_padding_of_the_vocabulary_learns_nothing(with_kernels):
    model = random_model(kernels=with_kernels)
    found = loss_and_gradients(model, random_batch(model))
    assert len(model.head) > model.vocab_size
    assert not found["head"][model.vocab_size :].any()


def test_ignored_targets_give_no_loss_and_no_gradient(with_kernels):
    model = random_model(kernels=with_kernels)
    ids, targets = random_batch(model)
    found = loss_and_gradients(model, (ids, targets.fill_(IGNORED)))
    assert not any(value.any() for value in found.values())


def test_a_batch_of_no_rows_gives_no_loss_and_no_gradient(with_kernels):
    model = random_model(kernels=with_kernels)
    found = loss_and_gradients(model, random_batch(model, rows=0))
    assert not any(value.any() for value in found.values())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluating_gives_the_same_loss_and_leaves_training_possible(with_kernels, mode):
    model = random_model(kernels=with_kernels)
    ids, targets = random_batch(model)
    with mode():
        loss = model.loss(model(ids), targets)
    assert_same(loss, loss_and_gradients(model, (ids, targets))["loss"])


def test_no_token_sees_a_later_one(with_kernels, precision):
    model = random_model(kernels=with_kernels)
    ids, _ = random_batch(model)
    changed = ids.clone()
    changed[:, 35:] = 0
    with torch.autocast("cpu", enabled=precision == "bf16"):
        assert_same(model(changed)[:, :35], model(ids)[:, :35])


def test_initial_values_depend_on_the_name_and_the_seed():
    model = random_model()
    first = model.initial_value("blocks.0.qkv", seed=1)
    assert_same(random_model(layers=3).initial_value("blocks.0.qkv", seed=1), first)
    assert not torch.equal(model.initial_value("blocks.0.qkv", seed=2), first)
    assert not torch.equal(model.initial_value("blocks.1.qkv", seed=1), first)


def test_training_does_not_import_the_compiler(compiled):
    script = """
import sys
from tests.models.helpers import loss_and_gradients, random_batch, random_model
for kernels in (False, True):
    model = random_model(kernels=kernels)
    loss_and_gradients(model, random_batch(model), "bf16")
assert "torch._dynamo" not in sys.modules
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], check=True, cwd=root)

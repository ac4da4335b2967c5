import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lmp
from lmp.interop.families import DECODERS, LLAMA
from tests.interop.support import (
    AWKWARD,
    LLAMA3_ROPE,
    byte_level_tokenizer,
    edit_json,
    llama2_tokenizer,
    logits,
    publish,
    qwen_tokenizer,
    random_ids,
)
from tests.support import interrupted_at, prose, run, run_json, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")

BRIEF = ["--steps=12", "--set=train.batch_size=4", "--set=train.device=cpu"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("original"), "llama", byte_level_tokenizer())
    return folder


@pytest.fixture
def published(original, tmp_path):
    return shutil.copytree(original, tmp_path / "published")


@pytest.mark.parametrize(
    ("family", "make_tokenizer", "options"),
    [
        ("llama", byte_level_tokenizer, {"tie_word_embeddings": True, "rope_theta": 1e5}),
        ("llama", llama2_tokenizer, {"num_key_value_heads": 4, "shard_size": "40KB"}),
        ("qwen3", qwen_tokenizer, {"spare_rows": 70, "rms_norm_eps": 1e-2}),
        ("qwen3", byte_level_tokenizer, {"tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("llama", byte_level_tokenizer, {"rope_parameters": LLAMA3_ROPE}),
        ("qwen2", qwen_tokenizer, {"tie_word_embeddings": True}),
        ("mistral", llama2_tokenizer, {"sliding_window": None}),
    ],
)
def test_logits_and_ids_are_those_of_transformers(tmp_path, family, make_tokenizer, options):
    publish(folder := tmp_path / "model", family, tokenizer := make_tokenizer(), **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = random_ids(len(tokenizer), 64)
    assert (model(ids).logits - logits(folder, ids)).abs().max() < 1e-4
    ours = lmp.load(folder)
    for text in AWKWARD:
        ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == tokenizer.decode(ids)

    prompt = torch.tensor([tokenizer.encode("The cat")])
    never = {*range(len(tokenizer), model.config.vocab_size), *tokenizer.all_special_ids}
    never = [*never - {tokenizer.eos_token_id}] or None
    theirs = model.generate(prompt, do_sample=False, max_new_tokens=8, suppress_tokens=never)
    [own] = run_json("generate", folder, "The cat", "--temperature=0", "--max-tokens=8")
    assert own["ids"] == theirs[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("search", [{"temperature": 0}, {"beam": 1}])
def test_every_end_token_ends_the_text(published, search):
    [whole] = lmp.generate(lmp.load(published), "The cat", max_tokens=8, **search)
    end = whole["ids"][3]
    edit_json(published / "generation_config.json", eos_token_id=[0, end])
    [ended] = lmp.generate(lmp.load(published), "The cat", max_tokens=8, **search)
    assert ended["ids"] == whole["ids"][: whole["ids"].index(end)]


def test_the_older_form_of_a_marked_space_gains_none_between_passages(tmp_path):
    publish(folder := tmp_path / "model", "llama", tokenizer := llama2_tokenizer())
    steps = [{"type": "Prepend", "prepend": "▁"}]
    steps += [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    older = {"type": "Sequence", "normalizers": steps}
    edit_json(folder / "tokenizer.json", normalizer=older, pre_tokenizer=None)
    (tmp_path / "long.txt").write_text(text := prose(300), encoding="utf-8")
    scores = run_json("eval", folder, tmp_path / "long.txt")
    assert scores["tokens"] == len(tokenizer.encode(text))  # with the end in place of the start


def test_continued_pretraining_learns_resumes_and_needs_the_source_no_more(
    published, text, tmp_path
):
    before = run_json("eval", published, text)["bits_per_byte"]
    command = ["train", text, "--init-from", published, *BRIEF, "--name"]
    assert run_json(*command, "whole")["settings"]["tokenizer"]["kind"] == "imported"
    with interrupted_at(5):
        run(*command, "broken", status=130)
    shutil.rmtree(published)
    run(*command, "broken")
    assert weight_bytes("broken") == weight_bytes("whole")
    assert run_json("eval", "whole", text)["bits_per_byte"] < before - 0.1
    assert lmp.export("whole", tmp_path / "out", format="hf")["logit_difference"] < 1e-4


def test_a_hub_model_is_pinned_to_its_commit(published, text, tmp_path, monkeypatch):
    snapshot, asked = published.rename(tmp_path / ("a" * 40)), []

    def download(name, file, revision):
        asked.append((name, revision))
        if not (snapshot / file).exists():
            raise type("NotFound", (Exception,), {"response": SimpleNamespace(status_code=404)})
        return str(snapshot / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    plan = run_json("train", text, "--init-from=hf:org/model", "--dry-run", *BRIEF)
    assert plan["settings"]["train"]["init_from"] == f"hf:org/model@{snapshot.name}"
    assert asked[0] == ("org/model", None)
    assert set(asked[1:]) == {("org/model", snapshot.name)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2"'),
        ({"model_type": ["llama"]}, "model_type is"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling cannot be"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window is true"),
        ({"model_type": "qwen2"}, "q_proj.bias is missing"),
        ({"rope_scaling": {"type": "linear"}}, 'rope_type is "linear"'),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": -1}, "hidden_size cannot be -1"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3) must divide"),
        ({"intermediate_size": 10**12}, "gate_proj.weight has shape (48, 32)"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers cannot be"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight is extra"),
        ({"eos_token_id": 99999}, "eos_token_id"),
        ({"vocab_size": 100}, "only 100 embeddings"),
    ],
)
@mock.patch("lmp.extras.find_spec", lambda name: None)
def test_without_transformers_another_variant_is_refused(published, changes, message):
    edit_json(published / "config.json", **changes)
    assert message in run("generate", published, status=2).stderr


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_short_or_missing_is_named(published, name):
    (published / name).write_bytes((published / name).read_bytes()[:-20])
    assert name in run("generate", published, status=2).stderr
    (published / name).unlink()
    assert f"has no {name}" in run("generate", published, status=2).stderr


def test_a_malformed_tokenizer_is_refused_with_a_reason(published):
    edit_json(published / "tokenizer.json", normalizer={"type": "Sequence"})
    assert re.search(r"is unusable: \w", run("generate", published, status=2).stderr)


def test_an_index_cannot_point_outside_its_folder(published, tmp_path):
    (published / "model.safetensors").rename(tmp_path / "other.safetensors")
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    (published / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lie beside it" in run("generate", published, status=2).stderr


def test_code_in_the_folder_is_never_run(published, tmp_path):
    (published / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "custom.Thing")
    edit_json(published / "config.json", auto_map=classes)
    run("export", published, "--format=hf", "--out", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_two_tables_that_differ_stay_untied(published):
    ids = random_ids(300, 8)
    untied = logits(published, ids)
    edit_json(published / "config.json", tie_word_embeddings=True)
    assert torch.equal(logits(published, ids), untied)


def test_weights_that_are_not_finite_are_refused(published):
    tensors = load_file(published / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.full([32], torch.nan)}, published / "bad")
    (published / "bad").replace(published / "model.safetensors")
    assert "not finite" in run("generate", published, status=2).stderr


def test_a_source_that_is_nearly_right_gets_the_remedy(published, monkeypatch):
    monkeypatch.chdir(published.parent)
    assert "./published" in run("generate", "published", status=2).stderr
    assert "hf:ORG/MODEL" in run("generate", "org/model", status=2).stderr
    assert "not a run" in run("generate", "./published", "--checkpoint=best", status=2).stderr


def test_a_model_with_a_window_opens_with_that_as_its_context(tmp_path, exp):
    theirs = publish(tmp_path / "m", "mistral", llama2_tokenizer(), sliding_window=24)
    ids = random_ids(theirs.config.vocab_size, 24)
    torch.testing.assert_close(logits(tmp_path / "m", ids), theirs(ids).logits, atol=1e-4, rtol=0)
    assert lmp.score(tmp_path / "m", text="The cat")["context"] == 24


@mock.patch("lmp.extras.find_spec", lambda name: None)
def test_one_table_adds_a_family(tmp_path, exp, monkeypatch):
    """Phi-3 computes what Llama does, with its projections fused."""
    fused = {
        "blocks.{}.qkv": "model.layers.{}.self_attn.qkv_proj.weight",
        "blocks.{}.gate_up": "model.layers.{}.mlp.gate_up_proj.weight",
    }
    phi3 = replace(LLAMA, class_prefix="Phi3", tensors=LLAMA.tensors | fused)
    theirs = publish(tmp_path / "phi", "phi3", byte_level_tokenizer(), pad_token_id=0)
    with pytest.raises(lmp.LmpError, match="own code reads"):
        lmp.load(tmp_path / "phi")
    monkeypatch.setitem(DECODERS, "phi3", phi3)
    ids = random_ids(theirs.config.vocab_size, 40)
    torch.testing.assert_close(logits(tmp_path / "phi", ids), theirs(ids).logits, atol=1e-4, rtol=0)


SHORT_RUN = {"train.steps": 2, "model.context": 16}


def test_what_was_not_trained_leaves_as_it_came(text, tmp_path, exp):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|pad|>", "extra_special_tokens": ["<|tool|>"]})
    publish(base := tmp_path / "base", "llama", tokenizer)
    edit_json(base / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9)
    lmp.train(text, name="a", settings={"train.init_from": str(base), **SHORT_RUN})
    lmp.export("a", out := tmp_path / "out", format="hf")
    before, after = (json.loads((x / "generation_config.json").read_text()) for x in (base, out))
    assert after == before
    assert transformers.AutoTokenizer.from_pretrained(out).pad_token == "<|pad|>"
    assert transformers.AutoConfig.from_pretrained(out).max_position_embeddings == 64


def test_the_start_token_and_added_tokens_are_the_tokenizers_own(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<|start|>"})
    publish(tmp_path, "llama", tokenizer, spare_rows=1)
    edit_json(tmp_path / "config.json", bos_token_id=tokenizer.eos_token_id)
    listed = {str(len(tokenizer)): {"content": "<think>", "special": False}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    ours = lmp.load(tmp_path)._stored.tokenizer
    assert ours.start_id == tokenizer.bos_token_id
    assert ours.encode("<think>") == [len(tokenizer)]


def test_an_own_model_with_qkv_biases_keeps_its_tokenizer(text, tmp_path, exp):
    biases = {"model.qkv_bias": True, "model.qk_norm": False, "model.width": 32}
    lmp.train(text, name="a", settings=SHORT_RUN | biases)
    assert lmp.export("a", tmp_path / "out", format="hf")["logit_difference"] < 1e-4
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.decode(theirs.encode("The cat sees"), skip_special_tokens=True) == "The cat sees"

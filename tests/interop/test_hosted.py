"""Other families run as transformers' own classes, behind the same commands."""

import json

import pytest
import tokenizers
import torch
import transformers
from tokenizers.processors import RobertaProcessing, TemplateProcessing

import lmp
from lmp.models.hosted.decoder import Past
from tests.distributed.support import LAYOUTS
from tests.interop.support import byte_level_tokenizer, edit_json, logits, publish, random_ids
from tests.models.helpers import assert_near
from tests.support import interrupted_at, prose, run, run_json, values, weight_bytes
from tests.tasks.support import data_of

pytestmark = pytest.mark.usefixtures("exp")
UNGROUPED = {"num_key_value_heads": 4, "head_dim": 8}
DECODERS = {
    "gpt2": {},
    "gpt_neox": {"head_dim": 8},
    "gemma3_text": {"sliding_window": 8, "hidden_size": 64},
    "gemma2": {"final_logit_softcapping": 2.0, "hidden_size": 64},
    "granite": {"logits_scaling": 4.0},
    "phi": UNGROUPED,
    "phi3": {"pad_token_id": 0, **UNGROUPED},
    "mixtral": {"num_local_experts": 4},
    "llama": {"attention_bias": True},
    "mamba": {"state_size": 4},
    "falcon": {"head_dim": None},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32, "head_dim": 8},
}
ENCODERS = ["roberta", "distilbert", "modernbert"]
SHORT = {"model.context": 16, "train.batch_size": 4, "train.steps": 4, "train.log_every": 1}
SHORT |= {"train.precision": "fp32", "train.device": "cpu", "optim.lr": 0.003}


def tune(data, source, name, settings=None, command=("train",), status=0):
    given = (f"--set={k}={json.dumps(v)}" for k, v in (SHORT | (settings or {})).items())
    return run(*command, data, "--init-from", source, "--name", name, *given, status=status)


def decoder(folder, family):
    return publish(folder, family, byte_level_tokenizer(), **DECODERS[family])


def encoder(folder, family):
    made = tokenizers.ByteLevelBPETokenizer()
    names = ["<s>", "<pad>", "</s>", "<mask>"]
    made.train_from_iterator([prose(200)], 320, show_progress=False, special_tokens=names)
    built = tokenizers.Tokenizer.from_str(made.to_str())
    ends = ("</s>", 2), ("<s>", 0)
    built.post_processor = TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", list(ends))
    if family == "roberta":
        built.post_processor = RobertaProcessing(*ends)
    roles = dict(zip(("cls_token", "pad_token", "sep_token", "mask_token"), names, strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=built, **roles)
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "hidden_dim": 64, "max_position_embeddings": 64}
    sizes["max_position_embeddings"] += 2 * (family == "roberta")
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "type_vocab_size": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes | ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_gives_transformers_logits_with_and_without_its_cache(tmp_path, family):
    theirs = decoder(tmp_path, family)
    ids = random_ids(theirs.config.vocab_size, 20)
    assert_near(logits(tmp_path, ids), theirs(ids).logits, 1e-4)

    network = lmp.load(tmp_path)._network
    state = network.start(torch.tensor([3, 0]), 20)
    # RecurrentGemma keeps its state inside its layers, so it reads each prefix again.
    assert isinstance(state, Past) == (family != "recurrent_gemma")
    network.step(ids[:, :18], state)
    state.reorder(torch.tensor([1, 0, 0]))
    found = [network.step(ids[[1, 0, 0], n : n + 1], state) for n in (18, 19)][-1]
    expected = [theirs(row[None]).logits[0, -1] for row in (ids[1], ids[0, 3:], ids[0, 3:])]
    assert_near(found, torch.stack(expected), 1e-4)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_learns_resumes_and_exports(text, tmp_path, family, rank):
    decoder(base := tmp_path / "base", family)
    tune(text, base, "whole", {"lora.rank": rank})
    assert values("whole", "valid/loss")[-1] < values("whole", "valid/loss")[0]
    with interrupted_at(2):
        tune(text, base, "stopped", {"lora.rank": rank}, status=130)
    run("train", "--name", "stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")

    run("export", "whole", "--format=hf", "--out", tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ids = random_ids(theirs.config.vocab_size, 16)
    # Mamba rounds its last hidden state to the type of its frozen head.
    tolerance = 5e-3 if family.startswith("mamba") and rank else 1e-4
    assert_near(logits("whole", ids), theirs(ids).logits.detach(), tolerance)


@pytest.mark.parametrize(("family", "layout"), [("gpt_neox", "ddp-2"), ("mixtral", "fsdp-2")])
def test_processes_and_recomputing_change_nothing(text, tmp_path, family, layout):
    decoder(tmp_path, family)
    tune(text, tmp_path, "one")
    tune(text, tmp_path, "two", {"train.recompute": True}, ("train-ddp", *LAYOUTS[layout]))
    assert values("two", "train/loss") == pytest.approx(values("one", "train/loss"), rel=1e-4)


def test_a_decoder_learns_to_chat(data, tmp_path):
    decoder(base := tmp_path / "base", "gpt2")
    tune(data_of(data, "chat")[0], base, "talk", {"task.kind": "chat", "model.context": 64})
    assert isinstance(lmp.chat("talk", [{"role": "user", "content": "Hi"}], max_tokens=3), dict)
    refusal = run("export", "talk", "--format=gguf", "--out", tmp_path / "a.gguf", status=2)
    assert "convert_hf_to_gguf.py" in refusal.stderr
    run("export", "talk", "--format=hf", "--out", tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_fills_masks_as_transformers_does(tmp_path, family):
    model, tokenizer = encoder(tmp_path, family)
    inputs = tokenizer("The cat<mask> the moon.", return_tensors="pt")
    shares = model(input_ids=inputs["input_ids"]).logits[inputs["input_ids"] == 3].softmax(-1)
    [[best, *_]] = lmp.generate(tmp_path, "The cat [MASK] the moon.")[0]["candidates"]
    assert best["probability"] == pytest.approx(shares[0, 4:].max().item(), rel=1e-4)


@pytest.mark.parametrize(("task", "rank"), [("bert", 0), ("classify", 4), ("tag", 0), ("span", 4)])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_is_tuned_for_every_task(data, tmp_path, family, task, rank):
    encoder(base := tmp_path / "base", family)
    settings = {"task.kind": task, "lora.rank": rank, "model.context": 64}
    tune(data_of(data, task)[0], base, "whole", settings)
    with interrupted_at(2):
        tune(data_of(data, task)[0], base, "stopped", settings, status=130)
    run("train", "--name", "stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")
    exported = run_json("export", "whole", "--format=hf", "--out", tmp_path / "out")
    assert exported["logit_difference"] < 1e-4
    given = data_of(data, task)[0]
    ours, again = (run_json("eval", one, given)["loss"] for one in ("whole", tmp_path / "out"))
    assert again == pytest.approx(ours, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "task", "reason"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}, "causal", "its own code"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "causal", "no causal or masked"),
        ({"quantization_config": {"bits": 4}}, "causal", "lora.base_bits=4"),
        ({}, "classify", "These tasks can: causal, chat"),
    ],
)
def test_what_cannot_work_is_refused_without_the_weights(text, tmp_path, changes, task, reason):
    decoder(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    edit_json(tmp_path / "config.json", **changes)
    assert reason in tune(text, tmp_path, "a", {"task.kind": task}, status=2).stderr


def test_a_pickle_is_not_read(text, tmp_path):
    torch.save(decoder(tmp_path, "gpt2").state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert "can run code" in tune(text, tmp_path, "a", status=2).stderr

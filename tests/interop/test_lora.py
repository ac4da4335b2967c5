"""LoRA computes what PEFT does, and its runs resume, divide and export as any others."""

import json
import shutil
import tomllib
from unittest import mock

import peft
import pytest
import torch
import transformers

import lmp
from lmp.hardware import devices
from lmp.kernels.ops import KernelOps
from lmp.kernels.plain import Ops
from lmp.models import lora
from lmp.planning import adapters
from tests.distributed.support import EACH_STRATEGY, LAYOUTS
from tests.interop.support import (
    byte_level_tokenizer,
    llama_cpp_greedy,
    logits,
    publish,
    random_ids,
)
from tests.interop.test_hosted import decoder, tune
from tests.models.helpers import assert_near
from tests.support import (
    folder,
    interrupted_at,
    run,
    run_json,
    train,
    values,
    weight_bytes,
    weights,
)
from tests.tasks.support import data_of, train_case

pytestmark = pytest.mark.usefixtures("exp")
RANK = {"lora.rank": 4}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


@pytest.fixture
def base(tmp_path):
    model = publish(tmp_path / "base", "llama", byte_level_tokenizer(), **SIZES)
    model.bfloat16().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def in_peft(name, out, auto=transformers.AutoModelForCausalLM):
    run("export", name, "--format=peft", "--out", out)
    return peft.PeftModel.from_pretrained(auto.from_pretrained(out / "base"), out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (3, 1632, 416), (77, 96, 1632), (1030, 832, 224)]
)
def test_the_kernel_equals_plain_torch(compiled, dtype, rows, inputs, outputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    given = [torch.randn(size) for size in ((rows, inputs), (5, inputs), (outputs, 5))]
    d_out, found = torch.randn(rows, outputs), []
    for ops in (Ops(), KernelOps(dtype)):
        x, down, up = leaves = [value.clone().requires_grad_() for value in given]
        out = ops.frozen_linear(x, weight, None, bias, down, up).float()
        found.append([out, *torch.autograd.grad(out, leaves, d_out)])
    for plain, kernel in zip(*found, strict=True):
        assert (kernel - plain).norm() < (1e-5 if dtype == torch.float32 else 2e-2) * plain.norm()


@pytest.mark.parametrize("kernels", [False, True])
def test_the_loss_and_the_gradients_equal_pefts(text, base, tmp_path, kernels):
    tune(text, base, "a", RANK)
    theirs = in_peft("a", tmp_path / "out").requires_grad_()
    ours = lmp.load("a")._network
    ours.use_kernels(kernels)
    for name, value in ours.named_parameters():
        value.requires_grad_("lora_" in name)
    ids = random_ids(ours.vocab_size, 16)
    loss = ours.loss(ours(ids[:, :-1]), ids[:, 1:]) / ids[:, 1:].numel()
    expected = theirs(ids, labels=ids).loss
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    for block, layer in zip(ours.blocks, theirs.base_model.model.model.layers, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        for own, parts in [
            (block.attention.qkv, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (block.attention.out, [attention.o_proj]),
            (block.feed_forward.gate_up, [mlp.gate_proj, mlp.up_proj]),
            (block.feed_forward.out, [mlp.down_proj]),
        ]:
            for side in "AB":
                gradients = [getattr(x, f"lora_{side}").default.weight.grad for x in parts]
                assert_near(getattr(own, f"lora_{side.lower()}").grad, torch.cat(gradients), 1e-4)


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_both_exports_give_the_runs_logits(text, base, tmp_path, family, bits):
    if family == "gpt2":
        decoder(base := tmp_path / "gpt2", family)
    tune(text, base, "a", RANK | {"lora.base_bits": bits})
    assert values("a", "valid/loss")[-1] < values("a", "valid/loss")[0]
    run("export", "a", "--format=hf", "--out", tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    ids = random_ids(merged.config.vocab_size, 16)
    for theirs in (merged, in_peft("a", tmp_path / "adapter")):
        assert_near(logits("a", ids), theirs(ids).logits.detach(), 1e-4)


def test_four_bits_stay_near_the_original(text, base):
    tune(text, base, "a", RANK | {"lora.base_bits": 4})
    stored = lmp.load("a")._stored.merged(with_adapters=False)
    original = lmp.load(base)._stored.fetch("blocks.0.gate_up", (256, 64)).float()
    assert (stored.fetch("blocks.0.gate_up", (256, 64)) - original).norm() < 0.11 * original.norm()
    assert weights("a")["blocks.0.gate_up"].shape == (256, 32)


def test_four_bits_alone_ask_for_adapters(text, base):
    assert "LoRA of rank 16" in tune(text, base, "a", {"lora.base_bits": 4}).stderr


def test_a_run_holds_only_adapters_and_outlives_its_base(text, base):
    tune(text, base, "whole", RANK)
    with interrupted_at(2):
        tune(text, base, "stopped", RANK, status=130)
    shutil.rmtree(base)
    run("train", "--name", "stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")
    checkpoint = lmp.load("stopped")._stored.checkpoint
    assert all(".lora_" in name for name in checkpoint.names("model"))
    assert weights("stopped")["blocks.0.qkv"].dtype == torch.bfloat16
    run("clean", "stopped")
    assert run_json("eval", "stopped")["loss"] == pytest.approx(values("whole", "valid/loss")[-1])


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_accumulation_and_every_strategy_end_alike(text, base, layout):
    settings = RANK | {"lora.base_bits": 4 if "fsdp" in layout else 16}
    tune(text, base, "one", settings)
    command = "train-ddp", *LAYOUTS[layout]
    tune(text, base, "two", settings | {"train.micro_batch_size": 1}, command)
    for tag in ("train/loss", "train/grad_norm", "valid/loss"):
        assert values("two", tag) == pytest.approx(values("one", tag), rel=1e-4)


@pytest.mark.parametrize("rank", [None, 0, 2])
def test_a_child_begins_where_the_adapters_ended(text, base, rank):
    tune(text, base, "parent", RANK)
    tune(text, "parent", "child", {} if rank is None else {"lora.rank": rank})
    begun, ended = values("child", "valid/loss")[0], values("parent", "valid/loss")[-1]
    assert begun == pytest.approx(ended, rel=1e-3 if rank else 1e-5)


def test_an_own_run_and_an_own_encoder_take_adapters(text, data, tmp_path):
    train(text, "own")
    tune(text, "own", "a", RANK)
    ids = random_ids(lmp.load("a").tokenizer.vocab_size, 16)
    assert_near(logits("a", ids), in_peft("a", tmp_path / "a")(ids).logits.detach(), 1e-4)

    train_case(data, "bert", "encoder")
    tune(data_of(data, "classify")[0], "encoder", "b", RANK | {"task.kind": "classify"})
    theirs = in_peft("b", tmp_path / "b", transformers.AutoModelForSequenceClassification)
    ours, lengths = lmp.load("b")._network, torch.tensor([16, 16])
    ids = random_ids(ours.vocab_size, 16)
    found = ours.logits(ours(ids, torch.zeros_like(ids), lengths), lengths)
    assert_near(found, theirs(input_ids=ids).logits.detach(), 1e-4)


def test_a_published_model_in_bf16_is_never_held_in_fp32(base):
    network = lmp.load(base)._network
    assert {value.dtype for value in network.parameters() if value.ndim > 1} == {torch.bfloat16}
    assert lora.adapted_layers(network)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    ids = random_ids(network.vocab_size, 16)
    assert_near(logits(base, ids), theirs(ids).logits.detach(), 1e-4)


def test_it_is_chosen_and_said_when_it_learns_more_or_nothing_else_fits(text, base):
    def plan(*more):
        given = "train", text, "--init-from", base, "--dry-run", "--steps=2", *more
        return run_json(*given)["settings"]["lora"], run(*given).stderr

    assert plan()[0] == {"rank": 0}
    with mock.patch.object(adapters, "_FEWEST_PARAMETERS", 1):
        chosen, notices = plan()
        assert (chosen["rank"], chosen["base_bits"]) == (16, 16)
        assert "It learns more in the time" in notices
        assert plan("--set=optim.lr=1e-4")[0] == {"rank": 0}

    publish(base, "llama", byte_level_tokenizer(), hidden_size=512, intermediate_size=4096)
    with mock.patch.object(devices, "memory", lambda _: 120e6):
        chosen, notices = plan()
    assert chosen["rank"] == 16
    assert "would not fit" in notices


@pytest.mark.parametrize("setting", ["lora.rank=4", "lora.alpha=8", "lora.base_bits=4"])
def test_it_needs_a_parent(text, setting):
    assert "--init-from" in train(text, "a", None, f"--set={setting}", status=2).stderr


def test_adapters_move_no_further_for_repeating_a_text_more_often(text, base):
    def distance(epochs):
        given = f"--epochs={epochs}", "--set=lora.rank=4", "--set=train.batch_size=8"
        plan = tomllib.loads(run("train", text, "--init-from", base, *given, "--dry-run").stdout)
        return plan["optim"]["lr"] * plan["train"]["steps"]

    assert distance(1) > distance(4) >= 0.95 * distance(40)


def test_a_timed_run_learns_how_often_it_will_repeat_before_it_takes_a_rate(data, base):
    given = data_of(data, "chat")[0], "--task=chat", "--init-from", base, "--set=lora.rank=4"
    once = run_json("train", *given, "--epochs=1", "--dry-run")
    # By this speed the time would allow about one epoch. Really it allows the most, which is four.
    slow = 3 * once["flops"] / 200 / torch.get_num_threads()
    with mock.patch.object(devices, "matmul_rate", lambda *_: slow):
        timed = run_json("train", *given, "--time=200s", "--name=timed")
    four = run_json("train", *given, "--epochs=4", "--dry-run")
    rates = [own["settings"]["optim"]["lr"] for own in (timed, four)]
    assert rates[0] == pytest.approx(rates[1], rel=0.2)


def test_a_reply_that_conversations_share_counts_as_repeated(base, tmp_path):
    def rate(openings):
        rows = []
        for number in range(40):
            texts = f"Q {number % openings:02}", "One reply.", f"Q {number:02}", "Two reply."
            roles = "user", "assistant", "user", "assistant"
            turns = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]
            rows.append(json.dumps({"messages": turns}))
        (path := tmp_path / f"{openings}.jsonl").write_text("\n".join(rows))
        (valid := tmp_path / "valid.jsonl").write_text(rows[0].replace("Q", "Other"))
        given = path, "--valid", valid, "--task=chat", "--init-from", base, "--set=lora.rank=4"
        return run_json("train", *given, "--epochs=8", "--dry-run")["settings"]["optim"]["lr"]

    # Of 80 replies, 10 first ones and 40 second ones differ.
    assert rate(10) / rate(40) == pytest.approx(50 / 80, rel=0.1)


def test_a_sweep_over_ranks_gives_each_run_its_own_rate_and_scale(text, base):
    varied = "--vary=lora.rank=0,2,8", "--set=model.context=16", "--set=train.batch_size=2"
    run("sweep", text, "--init-from", base, "--name=ranks", "--steps=2", *varied)
    paths = {rank: folder(f"ranks-rank{rank}-seed0") / "config.toml" for rank in (0, 2, 8)}
    by_rank = {rank: tomllib.loads(path.read_text()) for rank, path in paths.items()}
    assert [by_rank[rank]["lora"]["alpha"] for rank in (2, 8)] == [4, 16]
    assert by_rank[0]["optim"]["lr"] != by_rank[2]["optim"]["lr"] == by_rank[8]["optim"]["lr"]


def test_llama_cpp_runs_a_merged_export_in_4_bits(text, base, tmp_path):
    tune(text, base, "a", RANK)
    for dtype in ("f32", "q4_0"):
        run("export", "a", "--format=gguf", f"--dtype={dtype}", "--out", tmp_path / f"{dtype}.gguf")
    assert (tmp_path / "q4_0.gguf").stat().st_size < (tmp_path / "f32.gguf").stat().st_size / 4
    [ours] = lmp.generate("a", "The cat", max_tokens=4, temperature=0)
    assert llama_cpp_greedy(tmp_path / "f32.gguf", "The cat", 4) == ours["ids"]
    assert len(llama_cpp_greedy(tmp_path / "q4_0.gguf", "The cat", 4)) == 4

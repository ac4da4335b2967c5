"""DPO computes what TRL does, and its runs resume, divide, talk and export as any others."""

import json
import shutil

import datasets
import pytest
import torch
import transformers
import trl

from lmp.config.catalog import draft
from lmp.errors import InputError
from lmp.tasks.spec import open_dataset
from tests.chat.support import publish_chatml, talk
from tests.chat.test_reading import save
from tests.distributed.support import LAYOUTS, assert_close
from tests.interop.support import logits, random_ids
from tests.interop.test_hosted import tune
from tests.models.helpers import assert_near
from tests.support import interrupted_at, run, run_json, values, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")
DPO = {"task.kind": "preference", "model.context": 128}
A, GOOD, BAD = "Who paints?", "My aunt.", "Go away, you cat."
ROWS = [{"prompt": f"{n}: {A}", "chosen": f"{GOOD} {n}", "rejected": BAD} for n in range(40)]
each_way = pytest.mark.parametrize("rank", [0, 4])


@pytest.fixture
def pairs(tmp_path):
    return save(tmp_path / "pairs.jsonl", ROWS)


def opened(path):
    return open_dataset(draft({"task.kind": "preference", "data.train": [str(path)]}))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": A, "chosen": GOOD, "rejected": BAD},
        {"prompt": A, "chosen": f"{A} {GOOD}", "rejected": f"{A} {BAD}"},
        {"instruction": A, "input": "", "output": "Other.", "chosen": GOOD, "rejected": BAD},
        {"prompt": talk(A), "chosen": talk(A, GOOD)[1:], "rejected": talk(A, BAD)[1:]},
        {"chosen": talk(A, GOOD), "rejected": talk(A, BAD)},
        {"prompt": A, "messages": talk(A, GOOD), "chosen": talk(A, GOOD), "rejected": talk(A, BAD)},
        {
            side: f"Human: {A}\n\nAssistant: {own}"
            for side, own in [("chosen", GOOD), ("rejected", BAD)]
        },
    ],
)
def test_every_layout(tmp_path, row, suffix):
    found = opened(save(tmp_path / f"x.{suffix}", [row, row | {"rejected": row["chosen"]}, row]))
    assert [[turn.content for turn in own] for _, own in found.train[0]] == [[A, GOOD, BAD]] * 2
    assert "skipped 1 pair without a difference" in found.describe()[0]


def test_a_reply_may_begin_with_its_prompts_words(tmp_path):
    rows = [{"prompt": "Hi", "chosen": "Hi there!", "rejected": "Hi."}, ROWS[0]]
    _, turns = next(iter(opened(save(tmp_path / "x.jsonl", rows)).train[0]))
    assert [turn.content for turn in turns] == ["Hi", "Hi there!", "Hi."]


def test_what_is_no_pair_is_refused(tmp_path, pairs):
    with pytest.raises(InputError, match='"rejected"'):
        opened(save(tmp_path / "x.jsonl", [{"prompt": A, "chosen": GOOD}]))
    with pytest.raises(InputError, match="different prompts"):
        opened(save(tmp_path / "y.jsonl", [{"chosen": talk(A, GOOD), "rejected": talk("?", BAD)}]))
    assert "--init-from" in run("train", pairs, "--task=preference", status=2).stderr


def test_the_loss_and_the_gradient_equal_trls(chatml, tmp_path):
    path, lr = save(tmp_path / "few.jsonl", ROWS[:4]), 0.01
    given = DPO | {"lora.rank": 0, "task.anchor": 0, "optim.kind": "sgd", "optim.lr": lr}
    given |= {"optim.momentum": 0, "optim.clip": 0, "schedule.kind": "constant"}
    given |= {"schedule.warmup_steps": 0, "data.valid": [str(path)], "data.keep_apart": False}
    tune(path, chatml, "a", given | {"train.steps": 3})

    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(chatml) for _ in "ab")
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatml)
    # TRL would also score the line break after the end of a reply.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ '\n' }}", "{{ '\n' if m.role != 'assistant' }}"
    )
    rows = [
        {"prompt": talk(row["prompt"])} | {k: talk("", row[k])[1:] for k in ("chosen", "rejected")}
        for row in ROWS[:4]
    ]
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    config = trl.DPOConfig(tmp_path / "trl", beta=0.1, **options)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=tokenizer
    )
    batch = trainer.data_collator([*trainer.train_dataset])
    losses, optimizer = [], torch.optim.SGD(model.parameters(), lr)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := trainer.compute_loss(model, batch)).backward()
        norm = torch.nn.utils.get_total_norm([value.grad for value in model.parameters()])
        losses.append((loss.item(), norm.item()))
        optimizer.step()
    ours = zip(values("a", "train/loss"), values("a", "train/grad_norm"), strict=True)
    assert [*ours] == [pytest.approx(own, rel=1e-4) for own in losses]
    ids = random_ids(model.config.vocab_size, 16)
    assert_near(logits("a:last", ids), model(ids).logits.detach(), 1e-4)


@each_way
def test_it_learns_resumes_talks_and_exports(pairs, chatml, tmp_path, rank):
    given = DPO | {"lora.rank": rank, "train.steps": 8}
    tune(pairs, chatml, "whole", given)
    assert values("whole", "valid/loss")[0] == pytest.approx(0.6931, abs=1e-3)
    with interrupted_at(3):
        tune(pairs, chatml, "stopped", given, status=130)
    run("train", "--name", "stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")
    run("verify", "whole")
    scores = run_json("eval", "whole")
    assert scores["loss"] == pytest.approx(values("whole", "valid/loss")[-1], abs=1e-4)
    assert scores["accuracy"] == 1 and scores["margin"] > 0
    assert run_json("eval", "whole", save(tmp_path / "new.jsonl", ROWS[:3]))["examples"] == 3
    assert "bits_per_byte" in run_json("eval", "whole", pairs, "--task=chat")
    run("chat", "whole", "--max-tokens=3", stdin="Hi\n")
    run("export", "whole", "--format=hf", "--out", tmp_path / "out")


@each_way
def test_two_ranks_and_accumulation_end_alike(pairs, chatml, rank):
    given = DPO | {"lora.rank": rank, "optim.kind": "sgd", "train.batch_size": 5}
    tune(pairs, chatml, "one", given)
    split = given | {"train.micro_batch_size": 2}
    tune(pairs, chatml, "two", split, command=("train-ddp", *LAYOUTS["ddp-2"]))
    assert_close("two", "one", 1e-3)


def test_the_reference_is_a_parent_with_its_adapters(pairs, chatml):
    tune(pairs, chatml, "talks", DPO | {"task.kind": "chat", "lora.rank": 16, "optim.lr": 0.02})
    tune(pairs, "talks", "a", DPO)
    assert values("a", "valid/loss")[0] == pytest.approx(0.6931, abs=1e-4)
    before = run_json("eval", "talks", pairs)["loss"]
    assert json.loads(run("eval", "a", pairs, "--json").stdout)["chosen_loss"] < before + 0.05


def test_a_reference_that_has_changed_is_refused(pairs, tmp_path):
    tune(
        pairs,
        base := publish_chatml(tmp_path / "base"),
        "a",
        DPO | {"lora.rank": 0, "train.device": "auto"},
    )
    run("export", "a", "--format=hf", "--out", tmp_path / "other")
    shutil.rmtree(base)
    run("eval", "a")
    (tmp_path / "other").rename(base)
    assert "other weights" in run("eval", "a", save(pairs, ROWS[5:7]), status=2).stderr

"""Tuning scores the replies alone, loses nothing in silence, and allows a fair comparison."""

import pytest
import torch
import transformers

import lmp
from lmp.models.spec import ModelSpec
from lmp.tasks.chat.task import ChatTask
from tests.chat.support import publish_brackets, talk, write_talks
from tests.support import metrics, prose, run, run_json, train, values

UNEVEN = [
    talk(*(prose(1 + n % 3, 9 * n + turn) for turn in range(2 + n % 2 * 2))) for n in range(9)
]


def tune(source, name, *more, status=0):
    fixed = "--task=chat", "--set=train.precision=fp32", "--set=train.log_every=1"
    return run("train", *more, "--init-from", source, "--name", name, *fixed, status=status)


def test_the_loss_is_that_of_transformers_on_each_conversation_alone(chatml, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(chatml)
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(chatml), 0.0, 0
    for own in UNEVEN:
        found = tokenizer.apply_chat_template(own, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor([found["input_ids"]]), torch.tensor([found["assistant_masks"]])
        total += model(ids, labels=ids.where(mask == 1, -100)).loss.item() * int(mask.sum())
        count += int(mask.sum())
    path = write_talks(tmp_path / "talks.jsonl", UNEVEN)
    scores = run_json("eval", chatml, path, "--task=chat")
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(total / count, abs=1e-4), count)
    assert scores["bytes"] == sum(len(m["content"].encode()) for own in UNEVEN for m in own[1::2])

    valid = "--valid", path, "--set=data.keep_apart=false"
    tune(chatml, "one-batch", path, *valid, "--steps=1", "--set=train.batch_size=9")
    assert values("one-batch", "train/loss") == [pytest.approx(total / count, abs=1e-4)]
    assert metrics("one-batch", "valid/loss")[0] == (0, pytest.approx(total / count, abs=1e-4))


def test_a_long_conversation_is_split_and_what_cannot_fit_is_counted(tuned, tmp_path):
    path = write_talks(tmp_path / "long.jsonl", [talk(*["Who?", "Tom."] * 9, system="Go.")])
    whole, split = (run("eval", tuned, path, f"--context={n}").stdout for n in (256, 48))
    assert whole.splitlines()[4:6] == split.splitlines()[4:6]  # the tokens and the bytes

    talks = [talk("Who?", "Tom."), talk("Who?", prose(40)), talk(prose(40), "Tom."), *UNEVEN[1:2]]
    said = run("eval", tuned, write_talks(path, talks), "--context=64").stderr
    assert "Split 1 of 4 conversations" in said
    first = f"the context of 64 tokens; the first is {path}, line"
    assert f"Cut short the reply of 1 of 5 exchanges, to fit {first} 2" in said
    assert f"Dropped 1 of 5 exchanges with no reply in {first} 3" in said
    assert "No reply is left" in run("eval", tuned, path, "--context=2", status=2).stderr


def test_a_conversation_that_the_template_refuses_is_named(tmp_path):
    path = write_talks(tmp_path / "talks.jsonl", [talk("A", "B"), talk("A", "B", system="C")])
    said = run("eval", publish_brackets(tmp_path / "model"), path, "--task=chat").stderr
    assert "line 2. The model's chat template fails: No system turns." in said


def test_plain_text_is_mixed_in_and_scored_apart(tuned, talks, text, monkeypatch):
    windows, examples = [], ChatTask.examples
    monkeypatch.setattr(ChatTask, "examples", lambda *a: windows.extend(o := examples(*a)) or o)
    valid = "--valid", talks, "--valid", text, "--set=data.keep_apart=false"
    valid += ("--set=train.batch_tokens=256",)
    said = tune(
        "base", "mixed", talks, text, *valid, "--epochs=2", "--set=task.text_share=0.4"
    ).stderr
    lengths = [window.scored for window in windows if window.mask is None]
    assert sum(lengths) / sum(window.scored for window in windows) == pytest.approx(0.4, abs=0.03)
    assert max(values("mixed", "train/padding")) < 0.1
    assert "Step 0: validation loss" in said
    assert f"prose {values('mixed', 'valid/prose/loss')[0]:.4f})" in said

    scores = run_json("eval", "mixed")
    assert scores["loss"] == scores["sets"]["talks"]["loss"]
    assert scores["sets"]["prose"]["loss"] == pytest.approx(
        run_json("eval", "mixed", text, "--task=causal")["loss"]
    )
    before = run_json("eval", "base", text)["bits_per_byte"]
    assert values("mixed", "valid/prose/bits_per_byte")[0] == pytest.approx(before)
    assert "no effect" in tune("base", "x", talks, "--set=task.text_share=0.4", status=2).stderr


def test_step_0_is_never_the_best(tuned, talks):
    tune(tuned, "worse", talks, "--steps=2", "--set=optim.lr=1")
    first, last = values("worse", "valid/loss")
    assert (first < last, run_json("runs", "worse")[0]["best_step"]) == (True, 2)


def test_further_pretraining_keeps_the_template(chatml, text, tmp_path):
    run("train", text, "--init-from", chatml, "--name=adapted", "--steps=1")
    lmp.export("adapted", tmp_path, format="hf")
    before, after = map(transformers.AutoTokenizer.from_pretrained, (chatml, tmp_path))
    assert after.apply_chat_template(UNEVEN[1]) == before.apply_chat_template(UNEVEN[1])


def test_eval_tells_its_context_and_shows_each_set(text, tmp_path, chatml):
    (other := tmp_path / "other.txt").write_text(prose(20, seed=5), encoding="utf-8")
    train(text, "two-sets", {"data.keep_apart": False}, "--valid", text, "--valid", other)
    scores = run_json("eval", "two-sets")
    assert scores["context"] == 16
    assert scores["sets"]["other"].items() <= run_json("eval", "two-sets", other).items()
    assert run("eval", "two-sets").stdout.splitlines()[2].startswith("other ")

    model, ids = lmp.load(chatml), torch.tensor([0, *lmp.load(chatml).encode(prose(3))])
    logits = torch.cat([model.logits(window.tolist()) for window in ids[:-1].split(8)])
    wanted = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    scores = lmp.score(model, text=prose(3), context=8)
    assert (scores["context"], scores["loss"]) == (8, pytest.approx(wanted, abs=1e-5))


def test_eval_shows_each_argument_and_their_joint_score(tmp_path, chatml):
    paths = [tmp_path / f"{name}.txt" for name in "abc"]
    for path, text in zip(paths, (prose(9, 1), "", prose(5, 2)), strict=True):
        path.write_text(text, encoding="utf-8")
    scores = lmp.score(model := lmp.load(chatml), paths, context=16)
    sets = scores.pop("sets")
    assert [*sets] == ["a", "c"]
    summed = sum(one["loss"] * one["tokens"] for one in sets.values())
    assert scores["loss"] == pytest.approx(summed / (sets["a"]["tokens"] + sets["c"]["tokens"]))
    assert sets["c"].items() <= lmp.score(model, paths[2], context=16).items()
    assert "sets" not in lmp.score(model, paths, settings={"data.max_documents": 1})


def test_a_long_stride_gets_all_of_a_published_context(chatml, monkeypatch):
    monkeypatch.setattr(ModelSpec, "imported_context", 8)
    model = lmp.load(chatml)
    assert lmp.score(model, text=prose(3), stride=8)["context"] == 8
    assert lmp.score(model, text=prose(3), stride=9)["context"] == model.module.context > 9

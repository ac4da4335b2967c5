"""classify, tag and span from the command line."""

import json

import pytest
import torch

from tests.support import run, run_json, weights
from tests.tasks.support import train_case

pytestmark = pytest.mark.usefixtures("exp")

LONGER = {"train.steps": 120, "train.batch_size": 16, "train.log_every": 50}


def test_texts_are_labelled_and_the_head_is_kept_only_for_its_own_labels(data, tmp_path):
    train_case(data, "classify", "run", LONGER)
    assert run_json("eval", "run")["accuracy"] > 0.9
    lines = "Old Tom sees nothing!\nOld Tom sees nothing.\n"
    assert run("generate", "run", "--input", "-", stdin=lines).stdout == "loud\ncalm\n"
    (result,) = run_json("generate", "run", "A dog counts the moon!")
    assert sum(result["probabilities"].values()) == pytest.approx(1)

    still = "--steps", 1, "--set", "optim.lr=1e-12"
    (tmp_path / "other.csv").write_text("text,label\n" + "A dog,x\nThe cat,y\n" * 5)
    run("train", data / "texts.csv", "--init-from", "run", "--name", "same", *still)
    run(
        "train",
        tmp_path / "other.csv",
        "--init-from",
        "run",
        "--name",
        "other",
        *still,
        "--set=data.keep_apart=false",
        "--valid",
        tmp_path / "other.csv",
    )
    for name, keeps in (("same", True), ("other", False)):
        assert torch.allclose(weights(name)["pooler.weight"], weights("run")["pooler.weight"])
        assert (
            torch.allclose(weights(name)["output.weight"], weights("run")["output.weight"]) == keeps
        )
    error = run("eval", "run", tmp_path / "other.csv", status=2).stderr
    assert 'other.csv, line 2 has the unknown label "x" (known: calm, loud)' in error


def test_every_word_is_tagged_however_long_the_sentence(data):
    train_case(data, "tag", "run", LONGER)
    assert run_json("eval", "run")["f1"] == 1
    short, long = run_json("generate", "run", "Bo Lin left Oslo") + run_json(
        "generate", "run", "Ada " * 99
    )
    assert short["text"] == "Bo/B-PER Lin/I-PER left/O Oslo/B-LOC"
    assert short["entities"] == [{"type": "PER", "text": "Bo Lin"}, {"type": "LOC", "text": "Oslo"}]
    assert len(long["tags"]) == 99


def test_answers_are_found_in_any_window_and_cut_from_the_passage(data):
    train_case(data, "span", "run", LONGER | {"train.steps": 250})
    assert run_json("eval", "run")["exact_match"] > 0.9
    passage = "It rained. " * 3 + "Zoë went to New York."
    (result,) = run_json("generate", "run", f"Who?\t{passage}")
    assert (result["text"], result["start"]) == ("Zoë", passage.index("Zoë"))
    assert "has no tab" in run("generate", "run", "Who?", status=2).stderr


def test_a_question_may_have_no_answer(tmp_path):
    rows = [
        {"context": f"Ada left {n}.", "question": question, "answers": {"text": answers}}
        for n in range(30)
        for question, answers in (("Who?", ["Ada"]), ("Why not?", []))
    ]
    (tmp_path / "flat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("train", tmp_path / "flat.jsonl", "--task", "span", "--name", "run", "--steps", 60)
    assert run_json("eval", "run")["exact_match"] == 1


@pytest.mark.parametrize("origin", ["bert", "electra"])
def test_fine_tuning_starts_from_the_pretrained_encoder(data, origin):
    train_case(data, origin, origin)
    arguments = "--task", "tag", "--init-from", origin, "--steps", 1, "--set", "optim.lr=1e-12"
    result = run_json("train", data / "sentences.conll", "--name", "run", *arguments)
    assert result["settings"]["model"]["family"] == origin
    found, pretrained = weights("run"), weights(origin)
    assert found.keys() - pretrained.keys() == {"output.weight", "output.bias"}
    for name in found.keys() & pretrained.keys():
        torch.testing.assert_close(found[name], pretrained[name])


@pytest.mark.parametrize("part", ["embedding", "head"])
def test_the_embeddings_and_the_head_are_frozen_apart(data, part):
    train_case(data, "bert", "bert")
    arguments = data / "sentences.conll", "--task", "tag", "--init-from", "bert", "--steps", 3
    run("train", *arguments, "--name", "run", "--set", f"optim.{part}_lr_scale=0")
    found, pretrained = weights("run"), weights("bert")
    for name in ("embeddings.tokens", "embeddings.positions", "embeddings.segments"):
        assert torch.equal(found[name], pretrained[name]) == (part == "embedding"), name


def planned(*arguments):
    return run_json("train", *arguments, "--name", "next", "--steps", 3, "--dry-run")["settings"]


def test_a_run_of_the_same_task_passes_on_its_context_and_on_request_its_optimizer(data):
    train_case(data, "tag", "first", {"optim.lr": 0.004, "optim.eps": 1e-5})
    again = data / "sentences.conll", "--init-from", "first"
    fresh, kept = planned(*again), planned(*again, "--set", "train.keep_optimizer=true")
    assert fresh["model"]["context"] == kept["model"]["context"] == 32
    assert (fresh["optim"]["lr"], fresh["optim"]["eps"]) == (3e-4, 1e-8)
    assert (kept["optim"]["lr"], kept["optim"]["eps"]) == (0.001, 1e-5)

    other = planned(data / "texts.csv", "--init-from", "first", "--task", "classify")
    assert other["model"]["context"] == 128


def test_pretraining_takes_no_rates_from_fine_tuning(data):
    train_case(data, "tag", "first", {"optim.lr": 0.4, "optim.head_lr_scale": 50})
    optim = planned(data / "prose.txt", "--init-from", "first", "--task", "bert")["optim"]
    assert optim["lr"] < 0.001
    assert optim["head_lr_scale"] == optim["embedding_lr_scale"] == 1

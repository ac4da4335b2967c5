"""The dropout and the context that a run chooses suit its parent and its data."""

import re

import pytest

from tests.chat.support import publish_chatml, talk, write_talks
from tests.interop.support import edit_json
from tests.support import flags, prose, run, run_json, train
from tests.tasks.support import write_pairs

pytestmark = pytest.mark.usefixtures("exp")
OPEN = {"model.context": None, "train.steps": 1}


def planned(*arguments):
    return run_json("train", *arguments, "--name=new", "--dry-run")["settings"]["model"]


def line(characters, seed=0):
    return prose(characters // 10, seed).replace("\n", " ")[: characters - 1] + "."


def write_examples(folder, task, lengths):
    """Write examples whose texts have these numbers of characters."""
    texts = [line(length, seed) for seed, length in enumerate(lengths)]
    if task == "translate":
        return write_pairs(folder, [(text, text[:20]) for text in texts])
    if task == "chat":
        talks = [talk(f"{number}?", text) for number, text in enumerate(texts)]
        return [write_talks(folder / "talks.jsonl", talks)]
    if task == "tag":
        sentences = (text.split() for text in texts)
        rows = ["".join(f"{word} {'AB'[len(word) % 2]}\n" for word in s) + "\n" for s in sentences]
    elif task == "span":
        rows = ["context,question,answers\n", *(f"{text},Who?,{text[:3]}\n" for text in texts)]
    else:
        rows = ["text,label\n", *(f"{text},{number % 2}\n" for number, text in enumerate(texts))]
    path = folder / ("words.conll" if task == "tag" else "rows.csv")
    path.write_text("".join(rows), encoding="utf-8")
    return [path]


@pytest.mark.parametrize("dropout", [0.0, 0.05])
def test_a_run_goes_on_with_the_dropout_of_its_parent(text, dropout):
    train(text, "parent", {"model.dropout": dropout})
    repeated = text, "--init-from=parent", "--epochs=50"
    assert planned(*repeated)["dropout"] == dropout
    assert planned(*repeated, "--set=model.dropout=0.2")["dropout"] == 0.2


def test_a_published_decoder_gets_no_dropout_on_a_few_pages(text, tmp_path):
    source = publish_chatml(tmp_path / "model")
    assert planned(text, "--init-from", source, "--epochs=50")["dropout"] == 0


def test_an_encoder_is_fine_tuned_with_its_own_dropout(text, data, tmp_path):
    train(text, "encoder", {"task.kind": "bert"})
    run("export", "encoder", "--format=hf", "--out", exported := tmp_path / "hf")
    classify = data / "texts.csv", "--task=classify", "--init-from"
    assert planned(*classify, "encoder")["dropout"] == 0
    assert planned(*classify, exported)["dropout"] == 0
    edit_json(exported / "config.json", hidden_dropout_prob=None)
    assert planned(*classify, exported)["dropout"] == 0.1  # as transformers assumes


@pytest.mark.parametrize("task", ["chat", "classify", "tag", "span", "translate"])
def test_the_default_context_fits_the_examples(tmp_path, task):
    files = write_examples(tmp_path, task, [60] * 15 + [400] * 5)
    result = run("train", *files, "--task", task, "--name=run", *flags(OPEN))
    assert "context 448," in result.stderr
    assert "To keep more" not in result.stderr


def test_one_long_example_in_hundreds_does_not_decide_the_context(tmp_path):
    files = write_examples(tmp_path, "classify", [60] * 300 + [400])
    assert planned(*files, "--task=classify", *flags(OPEN))["context"] == 128


def test_chat_outgrows_the_context_of_a_run_but_not_that_of_a_published_model(text, tmp_path):
    train(text, "parent", {"model.context": 128})
    chat = *write_examples(tmp_path, "chat", [400] * 9), "--task=chat", "--init-from=parent"
    assert planned(*chat)["context"] == 448
    assert planned(*chat, "--set=train.batch_tokens=200")["context"] == 200
    assert planned(*chat, "--set=model.context=64")["context"] == 64
    long = write_examples(tmp_path, "chat", [4000] * 9)
    source = publish_chatml(tmp_path / "model")
    assert planned(*long, "--task=chat", "--init-from", source)["context"] == 512


def test_an_encoder_stops_at_its_positions_and_says_so(text, tmp_path):
    train(text, "encoder", {"task.kind": "bert", "model.positions": 200})
    files = write_examples(tmp_path, "classify", [60] * 15 + [400] * 5)
    said = run("train", *files, "--task=classify", "--init-from=encoder", "--steps=1").stderr
    assert "Cut 5 of 20 examples short, to fit the context of 200 tokens" in said
    assert "only 200 positions" in said


@pytest.mark.parametrize("task", ["chat", "classify", "translate"])
def test_the_remedy_for_a_short_context_works(tmp_path, task):
    files = write_examples(tmp_path, task, [20] * 60 + [300] * 20)
    short = {"model.context": 64, "train.batch_size": None, "train.batch_tokens": 128}
    command = "train", *files, "--task", task, "--dry-run", *flags(short)
    said = run(*command).stderr
    assert re.search(r"\d+ of (7\d|80) .*64 tokens", said)
    remedy = re.search(r"train with (.*)\.\n", said)[1]
    assert "To keep more" not in run(*command, *remedy.split()).stderr


def test_text_in_which_nothing_can_be_masked_gets_no_loss_of_zero(text, tmp_path):
    train(text, "encoder", {"task.kind": "bert", "task.pairs": "none"})
    (tmp_path / "word.txt").write_text("forgetfulness")
    assert "cannot be scored" in run("eval", "encoder", tmp_path / "word.txt", status=2).stderr

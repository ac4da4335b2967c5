"""BERT and ELECTRA from the command line."""

import json
import math

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from lmp.tasks.masked.electra import draw_tokens, noise_size
from tests.support import flags, folder, run, run_json, train, values, weight_bytes, weights
from tests.tasks.support import CASES, train_case

pytestmark = pytest.mark.usefixtures("exp")


def test_bert_learns_to_fill_masks_and_to_order_sentences(data):
    settings = {"train.steps": 150, "train.batch_size": 16, "task.whole_words": False}
    train_case(data, "bert", "run", settings)
    scores = run_json("eval", "run", data / "prose.txt")
    assert scores["loss"] == pytest.approx(scores["mlm_loss"] + scores["nsp_loss"])
    assert scores["mlm_accuracy"] > 3 * scores["mlm_baseline"] > 0
    assert 0 < scores["nsp_accuracy"] < 1
    (result,) = run_json("generate", "run", "Old [MASK] sees </s> the [MASK].", "--top-k", 3)
    assert [len(ranked) for ranked in result["candidates"]] == [3, 3]
    assert result["text"].startswith("Old")
    assert "</s>" in result["text"]
    assert "[MASK]" not in result["text"]
    assert "fills gaps" in run("generate", "run", "No gap", status=2).stderr
    assert "--beam has no effect" in run("generate", "run", "[MASK]", "--beam", 2, status=2).stderr


def test_electra_reports_every_metric(data):
    settings = {"train.steps": 150, "train.batch_size": 16, "task.discriminator_weight": 20}
    train_case(data, "electra", "run", settings)
    scores = run_json("eval", "run", data / "prose.txt")
    assert scores["loss"] == pytest.approx(scores["mlm_loss"] + 20 * scores["rtd_loss"])
    assert scores["rtd_auc"] > 0.6
    for key in ("mlm_accuracy", "corrupted_mlm_accuracy", "rtd_accuracy"):
        assert 0 < scores[key] < 1
    assert 0 <= scores["rtd_recall"] < 1
    assert 0 <= scores["rtd_precision"] <= 1
    assert len(run_json("generate", "run", "Old [MASK]")[0]["ids"]) == 1


def test_electra_without_any_loss_is_refused(data):
    nothing = {"task.generator_weight": 0, "task.discriminator_weight": 0}
    assert "both 0" in train_case(data, "electra", "run", nothing, status=2).stderr


def test_replacements_are_drawn_from_the_softmax():
    logits, count = torch.randn(150, generator=torch.Generator().manual_seed(0)), 40_000
    noise = np.random.default_rng(0).gumbel(size=(count, noise_size(150)))
    drawn = draw_tokens(logits.expand(count, -1), torch.from_numpy(noise)).bincount(minlength=150)
    assert chisquare(drawn, count * logits.double().softmax(0)).pvalue > 0.001


@pytest.mark.parametrize("task", ["next", "order", "none", "electra"])
@pytest.mark.parametrize("word", ["a", "unpronounceable"])
def test_one_word_lines_give_finite_losses_even_without_a_target(tmp_path, task, word):
    (tmp_path / "words.txt").write_text(f"{word}\n" * 200)
    settings = (
        {"task.kind": "electra"} if task == "electra" else {"task.kind": "bert", "task.pairs": task}
    )
    (tmp_path / "valid.txt").write_text("b\n" * 20)
    settings |= {"data.document": "line", "task.whole_words": True}
    train(tmp_path / "words.txt", "run", settings, "--valid", tmp_path / "valid.txt")
    for tag in ("train/loss", "train/grad_norm", "valid/loss"):
        assert all(map(math.isfinite, values("run", tag)))
    if task == "none":  # the long word is more than a row's share, so a batch may have no target
        assert (min(values("run", "train/mlm_loss")) == 0) == (len(word) > 1)


def test_one_short_document_is_too_small_for_pairs(tmp_path):
    (tmp_path / "short.txt").write_text("One line. And another. A third. And the last. ")
    error = train(tmp_path / "short.txt", "run", {"task.kind": "bert"}, status=2).stderr
    assert "short.txt is too small for sentence pairs" in error
    assert not folder("run").exists()
    train(tmp_path / "short.txt", "run", {"task.kind": "bert", "task.pairs": "none"})


def test_a_second_phase_has_a_longer_context_and_on_request_the_optimizer(data):
    train_case(data, "bert", "first", {"task.pairs": "order"})
    longer = {"model.context": 64, "train.steps": 1, "task.kind": None}
    train_case(data, "bert", "fresh", longer, "--init-from", "first")
    train_case(
        data, "bert", "kept", longer | {"train.keep_optimizer": True}, "--init-from", "first"
    )
    task = run_json("train", "--name", "kept")["settings"]["task"]
    assert (task["kind"], task["pairs"], task["max_predictions"]) == ("bert", "order", 10)

    name = "masked.bias.variance"
    first, fresh, kept = (
        weights(run, part="optimizer")[name] for run in ("first", "fresh", "kept")
    )
    torch.testing.assert_close(kept, 0.99 * first + fresh)
    state = json.loads(next(folder("kept").rglob("state.json")).read_text())
    assert state["progress"]["earlier_updates"] == 6
    assert weight_bytes("kept") != weight_bytes("fresh")
    run("verify", "kept")


def test_a_causal_model_is_no_start_for_an_encoder(data):
    train(data / "prose.txt", "causal")
    given = flags(CASES["bert"])
    error = run("train", data / "prose.txt", *given, "--init-from", "causal", status=2).stderr
    assert "--task bert cannot start from it" in error

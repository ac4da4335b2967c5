"""Scoring and generating with a carried state."""

import pytest
import torch
import torch.nn.functional as F

import lmp
from lmp.tasks.causal import scoring
from tests.support import run, run_json, train
from tests.tasks.support import CASES, train_case

pytestmark = pytest.mark.usefixtures("exp")


@pytest.mark.parametrize(
    "case", [case for case in CASES if "task.kind" not in CASES[case] and case != "sampled"]
)
@torch.no_grad()
def test_a_carried_state_equals_reading_everything_again(data, case, tmp_path, monkeypatch):
    with torch.enable_grad():
        train_case(data, case, "run", {"train.steps": 20})
    model = lmp.load("run")
    network, prompts = model._network, ["", "The cat sees the moon. " * 2, "A d"]
    for result in lmp.generate(model, prompts, temperature=0, max_tokens=20):
        ids = [2, *model.encode(result["prompt"]), *result["ids"]]
        assert (
            network.logits(network(torch.tensor([ids])))[0, -21:-1].argmax(-1).tolist() == ids[-20:]
        )

    documents = ["Old Tom follows a red door. " * 3, "A dog", "My aunt forgets her letters."]
    (tmp_path / "lines.txt").write_text("\n".join(documents))
    rows = [torch.tensor([2, *model.encode(text), 2]) for text in documents]
    losses = [
        F.cross_entropy(network.logits(network(r[None, :-1]))[0], r[1:], reduction="none")
        for r in rows
    ]
    monkeypatch.setattr(scoring, "BATCH_TOKENS", 32)
    scores = run_json("eval", "run", tmp_path / "lines.txt", "--carry", "--set=data.document=line")
    assert scores["tokens"] == len(torch.cat(losses))
    assert scores["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_only_a_recurrent_model_has_a_state_and_none_is_exported(data, tmp_path):
    train(data / "prose.txt", "transformer")
    assert "--carry has no effect" in run("eval", "transformer", "--carry", status=2).stderr
    train_case(data, "gru", "gru")
    error = run("export", "gru", "--format", "hf", "--out", tmp_path / "out", status=2).stderr
    assert "cannot be exported" in error


def test_wikitext_has_its_published_counts_of_words(corpora):
    texts, words = (
        corpora / "wikitext-2",
        {"tokenizer.kind": "whitespace", "tokenizer.line_ends": True},
    )
    result = lmp.tokenize(texts / "train.txt.gz", name="words", settings=words)
    assert (result["vocab_size"] - 5, result["tokens"]) == (33_278, 2_088_628)
    assert lmp.tokenize(texts / "test.txt", name="test", settings=words)["tokens"] == 245_569

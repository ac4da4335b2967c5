import gzip
import json
import math
import statistics

import pyarrow
import pyarrow.parquet
import pytest
import torch

import lmp
from lmp.tasks.causal.benchmark_files import Question, read_questions
from lmp.tasks.causal.benchmarks import Ending, likelihoods
from tests.support import prose, run, run_json, train

PIQA = [
    {"goal": "Who?", "sol1": "A dog", "sol2": "Zq"},
    {"goal": "What?", "sol1": "xyzzy vw", "sol2": "the café"},
]


def save(path, rows):
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.fixture(scope="module")
def model(trained):
    return lmp.load(trained, device="cpu")


def one_by_one(model, context, ending):
    """Log-probability and greediness, a token at a time, without batches or windows."""
    network, ids, total, greedy = model._network, [2, *model.encode(context)], 0.0, True
    for token in model.encode(ending):
        log_probs = network.logits(network(torch.tensor([ids])))[0, -1].log_softmax(-1)
        total, greedy = total + float(log_probs[token]), greedy and log_probs.argmax() == token
        ids.append(token)
    return total, bool(greedy)


def test_batched_likelihoods_equal_those_found_one_by_one(model):
    pairs = [("", " The cat"), ("The cat fol", "lows"), ("A dog ", "sees"), ("My aunt", " qq é")]
    totals, greedy = likelihoods(
        model._network, [Ending.of(model._stored.tokenizer, *pair) for pair in pairs]
    )
    pairs[2] = ("A dog", " sees")
    expected = [one_by_one(model, *pair) for pair in pairs]
    assert totals.tolist() == pytest.approx([total for total, _ in expected], abs=1e-4)
    assert greedy.tolist() == [flag for _, flag in expected]
    assert {*greedy.tolist()} == {True, False}


@pytest.mark.parametrize(("before", "length"), [(1, 8), (20, 3), (1, 9), (5, 30)])
def test_each_token_of_an_ending_is_scored_once_whatever_its_length(before, length):
    windows = list(Ending(list(range(before + length)), length).windows(8))
    scored = [token for w in windows for token in range(w.end - w.scored + 1, w.end + 1)]
    assert sorted(scored) == list(range(before, before + length))
    assert all(w.end - w.start == min(8, w.end) for w in windows)


def test_lambada_counts_last_words_that_greedy_decoding_writes(model, trained, tmp_path):
    pairs = [("Old Tom sees a red", " door"), ("A dog counts seven", " ships"), ("A red", " cat")]
    file = save(tmp_path / "lambada.jsonl", [{"text": "".join(pair)} for pair in pairs])
    totals, greedy = zip(*(one_by_one(model, *pair) for pair in pairs), strict=True)
    result = run_json("eval", trained, file, "--benchmark=lambada")
    assert 0 < result["accuracy"] == pytest.approx(sum(greedy) / 3) != 1
    assert result["standard_error"] == pytest.approx(statistics.stdev(greedy) / math.sqrt(3))
    assert result["perplexity"] == pytest.approx(math.exp(-sum(totals) / 3), rel=1e-4)


def test_blimp_weighs_its_paradigms_equally(trained, tmp_path):
    good, bad = "The cat sees the moon.", "ehT tac sees eht noom."
    for name, pairs in {"easy": [(good, bad)] * 3, "swapped": [(bad, good)]}.items():
        rows = [{"sentence_good": a, "sentence_bad": b, "UID": name} for a, b in pairs]
        save(tmp_path / f"{name}.jsonl.gz", rows)
    (tmp_path / "README.md").write_text("Not a question.")
    result = run_json("eval", trained, tmp_path, "--benchmark=blimp")
    assert (result["examples"], result["accuracy"]) == (4, 0.5)
    assert {k: v["accuracy"] for k, v in result["groups"].items()} == {"easy": 1, "swapped": 0}
    shown = run("eval", trained, tmp_path, "--benchmark=blimp").stdout
    assert shown.splitlines()[1].split() == ["easy", "3", "1.0000", "0.0000"]


def test_normalising_by_length_stops_favouring_short_choices(model, tmp_path):
    choices = ["q", "sees the moon. Old Tom paints a red door. A dog counts seven ships. " * 3]
    file = save(tmp_path / "own.jsonl", [{"context": prose(3), "choices": choices, "answer": 1}])
    result = lmp.score(model, file, benchmark="multiple-choice")
    assert (result["accuracy"], result["normalized_accuracy"]) == (0, 1)


def test_words_that_the_tokenizer_lacks_earn_no_credit(tmp_path):
    (text := tmp_path / "rare.txt").write_text(" ".join(f"the word{n}" for n in range(2000)))
    settings = {"tokenizer.kind": "whitespace", "tokenizer.vocab_size": 6, "train.steps": 20}
    train(text, "words", settings | {"data.keep_apart": False})  # As ids, the text repeats.
    model = lmp.load("words", device="cpu")
    file = save(tmp_path / "lambada.jsonl", [{"text": "the cat the dog"}, {"text": "the cat the"}])
    result = lmp.score(model, file, benchmark="lambada")
    assert result["perplexity"] < 2  # so it does predict <unk> for "dog"
    assert result["accuracy"] == 0.5
    pair = {"sentence_good": "the cat", "sentence_bad": "the cats", "UID": "number"}
    file = save(tmp_path / "blimp.jsonl", [pair])
    assert lmp.score(model, file, benchmark="blimp")["accuracy"] == 0


@pytest.mark.parametrize("kind", ["lambada", "piqa"])
def test_the_splits_in_a_folder_are_not_mixed(tmp_path, kind):
    rows = [row | {"label": 0, "text": "Two words"} for row in PIQA]
    files = [str(save(tmp_path / name, rows)) for name in ("dev.jsonl", "train.jsonl")]
    with pytest.raises(lmp.LmpError, match=r"there are 2: .*dev.jsonl, .*train.jsonl"):
        read_questions(kind, [str(tmp_path)])
    assert len(read_questions(kind, files)) == 4


def test_a_hub_name_is_not_taken_for_a_missing_file():
    with pytest.raises(lmp.LmpError, match="read from local files"):
        read_questions("piqa", ["hf:org/piqa"])


def test_piqa_is_read_in_each_of_its_published_forms(tmp_path):
    expected = [
        Question("Question: Who?\nAnswer:", ["A dog", "Zq"], 0),
        Question("Question: What?\nAnswer:", ["xyzzy vw", "the café"], 1),
    ]
    file, labels = save(tmp_path / "valid.jsonl", PIQA), tmp_path / "valid-labels.lst"
    with pytest.raises(lmp.LmpError, match="has no answers"):
        read_questions("piqa", [str(file)])
    labels.write_bytes(b"\xef\xbb\xbf0\r\n1\r\n\r\n")
    for specs in ([file], [tmp_path], [file, labels]):
        assert read_questions("piqa", list(map(str, specs))) == expected
    table = pyarrow.Table.from_pylist([row | {"label": n} for n, row in enumerate(PIQA)])
    pyarrow.parquet.write_table(table, tmp_path / "piqa.parquet")
    assert read_questions("piqa", [str(tmp_path / "piqa.parquet")]) == expected
    labels.write_text("0\n")
    with pytest.raises(lmp.LmpError, match=r"2 questions, but .* 1 answers"):
        read_questions("piqa", [str(file)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": 2}, "not a number from 0 to 1"),
        ({"answer": -1}, "not a number from 0 to 1"),
        ({"answer": True}, "not a number from 0 to 1"),
        ({"answer": None}, 'has no "answer" (found: context, choices)'),
        ({"choices": "ab"}, "needs a list"),
        ({"choices": ["a", ""]}, "needs text"),
        ({"context": "\ud83d"}, "surrogate"),
    ],
)
def test_a_bad_question_is_refused_with_its_line(trained, tmp_path, changes, message):
    row = {"context": "", "choices": ["a", "b"], "answer": 0}
    file = save(tmp_path / "own.jsonl", [row, row | changes])
    error = run("eval", trained, file, "--benchmark=multiple-choice", status=2).stderr
    assert "own.jsonl, line 2" in error
    assert message in error


@pytest.mark.parametrize(("kind", "count"), [("lambada", 5153), ("blimp", 67000), ("piqa", 1838)])
def test_the_published_files_are_read_whole(corpora, kind, count):
    assert len(read_questions(kind, [str(corpora / kind)])) == count

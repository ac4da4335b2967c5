"""Quizzes, open questions and the harness measure a model, and its run keeps the scores."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

import lmp
from lmp.tasks.causal.answers import is_right
from lmp.tasks.causal.benchmark_files import Question, read_questions
from tests.chat.conftest import ANSWERS, talks, tuned  # noqa: F401
from tests.chat.test_reading import save
from tests.support import prose, run, run_json

CHOICES = ["a dog", "the cat", "my aunt", "Tom"]
LABELLED = [{"label": label, "text": text} for label, text in zip("ABCD", CHOICES, strict=True)]
ASKED = "Question: Who sees the moon?\nAnswer:"


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"choices": {"text": CHOICES, "label": [*"ABCD"]}, "answerKey": "B"},
        {"choices": {"text": CHOICES, "label": [*"1234"]}, "answerKey": "2"},
        {"choices": CHOICES, "answer": 1},
        dict(zip("ABCD", CHOICES, strict=True)) | {"answer": "B"},
    ],
)
def test_the_layouts_of_arc_and_mmlu(tmp_path, row, suffix):
    path = save(tmp_path / f"x.{suffix}", [{"question": "Who sees the moon?"} | row] * 3)
    assert read_questions("multiple-choice", [str(path)]) == [Question(ASKED, CHOICES, 1)] * 3


def test_the_layouts_as_first_published(tmp_path):
    arc = {"question": {"stem": "Who sees the moon?", "choices": LABELLED}, "answerKey": "B"}
    swag = {"ctx": "The moon is seen by", "endings": CHOICES, "label": "1"}
    (mmlu := tmp_path / "x.csv").write_text(f"Who sees the moon?,{','.join(CHOICES)},B\n" * 3)
    paths = [save(tmp_path / "arc.jsonl", [arc] * 3), mmlu, save(tmp_path / "s.jsonl", [swag])]
    found = read_questions("multiple-choice", [*map(str, paths)])
    assert found == [Question(ASKED, CHOICES, 1)] * 6 + [Question(swag["ctx"], CHOICES, 1)]


@pytest.mark.parametrize(
    ("reply", "reference", "wanted"),
    [
        ("3 + 4 make $1,200.00.", "So 3 + 4\n#### 1200", True),
        ("It is 72.\n#### 72\nQuestion: 5 more", "#### 72", True),
        ("72, or rather 7", "#### 72", False),
        ("It is -5", "5", False),
        ("It is 10-5", "-5", False),
        ("2", "1/2", False),
        ("the Eiffel tower!", "Eiffel Tower", True),
        ("", "?", False),
        ("A.", "A", True),
        ("#### Step 1: add. It is 7.", "#### 7", True),
        ("答案是42", "42", True),
        (r"\boxed{70{,}000}", "#### 70000", True),
        ("It is −5", "5", False),
        ("3", r"\sqrt{3}", False),
        ("12", "1/2", False),
        ("1.5 million", "15 million", False),
    ],
)
def test_a_reply_is_compared_with_its_reference(reply, reference, wanted):
    assert is_right(reply, reference) is wanted


def test_answers_are_scored_shown_kept_and_published(tuned, tmp_path):  # noqa: F811
    rows = [{"question": q, "answer": a} for q, a in (ANSWERS | {"Who paints?": "Ann"}).items()]
    path = save(tmp_path / "quiz.csv", rows)
    found = run_json("eval", tuned, path, "--benchmark=answers", "--show=5")
    assert (found["accuracy"], found["examples"]) == (pytest.approx(2 / 3), 3)
    assert found["missed"] == [{"question": "Who paints?", "reference": "Ann", "reply": "My aunt."}]
    run("eval", tuned, path, "--benchmark=answers", "--set=data.max_documents=1")
    head, _, row = run("runs", tuned, "--scores", "--format=markdown").stdout.splitlines()
    assert head.endswith("| answers quiz | answers quiz #2 |")
    assert row.endswith("| 0.6667 | 0.0000 |")
    run("export", tuned, "--format=hf", "--out", tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "| answers quiz | accuracy | 0.6667 | quiz\\.csv\\, 3 examples" in card
    assert "FLOPs" in card and str(tmp_path) not in card


@pytest.mark.parametrize("name", ["base", "tuned"])
def test_the_harness_scores_a_run_as_it_scores_the_export(tuned, tmp_path, name):  # noqa: F811
    rows = [
        {"q": q, "a": a, "choices": [a, *CHOICES], "text": prose(20, len(q))}
        for q, a in ANSWERS.items()
    ]
    data = {"dataset_path": "json", "test_split": "train", "doc_to_text": "{{q}}"}
    data["dataset_kwargs"] = {"data_files": str(save(tmp_path / "rows.jsonl", rows))}
    data["dataset_kwargs"]["cache_dir"] = str(tmp_path / "datasets")
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood": {"doc_to_target": "a"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "a", "metric_list": [{"metric": "chrf"}]},
    }
    kinds["generate_until"]["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 12}
    paths = [tmp_path / f"{kind}.yaml" for kind in kinds]
    for path, (kind, more) in zip(paths, kinds.items(), strict=True):
        path.write_text(json.dumps(data | {"task": kind, "output_type": kind} | more))
    ours = run_json("eval", name, "--harness", ",".join(map(str, paths)))
    lmp.export(name, tmp_path / "out", format="hf")
    theirs = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(tmp_path / "out"), "dtype": "float32"},
        [*map(str, paths)],
        device="cpu",
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=name == "tuned",
        bootstrap_iters=0,
    )["results"]
    assert ours["chat_template"] == (name == "tuned")
    for kind in kinds:
        wanted = {k[:-5]: v for k, v in theirs[kind].items() if "," in k and "stderr" not in k}
        assert {key: ours["tasks"][kind][key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert "generate_until" in run("runs", name, "--scores").stdout

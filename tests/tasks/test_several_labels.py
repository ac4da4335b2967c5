"""A text may have several labels."""

import json
import random

import pytest
import torch
import transformers
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from tests.chat.test_reading import save
from tests.support import run, run_json, train
from tests.tasks.support import CASES

pytestmark = pytest.mark.usefixtures("exp")
NAMES = ["late", "price", "taste"]
SETS = [[name for name in NAMES if random.Random(f"{n}{name}").random() < 0.5] for n in range(200)]
TEXTS = [" ".join([str(n), *own]) for n, own in enumerate(SETS)]
SEVERAL = {"task.multi_label": True}


def table(path, cell):
    return save(path, [{"text": text} | cell(own) for text, own in zip(TEXTS, SETS, strict=True)])


@pytest.mark.parametrize(
    ("name", "cell", "given", "labels"),
    [
        ("a.jsonl", lambda own: {"labels": own}, {}, NAMES),
        ("a.parquet", lambda own: {"labels": own}, {}, NAMES),
        ("a.csv", lambda own: {"labels": own}, {}, NAMES),
        ("a.csv", lambda own: {"labels": ", ".join(own)}, SEVERAL, NAMES),
        ("a.csv", lambda own: {name: int(name in own) for name in NAMES}, SEVERAL, NAMES),
        ("a.jsonl", lambda own: {"labels": [int(n in own) for n in NAMES]}, {}, ["0", "1", "2"]),
    ],
)
def test_every_layout(tmp_path, name, cell, given, labels):
    path = table(tmp_path / name, cell)
    task = json.loads(train(path, "a", CASES["classify"] | given, "--json").stdout)["settings"][
        "task"
    ]
    assert (task["labels"], task["multi_label"]) == (labels, True)


def test_a_comma_may_be_part_of_a_label(tmp_path):
    path = table(tmp_path / "a.csv", lambda own: {"labels": ", ".join(own)})
    assert "task.multi_label=true" in train(path, "a", CASES["classify"], status=2).stderr
    train(path, "a", CASES["classify"] | {"task.multi_label": False})
    train(
        table(path, lambda own: {"label": "Paris, Texas" if own else "Rome"}),
        "b",
        CASES["classify"],
    )


def test_it_learns_and_scores_and_exports_as_others_do(tmp_path):
    path = table(tmp_path / "a.jsonl", lambda own: {"labels": own})
    train(
        path,
        "a",
        CASES["classify"]
        | {"model.context": 64, "train.steps": 150, "optim.lr": 0.003, "train.batch_size": 16},
    )
    said = [own["labels"] for own in run_json("generate", "a", "--input", path)]
    as_flags, scores = MultiLabelBinarizer(classes=NAMES).fit_transform, run_json("eval", "a", path)
    assert scores["micro_f1"] > 0.8
    for mean in ("micro", "macro"):
        wanted = f1_score(as_flags(SETS), as_flags(said), average=mean)
        assert scores[f"{mean}_f1"] == pytest.approx(wanted)

    run("export", "a", "--format=hf", "--out", out := tmp_path / "out")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    inputs = transformers.AutoTokenizer.from_pretrained(out)(
        TEXTS, padding=True, return_tensors="pt"
    )
    loss = theirs(**inputs, labels=torch.tensor(as_flags(SETS)).float()).loss
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert run_json("eval", out, path)["micro_f1"] == scores["micro_f1"]

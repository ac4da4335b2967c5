"""The scores against scikit-learn, seqeval and worked examples."""

import random

import numpy as np
import pytest
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from lmp.tasks.finetune.classify import classification
from lmp.tasks.finetune.span import answering
from lmp.tasks.finetune.tag import tagging
from lmp.tasks.masked.electra import detection
from lmp.tasks.translate.task import edit_distance, translation_scores

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("said", "true"), [("ab", "ab"), ("abcd", "abc"), ("a", "abc"), ("a", "a")]
)
def test_classification(said, true):
    found, wanted = (
        random.Random(n).choices(labels, k=50) for n, labels in enumerate((said, true))
    )
    assert classification(found, wanted) == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(wanted, found),
            "macro_f1": sklearn.f1_score(wanted, found, average="macro"),
            "mcc": sklearn.matthews_corrcoef(wanted, found),
        }
    )


def test_detection_with_ties():
    draw = np.random.default_rng(0)
    truth = draw.random(500) < 0.2
    logits = (truth + draw.normal(-0.7, 1, 500)).round(1)
    assert detection(logits, truth) == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(truth, logits > 0),
            "precision": sklearn.precision_score(truth, logits > 0),
            "recall": sklearn.recall_score(truth, logits > 0),
            "auc": sklearn.roc_auc_score(truth, logits),
        }
    )


def test_entities_with_stray_tags():
    draw, tags = random.Random(0), ["O", "O", "B-a", "I-a", "B-b-c", "I-b-c"]
    found, wanted = ([draw.choices(tags, k=1 + n % 9) for n in range(200)] for _ in range(2))
    names = "f1", "precision", "recall"
    theirs = {name: getattr(seqeval, f"{name}_score")(wanted, found) for name in names}
    assert tagging(found, wanted) == pytest.approx(theirs)


@pytest.mark.parametrize(
    ("found", "wanted", "exact", "f1"),
    [
        ("The  Cat!", ["dog", "cat"], 1, 1),
        ("a cat cat sat", ["sat, the cat", "cats"], 0, 0.8),
        ("another", ["other"], 0, 0),
        ("an", [], 1, 1),
        ("", ["cat"], 0, 0),
    ],
)
def test_answers(found, wanted, exact, f1):
    assert answering([found], [wanted]) == {"exact_match": exact, "f1": f1}


def test_bleu_and_word_errors():
    scores, _ = translation_scores(["a b c d x f"], ["a b c d e g f"])
    assert (scores["bleu"], scores["wer"]) == pytest.approx((45.48, 2 / 7), abs=0.005)
    for found, wanted, edits in (
        ("kitten", "sitting", 3),
        ("", "abc", 3),
        ("abc", "", 3),
        ("ab", "xaby", 2),
    ):
        assert edit_distance(list(found), list(wanted)) == edits

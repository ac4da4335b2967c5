"""Scores of predictions, as the field defines them."""

import math
import re
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean

import numpy as np

_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def classification(found: Sequence[Hashable], wanted: Sequence[Hashable]) -> dict[str, float]:
    """Macro F1 is over the labels that either side uses."""
    count, said, true = len(wanted), Counter(found), Counter(wanted)
    right = Counter(label for label, gold in zip(found, wanted, strict=True) if label == gold)
    spreads = (count**2 - sum(n * n for n in side.values()) for side in (said, true))
    agreement = right.total() * count - sum(said[label] * true[label] for label in true)
    return {
        "accuracy": right.total() / count,
        "macro_f1": fmean(2 * right[label] / total for label, total in (said + true).items()),
        "mcc": share(agreement, math.sqrt(math.prod(spreads))),
    }


def detection(logits: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Of a yes or no for each item. In the area under the ROC curve, a tie counts half."""
    said, others = logits > 0, np.sort(logits[~truth])
    outranked = sum(others.searchsorted(logits[truth], side).sum() for side in ("left", "right"))
    return {
        "accuracy": share((said == truth).sum(), len(truth)),
        "precision": share((said & truth).sum(), said.sum()),
        "recall": share((said & truth).sum(), truth.sum()),
        "auc": share(outranked / 2, truth.sum() * len(others))
        if 0 < len(others) < len(truth)
        else 0.5,
    }


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """The type, first word and last word of each. As in CoNLL, a stray I-X opens one."""
    found: list[tuple[str, int, int]] = []
    for position, tag in enumerate(tags):
        kind, first, last = found[-1] if found else ("", 0, 0)
        if tag == f"I-{kind}" and last == position - 1:
            found[-1] = kind, first, position
        elif tag != "O":
            found.append((tag[2:], position, position))
    return found


def tagging(found: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> dict[str, float]:
    said, true = (
        {(number, entity) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (found, wanted)
    )
    right = len(said & true)
    return {
        "f1": share(2 * right, len(said) + len(true)),
        "precision": share(right, len(said)),
        "recall": share(right, len(true)),
    }


def answering(found: Sequence[str], wanted: Sequence[Sequence[str]]) -> dict[str, float]:
    """SQuAD's, against the nearest of each question's answers, or an empty one if it has none."""
    exact, overlap = [], []
    for answer, golds in zip(map(_answer_words, found), wanted, strict=True):
        accepted = [_answer_words(gold) for gold in golds or [""]]
        exact.append(answer in accepted)
        overlap.append(max(_word_f1(answer, gold) for gold in accepted))
    return {"exact_match": fmean(exact), "f1": fmean(overlap)}


def _answer_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _word_f1(found: list[str], wanted: list[str]) -> float:
    if not (found and wanted):
        return float(found == wanted)
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted))


def translation(
    found: Sequence[str],
    wanted: Sequence[str],
    tokenizer: str | None = None,
    lowercase: bool = False,
) -> tuple[dict[str, float], str]:
    """Of detokenised text, with sacrebleu's signatures. The word error rate is a fraction."""
    from sacrebleu.metrics import BLEU, CHRF

    # `force` only silences a warning about text that looks tokenised.
    scorers = {
        "bleu": BLEU(lowercase, force=True, tokenize=tokenizer),
        "chrf": CHRF(lowercase=lowercase),
    }
    scores = {name: one.corpus_score(found, [wanted]).score for name, one in scorers.items()}
    if lowercase:
        found, wanted = ([line.lower() for line in lines] for lines in (found, wanted))
    pairs = [(line.split(), gold.split()) for line, gold in zip(found, wanted, strict=True)]
    errors = sum(edit_distance(*pair) for pair in pairs)
    signature = " ".join(f"{name}|{one.get_signature()}" for name, one in scorers.items())
    return scores | {"wer": share(errors, sum(len(gold) for _, gold in pairs))}, signature


def edit_distance(found: Sequence[str], wanted: Sequence[str]) -> int:
    columns, gold = np.arange(len(wanted) + 1), np.array(wanted, object)
    costs = columns
    for row, word in enumerate(found, 1):
        costs = np.append(row, np.minimum(costs[1:] + 1, costs[:-1] + (gold != word)))
        costs = np.minimum.accumulate(costs - columns) + columns  # insertions run along the row
    return int(costs[-1])

"""Zero-shot accuracy, by the rules of lm-evaluation-harness, so that the figures compare."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from lmp.data.tokenizers import Tokenizer
from lmp.inference.likelihood import Ending, likelihoods
from lmp.inference.questions import Question
from lmp.models.network import LanguageModel
from lmp.terminal import log


def run(
    model: LanguageModel, tokenizer: Tokenizer, kind: str, questions: Sequence[Question]
) -> dict[str, Any]:
    asked = [[Ending.of(tokenizer, q.context, f" {c}") for c in q.choices] for q in questions]
    endings = [ending for choices in asked for ending in choices]
    if cut := sum(len(ending.ids) - 1 > model.context for ending in endings):
        log.info(
            f"{cut:,} of {len(endings):,} texts outgrow the context of {model.context} "
            "tokens, so the model does not see their start."
        )
    totals, greedy = likelihoods(model, endings)
    if kind == "lambada":
        # To predict <unk> is not to write the word that it stands for.
        unwritable = set(tokenizer.suppressed_ids)
        greedy &= [unwritable.isdisjoint(ids[-length:].tolist()) for ids, length in endings]
        return _accuracy(greedy.tolist()) | {"perplexity": math.exp(min(-totals.mean(), 700))}

    each = np.split(totals, np.cumsum([len(question.choices) for question in questions])[:-1])
    right, right_by_length, groups = [], [], defaultdict(list)
    for question, choices, scores in zip(questions, asked, each, strict=True):
        distinct = _tells_apart(question, choices)
        right.append(distinct and scores.argmax() == question.answer)
        lengths = [len(choice) for choice in question.choices]
        right_by_length.append(distinct and (scores / lengths).argmax() == question.answer)
        if question.group is not None:
            groups[question.group].append(right[-1])
    result = _accuracy(right)
    by_group = {name: _accuracy(groups[name]) for name in sorted(groups)}
    if kind == "blimp":
        return result | _mean_of(list(by_group.values())) | {"groups": by_group}
    normalized = _accuracy(right_by_length)
    result |= {f"normalized_{key}": normalized[key] for key in ("accuracy", "standard_error")}
    return result | ({"groups": by_group} if by_group else {})


def _tells_apart(question: Question, endings: list[Ending]) -> bool:
    """A lossy tokenizer may give two choices the same ids, and the tie would go to the first."""
    text, ids = question.choices[question.answer], endings[question.answer].ids
    pairs = zip(question.choices, endings, strict=True)
    return not any(choice != text and np.array_equal(ending.ids, ids) for choice, ending in pairs)


def _accuracy(right: Sequence[bool]) -> dict[str, Any]:
    share = fmean(right)
    error = math.sqrt(share * (1 - share) / max(1, len(right) - 1))
    return {"examples": len(right), "accuracy": share, "standard_error": error}


def _mean_of(groups: list[dict[str, Any]]) -> dict[str, float]:
    """Every group weighs the same, whatever its size."""
    return {
        "accuracy": fmean(group["accuracy"] for group in groups),
        "standard_error": math.hypot(*(group["standard_error"] for group in groups)) / len(groups),
    }

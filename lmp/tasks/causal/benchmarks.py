"""Measure zero-shot accuracy as lm-evaluation-harness does, so that the results are comparable."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from lmp.data.tokenizers.base import Tokenizer
from lmp.kernels.plain import IGNORED
from lmp.models.base import LanguageModel
from lmp.models.loss import chunk_rows
from lmp.tasks.base import BATCH_TOKENS
from lmp.tasks.causal import scoring
from lmp.tasks.causal.benchmark_files import Question
from lmp.tasks.causal.scoring import Window
from lmp.terminal import log, progress


class Ending(NamedTuple):
    """This is a tokenized text whose last `length` ids are to be scored."""

    ids: np.ndarray
    length: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, context: str, ending: str) -> "Ending":
        """Tokenize as lm-evaluation-harness does: the context's trailing spaces join the ending."""
        if not (kept := context.rstrip()):
            before, after = [tokenizer.start_id], tokenizer.encode(context + ending)
        else:
            before, whole = map(tokenizer.encode_prompt, (kept, context + ending))
            # One token may span the boundary and leave the ending no token of its own.
            before = before if len(before) < len(whole) else whole[:-1]
            after = whole[len(before) :]
        return cls(np.array(before + after), len(after))

    def windows(self, context: int) -> Iterator[Window]:
        """Yield the windows that score the ending.

        One window is enough, without the oldest tokens if need be, unless the ending itself is
        longer than the context.
        """
        hop = context if self.length <= context else max(1, context // 2)
        last = len(self.ids) - 1
        for done in range(0, self.length, hop):
            end = last - done
            yield Window(self.ids, max(0, end - context), end, min(hop, self.length - done))


def run(
    model: LanguageModel, tokenizer: Tokenizer, kind: str, questions: Sequence[Question]
) -> dict[str, Any]:
    asked = [[Ending.of(tokenizer, q.context, f" {c}") for c in q.choices] for q in questions]
    endings = [ending for choices in asked for ending in choices]
    if cut := sum(len(ending.ids) - 1 > model.context for ending in endings):
        log.info(
            f"{cut:,} of {len(endings):,} texts exceed the context of {model.context} "
            "tokens, so the model does not see their start."
        )
    totals, greedy = likelihoods(model, endings)
    if kind == "lambada":
        # Predicting <unk> does not count as predicting the word that it stands for.
        suppressed = set(tokenizer.suppressed_ids)
        greedy &= [suppressed.isdisjoint(ids[-length:].tolist()) for ids, length in endings]
        return accuracy(greedy.tolist()) | {"perplexity": math.exp(min(-totals.mean(), 700))}

    each = np.split(totals, np.cumsum([len(question.choices) for question in questions])[:-1])
    right, right_by_length, groups = [], [], defaultdict(list)
    for question, choices, scores in zip(questions, asked, each, strict=True):
        distinct = _tells_apart(question, choices)
        right.append(distinct and scores.argmax() == question.answer)
        lengths = [len(choice) for choice in question.choices]
        right_by_length.append(distinct and (scores / lengths).argmax() == question.answer)
        if question.group is not None:
            groups[question.group].append(right[-1])
    result = accuracy(right)
    by_group = {name: accuracy(groups[name]) for name in sorted(groups)}
    if kind == "blimp":
        return result | _mean_of(list(by_group.values())) | {"groups": by_group}
    normalized = accuracy(right_by_length)
    result |= {f"normalized_{key}": normalized[key] for key in ("accuracy", "standard_error")}
    return result | ({"groups": by_group} if by_group else {})


def _tells_apart(question: Question, endings: list[Ending]) -> bool:
    """Return whether the answer's ids differ from those of every other choice.

    A lossy tokenizer may give two choices the same ids, and the tie would go to the first.
    """
    text, ids = question.choices[question.answer], endings[question.answer].ids
    pairs = zip(question.choices, endings, strict=True)
    return not any(choice != text and np.array_equal(ending.ids, ids) for choice, ending in pairs)


def accuracy(right: Sequence[bool]) -> dict[str, Any]:
    share = fmean(right)
    error = math.sqrt(share * (1 - share) / max(1, len(right) - 1))
    return {"examples": len(right), "accuracy": share, "standard_error": error}


def _mean_of(groups: list[dict[str, Any]]) -> dict[str, float]:
    """Return the macro average, in which every group has the same weight whatever its size."""
    return {
        "accuracy": fmean(group["accuracy"] for group in groups),
        "standard_error": math.hypot(*(group["standard_error"] for group in groups)) / len(groups),
    }


@torch.no_grad()
def likelihoods(model: LanguageModel, endings: Sequence[Ending]) -> tuple[np.ndarray, np.ndarray]:
    """Return each ending's log-probability, and whether greedy decoding would generate it."""
    context, device = model.context, model.device
    windows = [(w, owner) for owner, ending in enumerate(endings) for w in ending.windows(context)]
    windows.sort(key=lambda pair: pair[0].start - pair[0].end)  # to minimise padding
    totals, misses = np.zeros(len(endings)), np.zeros(len(endings), int)
    done, chunk = 0, chunk_rows(model.output_weight)
    with progress("Scoring", len(windows)) as report:
        while done < len(windows):
            length = windows[done][0].end - windows[done][0].start
            batch = windows[done : done + max(1, BATCH_TOKENS // length)]
            inputs, targets = scoring.pack([window for window, _ in batch], length)
            scored = targets != IGNORED
            owners = np.array([owner for _, owner in batch])[scored.nonzero()[0]]
            # Choices of one token, such as letters, share all their inputs.
            distinct, copies = np.unique(inputs, axis=0, return_inverse=True)
            rows, positions = scored.nonzero()
            hidden = model(torch.from_numpy(distinct).to(device))[copies.ravel()[rows], positions]
            for start in range(0, len(owners), chunk):
                part = slice(start, start + chunk)
                wanted = torch.from_numpy(targets[scored][part]).to(device)
                logits = model.logits(hidden[part])
                found = logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0]
                np.add.at(totals, owners[part], found.cpu().numpy())
                np.add.at(misses, owners[part], (logits.argmax(-1) != wanted).cpu().numpy())
            done += len(batch)
            report(done, f"{done / len(windows):.0%}")
    return totals, misses == 0

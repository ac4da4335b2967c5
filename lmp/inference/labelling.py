"""From a fine-tuned encoder's logits to labels, tags and answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmp.config.schema import TaskSettings, chosen
from lmp.data import rows as encoder_rows
from lmp.data.labelled.questions import Question
from lmp.data.labelled.sentences import Sentence
from lmp.data.labelled.texts import Text
from lmp.data.rows import Row
from lmp.inference.metrics import entities
from lmp.inference.scoring import BATCH_TOKENS
from lmp.models.fine_tuned import FineTuned

Prediction = dict[str, Any]
Scored = Sequence[tuple[Row, np.ndarray]]
"""The rows of one example, each with its logits."""


def batches(rows: Sequence[Row], device: torch.device) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Rows of like lengths: their numbers, and the three inputs of an encoder."""
    order, done = sorted(range(len(rows)), key=lambda number: -len(rows[number].ids)), 0
    while done < len(order):
        room = len(rows[order[done]].ids)
        numbers = order[done : done + max(1, BATCH_TOKENS // room)]
        packed = encoder_rows.pack([rows[number] for number in numbers], room)
        yield numbers, [torch.from_numpy(value).to(device) for value in packed.values()]
        done += len(numbers)


@torch.no_grad()
def logits_of(model: FineTuned, rows: Sequence[Row]) -> list[np.ndarray]:
    found: dict[int, np.ndarray] = {}
    for numbers, (ids, segments, lengths) in batches(rows, model.device):
        logits = model.logits(model(ids, segments, lengths), lengths)
        found |= zip(numbers, logits.cpu().numpy().copy(), strict=True)
    return [found[number] for number in range(len(rows))]


def label(text: Text, scored: Scored, task: TaskSettings) -> Prediction:
    ((_, logits),), labels = scored, chosen(task.labels)
    weights, best = np.exp(logits - logits.max()), int(logits.argmax())
    shares = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
    return {"text": labels[best], "ids": [best], "probabilities": shares}


def tags(sentence: Sentence, scored: Scored, task: TaskSettings) -> Prediction:
    ids = [int(logits[place].argmax()) for row, logits in scored for place in row.positions]
    found, words = [chosen(task.labels)[number] for number in ids], sentence.words
    return {
        "text": " ".join(f"{word}/{tag}" for word, tag in zip(words, found, strict=True)),
        "ids": ids,
        "tags": found,
        "entities": [
            {"type": kind, "text": " ".join(words[first : last + 1])}
            for kind, first, last in entities(found)
        ],
    }


def answer(question: Question, scored: Scored, task: TaskSettings) -> Prediction:
    """The span of any window whose first and last token have the highest logits together."""
    best, ids, start, end = -np.inf, [], 0, 0
    for row, logits in scored:
        starts, ends = logits[row.first : row.first + len(row.spans)].T
        allowed = np.tri(len(starts), k=chosen(task.max_answer) - 1, dtype=bool)
        sums = np.where(np.triu(allowed), starts[:, None] + ends, -np.inf)
        if sums.size and sums.max() > best:
            first, last = divmod(int(sums.argmax()), len(starts))
            best, start, end = sums.max(), row.spans[first][0], row.spans[last][1]
            ids = row.ids[row.first + first : row.first + last + 1].tolist()
    if task.unanswerable and min(logits[0].sum() for _, logits in scored) > best:
        ids, start, end = [], 0, 0
    text = question.passage[start:end]
    return {"text": text.strip(), "ids": ids, "start": end - len(text.lstrip())}


READERS: dict[str, Callable[[Any, Scored, TaskSettings], Prediction]] = {
    "classify": label,
    "tag": tags,
    "span": answer,
}

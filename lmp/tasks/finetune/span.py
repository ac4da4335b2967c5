"""Find the answer to a question in a passage. The data is in SQuAD's format or its flat form."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lmp.data.encoder_inputs import EncoderInput, frame
from lmp.data.readers import open_source
from lmp.data.readers.fields import encodable
from lmp.data.readers.source import ReadStats
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.kernels.plain import within
from lmp.models.encoder import EncoderSettings
from lmp.settings import Settings
from lmp.tasks.finetune import SpanSettings
from lmp.tasks.finetune.data import Item, LabelledDataset
from lmp.tasks.finetune.task import FineTuned, FineTunedFormat, FineTuningTask, Prediction, Scored

_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))
_ARTICLES = re.compile(r"\b(a|an|the)\b")


@dataclass(eq=False)
class Question(Item):
    question: str
    passage: str
    answers: list[tuple[int, str]] = field(default_factory=list)
    """Each answer is its offset in the passage and its text. Training uses the first."""
    article: str = ""
    """This identifies the article, by its title or else its first passage."""

    @classmethod
    def open(cls, spec: str, settings: Settings, stats: ReadStats) -> tuple[str, Iterator[Self]]:
        source = open_source(spec, settings.data)

        def read() -> Iterator[Self]:
            for table in source.tables(stats, "question"):
                records = (record for _, record in table.records if record is not None)
                for number, record in enumerate(records, 1):
                    place = f"{table.name}, record {number}"
                    try:
                        yield from cls._of_record(record, place, stats)
                    except (
                        LookupError,
                        TypeError,
                        AttributeError,
                        ValueError,
                        OverflowError,
                    ) as error:
                        lacks = f"lacks {error}" if isinstance(error, KeyError) else "is malformed"
                        raise InputError(
                            f"{place} {lacks}. Give SQuAD's format: articles with paragraphs, "
                            "each with a context and qas. Or give rows of a context, a question "
                            'and answers such as [{"text": "Ada", "answer_start": 5}].'
                        ) from error

        return source.spec, read()

    @classmethod
    def _of_record(cls, record: Any, place: str, stats: ReadStats) -> Iterator[Self]:
        paragraphs = record.get("paragraphs") or [record]
        article = str(record.get("title") or paragraphs[0]["context"])
        for paragraph in paragraphs:
            passage = encodable(paragraph["context"], stats)
            for asked in paragraph.get("qas", [paragraph]):
                question = encodable(asked["question"], stats).strip()
                where = f'{place}, question "{asked.get("id", question)}"'
                if not (question and passage.strip()):
                    stats.empty += 1
                    continue
                answers = [_located(passage, *one, where) for one in _answers(asked["answers"])]
                yield cls(question, passage, answers, article)

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        question, tab, passage = prompt.partition("\t")
        if prompt.strip() and not tab:
            raise InputError(
                f'"{prompt[:60]}" has no tab. Give a question, a tab and then the passage, as '
                "with $'Who came?\\tAda came.' in a shell."
            )
        return cls(question.strip(), passage)

    @classmethod
    def implied(cls, items: Sequence[Self]) -> dict[str, Any]:
        return {"unanswerable": not all(item.answers for item in items)}

    def texts(self) -> tuple[str, ...]:
        return self.question, self.passage

    def content(self) -> Any:
        return self.question, self.passage, self.answers, self.article

    def group(self) -> Hashable:
        return self.article

    def sequences(
        self, tokenizer: Tokenizer, settings: Settings[SpanSettings]
    ) -> list[EncoderInput]:
        """Return a sequence for each window. If one lacks the whole answer, its target is [CLS]."""
        context, asked = settings.model.context, tokenizer.encode(self.question)
        question = asked[: min(settings.task.max_question, (context - 3) // 2)]
        ids, spans = _encoded(tokenizer, self.passage)
        room, windows = context - 3 - len(question), []
        # Windows overlap by enough for an answer to lie whole in one of them.
        overlap = min(settings.task.max_answer, room // 2)
        stride, inside = min(room - overlap, settings.task.doc_stride), []
        if self.answers:
            start, text = self.answers[0]
            inside = [
                i for i, span in enumerate(spans) if start < span[1] and span[0] < start + len(text)
            ]
        for first in range(0, max(0, len(ids) - room) + stride, stride):
            window = frame(tokenizer, question, ids[first : first + room])
            window.spans, window.positions = spans[first : first + room], [0, 0]
            window.cut = not first and len(question) < len(asked)
            if inside and first <= inside[0] and inside[-1] < first + room:
                window.positions = [window.first + i - first for i in (inside[0], inside[-1])]
            windows.append(window)
        return windows


@lru_cache(maxsize=1)
def _encoded(tokenizer: Tokenizer, passage: str) -> tuple[list[int], list[tuple[int, int]]]:
    """Tokenize a passage. One cache entry is enough, since its questions are consecutive."""
    return tokenizer.encode_with_spans(passage)


def _answers(answers: Any) -> list[tuple[Any, str]]:
    """Return (offset, text) pairs from SQuAD's list, the Hub's pair of lists, or bare text."""
    match answers:
        case str():
            return [(None, answers)] if answers else []
        case {"text": list(texts)}:
            return list(zip(answers.get("answer_start") or [None] * len(texts), texts, strict=True))
        case dict():
            return [(answers.get("answer_start"), answers["text"])]
    return [found for answer in answers for found in _answers(answer)]


def _located(passage: str, start: Any, text: str, place: str) -> tuple[int, str]:
    found = passage.find(text) if text.strip() else -1
    if found < 0:
        raise InputError(
            f'{place}: the answer "{text}" is not in its passage. Copy it from the passage '
            "exactly, or leave the answers empty if the passage has none."
        )
    if start is not None and not (int(start) >= 0 and passage.startswith(text, int(start))):
        raise InputError(
            f'{place}: the answer "{text}" is not at character {start} of its passage, but it is '
            f"at {found}. Correct its answer_start, or leave that out."
        )
    return found if start is None else int(start), text


class Questions(LabelledDataset):
    item = Question


class SpanFinder(FineTuned):
    """This encoder's logits are [batch, tokens, 2], for the start and the end of the answer."""

    choice_axis = 1

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size, outputs=2)

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        # Padding is masked out, or a sequence's loss would depend on the rest of its batch.
        real = within(lengths, hidden.shape[1])[..., None]
        return self.output(hidden, self.ops()).float().masked_fill(~real, -torch.inf)


class SpanTask(FineTuningTask):
    settings: Settings[SpanSettings]
    item = Question

    def target_count(self, room: int) -> int:
        return 2

    def set_targets(self, targets: np.ndarray, window: EncoderInput) -> None:
        targets[:] = window.positions

    def compare(self, predictions: Mapping[Question, Prediction]) -> dict[str, float]:
        found = [prediction["text"] for prediction in predictions.values()]
        wanted = [[text for _, text in question.answers] for question in predictions]
        return answering(found, wanted)

    def predict(self, question: Question, scored: Scored) -> Prediction:
        """Return the span with the highest sum of start and end logits in any window."""
        best, ids, start, end = -np.inf, [], 0, 0
        for window, logits in scored:
            starts, ends = logits[window.first : window.first + len(window.spans)].T
            allowed = np.tri(len(starts), k=self.settings.task.max_answer - 1, dtype=bool)
            sums = np.where(np.triu(allowed), starts[:, None] + ends, -np.inf)
            if sums.size and sums.max() > best:
                first, last = divmod(int(sums.argmax()), len(starts))
                best, start, end = sums.max(), window.spans[first][0], window.spans[last][1]
                ids = window.ids[window.first + first : window.first + last + 1].tolist()
        if self.settings.task.unanswerable and min(logits[0].sum() for _, logits in scored) > best:
            ids, start, end = [], 0, 0
        text = question.passage[start:end]
        return {"text": text.strip(), "ids": ids, "start": end - len(text.lstrip())}


def answering(found: Sequence[str], wanted: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return SQuAD's exact match and F1, against the closest of each question's answers.

    A question without answers is compared with the empty string.
    """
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


class SpanFinderFormat(FineTunedFormat):
    network, head_class = SpanFinder, "QuestionAnswering"
    pipeline, purpose = "question-answering", "finds answers in a passage"
    head_names = {family: {"output": "qa_outputs"} for family in FineTunedFormat.model_types}

    def logits(self, model: FineTuned, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        return model.logits(hidden, lengths).unbind(-1)

    def usage(self, path: str) -> str:
        """Return example code that calls the model, as transformers 5 has no pipeline for it."""
        return (
            "from transformers import AutoModelForQuestionAnswering, AutoTokenizer\n\n"
            f"tokenizer = AutoTokenizer.from_pretrained({path!r})\n"
            f"model = AutoModelForQuestionAnswering.from_pretrained({path!r})\n"
            'model(**tokenizer("Your question", "Your passage", return_tensors="pt"))'
        )

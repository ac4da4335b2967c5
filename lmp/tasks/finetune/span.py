"""Find the answer to a question in a passage. The data is in SQuAD's format or its flat form."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, repeat
from statistics import fmean
from typing import Any, Self

import numpy as np

from lmp.data.dataset import quoted
from lmp.data.encoder_inputs import EncoderInput, control_tokens, frame
from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Columns, called
from lmp.data.readers.files import FileSource
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import BadRow, Record, Table
from lmp.data.tokenizers.base import Tokenizer
from lmp.data.words import is_unspaced
from lmp.errors import InputError
from lmp.settings import Settings
from lmp.tasks.context import remedy
from lmp.tasks.finetune import SpanSettings
from lmp.tasks.finetune.data import Item, Labelled, LabelledDataset
from lmp.tasks.finetune.task import FineTuningTask, Prediction, Scored

_COLUMNS = {
    "field": ("context", "passage", "paragraph", "context_text"),
    "pair_field": ("question", "query", "question_text", "query_text"),
    "label_field": ("answers", "answer", "answer_text"),
}
_ARTICLES = re.compile(r"\b(a|an|the)\b")


@dataclass(eq=False)
class Question(Item):
    question: str
    passage: str
    answers: list[tuple[int, str]] = field(default_factory=list)
    """Each answer is its offset in the passage, or -1, and its text. Training uses the first."""
    article: str = ""
    """This identifies the article, by its title or else its first passage."""

    @classmethod
    def read(cls, source: FileSource, task: Any, stats: ReadStats, scored: bool) -> Iterator[Self]:
        def examples(nested: Table) -> Iterator[Self]:
            table = replace(nested, read=lambda *how: _by_question(nested.read(*how)))
            columns = Columns(table, depth=1)
            passages, questions, answers = (
                columns.choose(key, names[0], (called(columns.free, [name]) for name in names))
                for key, names in _COLUMNS.items()
            )
            for number, row in table.rows():
                try:
                    passage, question = (c.text(row, table.stats) for c in (passages, questions))
                    if not (question.strip() and passage.strip()):
                        table.stats.skipped["empty row"] += 1
                        continue
                    # Offsets count the characters as they are stored, a CRLF as two.
                    if "\r" in (stored := str(row.get(passages.name))):
                        passage = stored.encode(errors="replace").decode()
                    given = _answers(parsed(row.get(answers.name)), row.get("answer_start"))
                    found = _located(passage, given, table.stats, scored)
                except BadRow as problem:
                    table.reject(number, problem)
                else:
                    yield cls(question.strip(), passage, found, str(row.get("title") or passage))

        return source.each_table(examples, stats)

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

    def shown(self) -> str:
        answer = quoted(self.answers[0][1]) if self.answers else "no answer"
        return f"{quoted(self.question)} in {quoted(self.passage)} → {answer}"

    def group(self) -> Hashable:
        return self.article

    def sequences(
        self, tokenizer: Tokenizer, settings: Settings[SpanSettings]
    ) -> list[EncoderInput]:
        """Return a sequence for each window. If one lacks the whole answer, its target is [CLS]."""
        both = settings.model.context - control_tokens(tokenizer, 2)
        asked = tokenizer.encode(self.question)
        question = asked[: min(settings.task.max_question, both // 2)]
        ids, spans = _encoded(tokenizer, self.passage)
        room, windows = both - len(question), []
        # Windows overlap by enough for an answer to lie whole in one of them.
        overlap = min(settings.task.max_answer, room // 2)
        stride, inside = min(room - overlap, settings.task.doc_stride), []
        if self.answers and self.answers[0][0] >= 0:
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


def _by_question(records: Iterator[Record]) -> Iterator[Record]:
    """Turn SQuAD's articles and paragraphs into a row for each question. Other rows pass."""
    for number, record in records:
        if not (isinstance(record, dict) and record.keys() & {"paragraphs", "qas"}):
            yield number, record
            continue
        try:
            paragraphs = record.get("paragraphs", [record])
            for paragraph in paragraphs:
                title = record.get("title") or paragraphs[0].get("context")
                shared = {key: value for key, value in paragraph.items() if key != "qas"}
                for asked in paragraph["qas"]:
                    yield number, {**asked, **shared, "title": title}
        except (LookupError, TypeError, AttributeError):
            yield number, BadRow("does not have SQuAD's paragraphs, each with a context and qas")


def _answers(answers: Any, start: Any = None) -> list[tuple[Any, str]]:
    """Return (offset, text) pairs from SQuAD's list, the Hub's pair of lists, or bare text."""
    match answers:
        case str() | int() | float():
            return [(start, str(answers))] if str(answers).strip() else []
        case {"text": list(texts)}:
            starts = chain(answers.get("answer_start") or (), repeat(None))
            return [found for text in texts for found in _answers(text, next(starts))]
        case {"text": text}:
            return _answers(text, answers.get("answer_start"))
        case list():
            return [found for answer in answers for found in _answers(answer)]
    raise BadRow('needs answers such as [{"text": "Ada", "answer_start": 5}], or [] for none')


def _located(
    passage: str, answers: list[tuple[Any, str]], stats: ReadStats, scored: bool
) -> list[tuple[int, str]]:
    """Find each answer at the occurrence nearest to its offset. Those that are found come first."""
    found = []
    for given, text in answers:
        start = int(given) if str(given).isdecimal() else 0
        places = passage.rfind(text, 0, start + len(text)), passage.find(text, start)
        nearest = min((at for at in places if at >= 0), key=lambda at: abs(at - start), default=-1)
        stats.repaired["answer offset"] += given is not None and nearest not in (start, -1)
        found.append((nearest, text))
    found.sort(key=lambda answer: answer[0] < 0)
    # A reference for scoring needs no offset.
    if found and found[0][0] < 0 and not scored:
        raise BadRow(f"has the answer {quoted(found[0][1])}, which is not in its passage")
    return found


class Questions(LabelledDataset):
    item = Question
    settings: Settings[SpanSettings]

    def cut_notice(self, cut: list[Any], total: int, tokenizer: Tokenizer) -> str:
        """Only questions are cut, since a long passage is read in windows."""
        half = (self.settings.model.context - control_tokens(tokenizer, 2)) // 2
        most = self.settings.task.max_question
        longest = max(len(tokenizer.encode(item.question)) for item in cut)
        if half <= most:
            advice = remedy(2 * longest + 3, self.settings)
        else:
            advice = f"To keep more, train with --set task.max_question={longest}."
        return f"Cut {len(cut):,} of {total:,} questions to {min(half, most):,} tokens. {advice}"


class SpanTask(FineTuningTask):
    settings: Settings[SpanSettings]
    item = Question

    def target_count(self, room: int) -> int:
        return 2

    def set_targets(self, targets: np.ndarray, example: Labelled) -> None:
        targets[:] = example[1].positions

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
                best = sums.max()
                start, end = int(window.spans[first][0]), int(window.spans[last][1])
                ids = window.ids[window.first + first : window.first + last + 1].tolist()
        if self.settings.task.unanswerable and min(logits[0].sum() for _, logits in scored) > best:
            ids, start, end = [], 0, 0
        text = question.passage[start:end]
        return {"text": text.strip(), "ids": ids, "start": end - len(text.lstrip())}


def answering(found: Sequence[str], wanted: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return SQuAD's exact match and F1, against the closest of each question's answers.

    As in SQuAD 2.0, an answer that normalises to nothing is dropped, and a question without
    answers is compared with the empty string.
    """
    exact, overlap = [], []
    for answer, golds in zip(map(answer_words, found), wanted, strict=True):
        accepted = [words for words in map(answer_words, golds) if words] or [[]]
        exact.append(answer in accepted)
        overlap.append(max(_word_f1(answer, gold) for gold in accepted))
    return {"exact_match": fmean(exact), "f1": fmean(overlap)}


def answer_words(text: str) -> list[str]:
    """Normalise as MLQA does: any punctuation goes, and unspaced text is split by character."""
    kept = (c for c in text.lower() if not _is_punctuation(c))
    return _ARTICLES.sub(" ", "".join(f" {c} " if is_unspaced(c) else c for c in kept)).split()


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"


def _word_f1(found: list[str], wanted: list[str]) -> float:
    if not (found and wanted):
        return float(found == wanted)
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted))

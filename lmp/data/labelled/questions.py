"""Questions whose answers are spans of a passage, from SQuAD's format or its flat form."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.data.labelled.base import Item
from lmp.data.readers import ReadStats, open_source
from lmp.data.readers.fields import encodable
from lmp.data.rows import Row, frame
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError


@dataclass(eq=False)
class Question(Item):
    question: str
    passage: str
    answers: list[tuple[int, str]] = field(default_factory=list)
    """Where each begins in the passage, and its text. The first is trained on."""
    article: str = ""
    """The article's first passage, or its title."""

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
    def implied(cls, items: Sequence[Self]) -> Layer:
        return {"task.unanswerable": not all(item.answers for item in items)}

    def texts(self) -> tuple[str, ...]:
        return self.question, self.passage

    def content(self) -> Any:
        return self.question, self.passage, self.answers, self.article

    def group(self) -> Hashable:
        return self.article

    def rows(self, tokenizer: Tokenizer, settings: Settings) -> list[Row]:
        """One for each window. In one that lacks the whole answer, [CLS] stands for it."""
        context, asked = chosen(settings.model.context), tokenizer.encode(self.question)
        question = asked[: min(chosen(settings.task.max_question), (context - 3) // 2)]
        ids, spans = _encoded(tokenizer, self.passage)
        room, rows = context - 3 - len(question), []
        # Windows overlap by enough for an answer to lie whole in one of them.
        overlap = min(chosen(settings.task.max_answer), room // 2)
        stride, inside = min(room - overlap, chosen(settings.task.doc_stride)), []
        if self.answers:
            start, text = self.answers[0]
            inside = [
                i for i, span in enumerate(spans) if start < span[1] and span[0] < start + len(text)
            ]
        for first in range(0, max(0, len(ids) - room) + stride, stride):
            row = frame(tokenizer, question, ids[first : first + room])
            row.spans, row.positions = spans[first : first + room], [0, 0]
            row.cut = not first and len(question) < len(asked)
            if inside and first <= inside[0] and inside[-1] < first + room:
                row.positions = [row.first + token - first for token in (inside[0], inside[-1])]
            rows.append(row)
        return rows


@lru_cache(maxsize=1)
def _encoded(tokenizer: Tokenizer, passage: str) -> tuple[list[int], list[tuple[int, int]]]:
    """The questions about a passage come one after another."""
    return tokenizer.encode_with_spans(passage)


def _answers(answers: Any) -> list[tuple[Any, str]]:
    """From SQuAD's list, the Hub's pair of lists, or bare text."""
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

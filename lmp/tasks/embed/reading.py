"""Read what belongs together: from pairs, scores, labels, or the passages of documents."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any, NamedTuple

from lmp.data.holdout import key_of
from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.table import BadRow, Table, folded, word_count
from lmp.errors import InputError
from lmp.tasks.embed import Kind

_FIRST = (
    *("query", "question", "anchor", "sentence1", "text1", "text_a", "premise"),
    *("headline", "summary", "title"),
)
_SECOND = (
    *("positive", "positives", "pos", "passage", "sentence2", "text2", "text_b", "hypothesis"),
    *("context", "answer", "document", "text", "response", "body", "content"),
)
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")
_SCORES = (
    "score",
    "similarity",
    "similarity_score",
    "relatedness_score",
    "relevance",
    "label",
    "gold_label",
    "is_duplicate",
)
_TRUTHS = {"true": "1", "false": "0"}
_LABELS = ("label", "category", "class", "intent", "topic", "sentiment")
_SENTENCE = re.compile(r".+?(?:[.!?؟।][\"'”’)]*\s+|[。！？]+|\n+|\Z)", re.DOTALL)
_PASSAGE_WORDS, _QUERY_WORDS, _MOST_QUERIES = 90, 4, 2


class Row(NamedTuple):
    kind: Kind
    texts: tuple[str, ...]
    """These are a labelled text, or a query, its match and any hard negatives."""
    label: str | float | None = None


class Layout:
    def __init__(self, table: Table) -> None:
        self._table, self._columns = table, (columns := Columns(table, depth=1))
        named, self._label = columns.chosen, None
        firsts, seconds = (_by_name(columns, names) for names in (_FIRST, _SECOND))
        self._negatives = [c for c in columns.free if _NEGATIVE.fullmatch(folded(c.name))]
        texts = [own for own in columns.texts() if own not in self._negatives]
        labels = _by_name(columns, _LABELS)
        is_pair = "pair_field" in named or (
            "label_field" not in named
            and bool(seconds and (firsts or "field" in named))
            and not (firsts[:1] and "field" not in named and firsts[0].is_category)
        )
        if not (named or firsts or seconds or labels) and len(texts) == 2:
            is_pair, firsts, seconds = all(own.is_prose for own in texts), texts[:1], texts[1:]
        if "label_field" in named and not named["label_field"].has_words and firsts and seconds:
            is_pair = is_pair or folded(firsts[0].name) not in ("title", "headline")
        self.kind: Kind = "documents"
        if is_pair:
            self._texts = [columns.choose("field", "queries", [firsts[:1], texts])]
            self._texts.append(columns.choose("pair_field", "matching texts", [seconds[:1]]))
            self._label = _scores(columns, bool(self._negatives))
            self.kind = "scores" if self._label else "pairs"
            return
        prose = [own for own in texts if own.is_prose and own not in labels]
        self._texts = [columns.choose("field", "text", [called(texts, ["text"]), prose, texts])]
        categories = [own for own in columns.free if own.repeats and own.name.isdigit()]
        if labels or categories or "label_field" in named:
            self._label = columns.choose("label_field", "labels", [labels[:1], categories])
            self.kind = "labels"

    def rows(self) -> Iterator[Row]:
        used = {own.path for own in (*self._texts, *self._negatives)}
        for own in self._columns.free:
            if own.is_prose and own.path not in used:
                self._table.stats.warnings.append(
                    f'The column "{own.name}" of {self._table.name} is not read. data.field and '
                    "data.pair_field name the two texts of a pair."
                )
        for number, row in self._table.rows():
            try:
                yield from self._read(row)
            except BadRow as problem:
                self._table.reject(number, problem)

    def _read(self, row: Any) -> Iterator[Row]:
        stats = self._table.stats

        def listed(column: Column) -> list[str]:
            cells = row if type(row) is not dict else {k: parsed(v) for k, v in row.items()}
            is_list = type(row) is dict and isinstance(cells.get(column.name), list)
            return [*filter(None, map(str.strip, column.texts(cells if is_list else row, stats)))]

        first = self._texts[0].text(row, stats).strip()
        label = self._label.text(row, stats).strip() if self._label else None
        seconds = listed(self._texts[1]) if self._texts[1:] else [first]
        if not (first and seconds) or label == "":
            stats.skipped["incomplete row"] += 1
        elif self.kind == "documents":
            yield from from_document([first])
        elif self.kind == "labels":
            yield Row("labels", (first,), label)
        elif self.kind == "scores":
            yield from (Row("scores", (first, own), _number(str(label))) for own in seconds)
        else:
            negatives = [text for column in self._negatives for text in listed(column)]
            yield from (Row("pairs", (first, own, *negatives)) for own in seconds)


def _by_name(columns: Columns, names: Iterable[str]) -> list[Column]:
    return [column for name in names for column in called(columns.free, [name])]


def _scores(columns: Columns, has_negatives: bool) -> Column | None:
    """Return the column that says how alike the two texts are. One that may not is refused."""
    if "label_field" in columns.chosen:
        return columns.choose("label_field", "scores", [])
    first, second = (folded(columns.chosen[key].name) for key in ("field", "pair_field"))
    if has_negatives or second.startswith("pos") or first in ("title", "headline"):
        return None
    unnamed = [own for own in columns.free if own.name.isdigit() and first.isdigit()]
    is_number = (not own.has_words for own in unnamed)
    found = _by_name(columns, _SCORES) or [c for c in compress(unnamed, is_number) if not _is_id(c)]
    if not found:
        return None
    name, values = folded(found[0].name), {value.lower() for value in found[0].counts}
    is_whole = found[0].has_words or all(re.fullmatch(r"-?\d+", value) for value in values)
    # The labels of NLI are numbers too, and an answer's score is often its votes.
    may_be_other = name.endswith("label") or (name, second) == ("score", "answer")
    if may_be_other and is_whole and not values <= {"0", "1", *_TRUTHS}:
        raise InputError(
            f'In {columns.table.name}, "{found[0].name}" may be no similarity. If a higher one '
            f"means more alike, --set data.label_field={found[0].name}. Otherwise keep only the "
            "pairs that match, without that column."
        )
    return columns.choose("label_field", "scores", [found[:1]])


def _is_id(column: Column) -> bool:
    return not column.repeats and all(map(str.isdecimal, column.counts))


def _number(text: str) -> float:
    try:
        if math.isfinite(value := float(_TRUTHS.get(text.lower(), text.replace(",", ".")))):
            return value
    except ValueError:
        pass
    raise BadRow(f"has the score {text!r:.40}, which is no number")


def in_table(table: Table) -> Iterator[Row]:
    match next(table.preview(), None):
        case {"paragraphs": [{"context": _, "qas": _}, *_]}:  # SQuAD
            for _, article in table.rows():
                for own in article["paragraphs"]:
                    asked = (qa["question"] for qa in own["qas"] if not qa.get("is_impossible"))
                    yield from (Row("pairs", (text, own["context"])) for text in asked)
        case _:
            yield from Layout(table).rows()


def from_document(parts: Iterable[str]) -> Iterator[Row]:
    """Pair a few sentences of each passage with the rest of it (Lee et al., 2019).

    One passage in four keeps them, so that the model also learns to match words.
    """
    sentences, words = list[str](), 0.0
    for sentence in (found[0] for part in parts for found in _SENTENCE.finditer(_unwrapped(part))):
        sentences.append(sentence)
        words += word_count(sentence) * max(1, len(sentence) / 200)
        if words >= _PASSAGE_WORDS and sentences[1:]:
            yield from _from_passage(sentences)
            sentences, words = [], 0
    yield from _from_passage(sentences)


def _unwrapped(text: str) -> str:
    return re.sub(r"(?<=[^\n])\n(?=[a-z])", " ", text)


def _from_passage(sentences: list[str]) -> Iterator[Row]:
    usable = sorted({own for own in sentences if word_count(own) >= _QUERY_WORDS}, key=key_of)
    queries = usable[: min(_MOST_QUERIES, len(usable) // 2)]
    keeps = key_of(*sentences) % 4 == 0
    rest = "".join(own for own in sentences if keeps or own not in queries).strip()
    return (Row("documents", (query.strip(), rest)) for query in queries)

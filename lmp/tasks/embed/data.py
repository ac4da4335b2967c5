"""Hold the examples for an embedding model in memory, and know which of their texts match."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from lmp.data.dataset import MEASURED_EXAMPLES, Dataset, quoted, set_names
from lmp.data.encoder_inputs import EncoderInput, frame
from lmp.data.examples import Examples, facts_of
from lmp.data.holdout import hold_out, key_of, numbered, without_copies
from lmp.data.order import picked
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.readers.listing import TABLES
from lmp.data.readers.source import ReadStats
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.settings import DataSettings, Draft, Overrides, Settings
from lmp.storage import digest
from lmp.tasks.context import remedy
from lmp.tasks.embed import EmbedSettings, Kind, reading
from lmp.tasks.embed.reading import Row

_HELD_OUT_SHARE, _FEWEST_HELD_OUT = 0.1, 20
_MOST_FROM_DOCUMENTS = 200_000
_TOKENIZED_AT_ONCE = 10_000
_ALIKE = {"pairs": ["documents"], "documents": ["pairs"]}
Prompted = tuple[str | None, str]
"""This is a text with its role: "query", "document" or None."""


def encode(
    texts: Sequence[Prompted], tokenizer: Tokenizer, settings: Settings[EmbedSettings, Any]
) -> list[EncoderInput]:
    room, found, encode_batch = settings.model.context - 2, [], tokenizer.batch_encoder()
    for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
        batch = texts[start : start + _TOKENIZED_AT_ONCE]
        encoded = encode_batch([settings.task.prompt_for(r) + text for r, text in batch])
        for ids in np.split(encoded.ids, encoded.ends[:-1]):
            found.append(frame(tokenizer, ids[:room]))
            found[-1].cut = len(ids) > room
    return found


def prompted(row: Row) -> list[Prompted]:
    if row.kind in ("scores", "labels"):
        return [(None, text) for text in row.texts]
    return [("document" if number else "query", text) for number, text in enumerate(row.texts)]


def _read(source: FileSource, stats: ReadStats) -> Iterator[Row]:
    is_local = type(source) is LocalSource
    if source.spec.startswith("hf:") or (
        is_local and any(f.format in TABLES for f in source.files)
    ):
        yield from source.each_table(reading.in_table, stats)
        return
    parts = []
    for text, ends in source.read(stats):
        parts.append(text)
        if ends or parts[100:]:
            yield from reading.from_document(["".join(parts)])
            parts = []


class _Rows(Examples):
    def __init__(self, sources: Sequence[FileSource], data: DataSettings) -> None:
        stats, self.rows = ReadStats(), list[Row]()
        for row in islice(chain(*(_read(own, stats) for own in sources)), data.max_documents):
            self.rows.append(row)
            if row.kind == "documents" and len(self.rows) >= (
                data.max_documents or _MOST_FROM_DOCUMENTS
            ):
                stats.warnings.append(
                    f"Only the first {len(self.rows):,} pairs of passages are taken. For more, "
                    "--set data.max_documents=N."
                )
                break
        self.noun = "text" if self.rows and self.rows[0].kind == "labels" else "pair"
        super().__init__(sources, data, facts_of(len(self.rows), digest(self.rows), stats))
        self.kind: Kind = self.rows[0].kind
        if others := {row.kind for row in self.rows} - {self.kind, *_ALIKE.get(self.kind, ())}:
            raise InputError(f"{self.label} mixes {self.kind} and {min(others)}. Give one kind.")

    def texts(self) -> Iterable[str]:
        return dict.fromkeys(text for row in self.rows for text in row.texts)

    def keys(self) -> np.ndarray:
        """A copy has the same query or, if it has a score, the same two texts."""
        count = 2 if self.kind == "scores" else 1
        return np.array([key_of(*sorted(row.texts[:count])) for row in self.rows])


def _components(rows: Sequence[Row]) -> dict[str, int]:
    """Give one number to the texts that are known to match, directly or through others."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parent
        return node

    for row in rows:
        other = (row.label,) if row.kind == "labels" else key_of(row.texts[1])
        parents[root(key_of(row.texts[0]))] = root(other)
    texts = [*dict.fromkeys(text for row in rows for text in row.texts)]
    return dict(zip(texts, numbered(root(key_of(text)) for text in texts).tolist(), strict=True))


@dataclass(frozen=True)
class EmbedData:
    train: list[Row]
    valid: dict[str, list[Row]]
    inputs: dict[Prompted, EncoderInput]
    remarks: list[str]

    @cached_property
    def groups(self) -> dict[str, int]:
        return _components(self.train)

    @cached_property
    def by_label(self) -> dict[Any, list[str]]:
        found = defaultdict(list)
        for row in dict.fromkeys(self.train):
            found[row.label].append(row.texts[0])
        return found

    def tokens(self, row: Row) -> int:
        return sum(len(self.inputs[text].ids) for text in prompted(row))

    @cached_property
    def lengths(self) -> np.ndarray:
        """A labelled text is paired with another."""
        return np.array([[self.tokens(row) * (1 + (row.kind == "labels"))] for row in self.train])

    @property
    def train_tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def valid_tokens(self) -> int:
        return sum(map(self.tokens, chain(*self.valid.values())))


class EmbedDataset(Dataset):
    settings: Settings[EmbedSettings, Any]
    kept_for_scoring = ("document", "separator")

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data, train = settings.data, self.sources.train
        unlimited = data if scoring else data.model_copy(update={"max_documents": None})
        self._train = [_Rows(train, data)] if train else []
        self._valid = [_Rows([source], unlimited) for source in self.sources.valid]
        self.train, self.valid = [*self._train], [*self._valid]
        self._given: Overrides = {}
        self._keeps_context = False
        if len({own.kind == "scores" for own in self._valid}) > 1:
            raise InputError("Pairs with scores cannot be scored together with other data.")

    def example(self) -> str:
        _, texts, label = (self._train + self._valid)[0].rows[0]
        return " + ".join(map(quoted, texts[:2])) + f" → {label}" * (label is not None)

    def report(self, given: Overrides) -> None:
        super().report(given)
        self._given = given

    def fill_settings(self, draft: Draft[Any, Any], parent: Settings | None) -> None:
        if (kind := self._train[0].kind) != self._given.get("task.learns_from", kind):
            raise InputError(
                f"The DATA holds {kind}. Its columns are chosen by data.field and so on."
            )
        draft.task.learns_from = kind
        has_scores = (self._valid or self._train)[0].kind == "scores"
        if "train.best_by" not in self._given:
            # Among few examples a ranking is soon perfect, and can then choose no checkpoint.
            is_few = len((self._valid or self._train)[0].rows) < 10 * _FEWEST_HELD_OUT
            draft.train.best_by = "spearman" if has_scores else "loss" if is_few else "ndcg_at_10"
        elif draft.train.best_by != "loss" and has_scores != (draft.train.best_by == "spearman"):
            raise InputError(f"This validation data gives no {draft.train.best_by}.")
        if parent and not (draft.train.branch_from or "model.dropout" in self._given):
            draft.model.dropout = 0.0
        self._keeps_context = bool(parent and parent.task.kind == "embed")
        if parent and self._keeps_context and "model.context" not in self._given:
            draft.model.context = parent.model.context

    def example_lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        """The start of a long document says what it is about, so it need not fit."""
        rows = self._train[0].rows
        texts = [rows[number].texts[0] for number in picked(len(rows), MEASURED_EXAMPLES)]
        return np.array(
            [len(tokenizer.encode(text)) + 2 for text in texts if not self._keeps_context]
        )

    def tokenize(self, tokenizer: Tokenizer) -> EmbedData:
        train, valid, remarks = self._split()
        texts = [*dict.fromkeys(text for row in chain(train, *valid) for text in prompted(row))]
        inputs = encode(texts, tokenizer, self.settings)
        if cut := sum(one.cut for one in inputs):
            context = self.settings.model.context
            remarks.append(
                f"Cut {cut:,} of {len(inputs):,} texts short, to fit the context of {context:,} "
                f"tokens. {remedy(2 * context, self.settings)}"
            )
        names = dict(zip(set_names(self.valid or self.train), valid, strict=True))
        data = EmbedData(train, names, dict(zip(texts, inputs, strict=True)), remarks)
        scored = train or [*chain(*valid)]
        if scored[0].kind == "scores" and len({row.label for row in scored}) < 2:
            raise InputError("All the pairs have one score, so there is nothing to tell apart.")
        if train and train[0].kind != "scores" and len({*data.groups.values()}) < 2:
            raise InputError("All the texts match one another, so none can be a negative.")
        return data

    def _split(self) -> tuple[list[Row], list[list[Row]], list[str]]:
        valid = [own.rows for own in self._valid]
        if not self._train:
            return [], valid, []
        (source,), keep_apart = self._train, self.settings.data.keep_apart
        if source.kind == "labels" and max(Counter(r.label for r in source.rows).values()) < 2:
            raise InputError(f"No two texts of {source.label} share a label. Check the columns.")
        if valid and not keep_apart:
            return source.rows, valid, []
        if valid:
            division = without_copies(source.keys(), [v.keys() for v in self._valid], source.label)
        else:
            groups = source.keys()
            if source.kind in _ALIKE:  # A passage is held out with all its queries.
                components = _components(source.rows)
                groups = np.array([components[row.texts[0]] for row in source.rows])
            # A ranking of very few candidates says nothing.
            share = max(_HELD_OUT_SHARE, min(0.25, _FEWEST_HELD_OUT / len(np.unique(groups))))
            division = hold_out(groups, None, share, source.label, "text")
            valid = [[source.rows[number] for number in division.valid]]
        return [source.rows[number] for number in division.train], valid, division.remarks

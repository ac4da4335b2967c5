"""Open a chat run's data: its conversations, and any plain text that is mixed in or scored."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lmp.data.cache import Metadata, cached
from lmp.data.chat_template import DEFAULT, ChatTemplate, Message
from lmp.data.copies import CopyFinder
from lmp.data.corpus import Corpus
from lmp.data.dataset import MEASURED_EXAMPLES, Dataset, quoted, set_names
from lmp.data.examples import Examples, Facts, facts_of
from lmp.data.holdout import hold_out, nothing_left, without_copies
from lmp.data.order import picked
from lmp.data.readers import open_source
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.readers.source import ReadStats, counted
from lmp.data.readers.table import Table
from lmp.data.tokenizers.base import Tokenizer
from lmp.data.tokens import TokenStream, tokenize
from lmp.errors import InputError
from lmp.settings import DataSettings, Draft, Overrides, Settings
from lmp.tasks.chat import ChatSettings, reading
from lmp.tasks.chat.openings import groups_of, opening_keys, openings_of
from lmp.tasks.chat.sequences import Placed, Sequences, whole_lengths, write_sequences
from lmp.tasks.context import remedy
from lmp.terminal import log, progress

_FILE = "conversations.jsonl"
# Raise this whenever `_store` or `write_sequences` would write or return something else.
_VERSION = 4
_HELD_OUT_SHARE = 0.05


class Conversations(Examples):
    """These are read once into the cache, and never held in memory together."""

    noun = "conversation"
    read = staticmethod(reading.conversations)

    def __init__(self, sources: Sequence[FileSource], settings: DataSettings) -> None:
        key = [(source.label, source.fingerprint()) for source in sources], settings.max_documents
        store = partial(_store, self.read, sources, settings.max_documents)
        self._folder, facts = cached("dialogues", [key, self.noun, _VERSION], store)
        self.counts = facts.pop("counts")
        """Each source has this many conversations."""
        super().__init__(sources, settings, facts)

    def __iter__(self) -> Iterator[Placed]:
        with (self._folder / _FILE).open("rb") as file:
            for place, turns in map(json.loads, file):
                yield place, tuple(Message(*turn) for turn in turns)

    def texts(self) -> Iterator[str]:
        for _, conversation in self:
            yield "\n".join(f"{turn.role.capitalize()}:\n{turn.content}" for turn in conversation)

    def openings(self) -> np.ndarray:
        def compute(folder: Path) -> Metadata:
            np.save(folder / "openings.npy", openings_of(talk for _, talk in self))
            return {}

        folder, _ = cached("openings", self.facts["text_sha256"], compute)
        return np.load(folder / "openings.npy")

    def tokenize(self, tokenizer: Tokenizer, settings: Settings) -> tuple[Sequences, list[str]]:
        """Return the sequences, and remarks on what was split, cut or dropped."""
        source, context = template_source(settings), settings.model.context

        def reported() -> Iterator[Placed]:
            with progress("Tokenizing", count := self.stats.documents) as report:
                for done, conversation in enumerate(self):
                    report(done, f"{done / count:.0%}")
                    yield conversation

        def write(folder: Path) -> Metadata:
            return write_sequences(reported(), ChatTemplate(source, tokenizer), context, folder)

        key = self._folder.name, tokenizer.fingerprint, source, context
        folder, facts = cached("chats", (*key, _VERSION), write)
        remarks = [
            f"{line} {remedy(needed, settings)}" if needed > context else line
            for line, needed in facts["remarks"]
        ]
        if not facts["sequences"]:
            lines = [f"No reply is left of {self.label}.", *remarks]
            raise InputError("\n".join([*lines, "Raise model.context, or check the DATA."]))
        return Sequences.open(folder), [f"{self.label}: {line}" for line in remarks]


def _store(
    read: Callable[[Table], Iterator[Placed]],
    sources: Sequence[FileSource],
    most: int | None,
    folder: Path,
) -> Facts:
    stats, sha256, counts = ReadStats(), hashlib.sha256(), [0] * len(sources)
    found = (
        (number, *own)
        for number, source in enumerate(sources)
        for own in source.each_table(read, stats)
    )
    size = sum(source.size for source in sources)
    with (folder / _FILE).open("w") as file, progress("Reading", size) as report:
        for number, place, conversation in islice(found, most):
            turns = json.dumps([turn.stored() for turn in conversation])
            file.write(f"[{json.dumps(place)}, {turns}]\n")
            sha256.update(turns.encode())
            counts[number] += 1
            report(stats.position, counted(sum(counts), "conversation"))
    return facts_of(sum(counts), sha256.hexdigest(), stats) | {"counts": counts}


@dataclass(frozen=True)
class ChatData:
    train: Sequences | None
    text: TokenStream | None
    lengths: np.ndarray
    """These are the lengths of the sequences of `train`, then of an epoch's windows of `text`."""
    valid: dict[str, Sequences | TokenStream]
    remarks: list[str]

    @property
    def train_tokens(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def reply_copies(self) -> float:
        return self.train.reply_copies() if self.train else 1

    @property
    def valid_tokens(self) -> int:
        return sum(own.tokens for own in self.valid.values())


class ChatDataset(Dataset):
    """Each source of DATA is either conversations or plain text, as its first file shows."""

    settings: Settings[ChatSettings, Any]
    kept_for_scoring = ("document", "separator")

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data, train, valid = settings.data, self.sources.train, self.sources.valid
        texts = [source for source in train if reading.is_plain_text(source)]
        if texts == train != []:
            raise InputError(
                f"{train[0].label} is plain text, and --task chat needs conversations. Give those "
                "too, or train on the text with --task causal."
            )
        talks = [source for source in train if source not in texts]
        if texts and data.weights:
            raise InputError("data.weights is for conversations alone. Use task.text_share.")
        self.train = [_open(own, data) for own in (talks, texts) if own]
        unlimited = data if scoring else data.model_copy(update={"max_documents": None})
        self.valid = [_open([source], unlimited) for source in valid]

    def describe(self) -> list[str]:
        return [
            own.describe() if isinstance(own, Conversations) else f"{own.describe()}; as plain text"
            for own in self.train + self.valid
        ]

    def example(self) -> str:
        if not isinstance(first := (self.train + self.valid)[0], Conversations):
            return super().example()
        _, conversation = next(iter(first))
        return ", ".join(f"{turn.role} {quoted(turn.content)}" for turn in conversation[:3])

    def report(self, given: Overrides) -> None:
        usual = ChatSettings.model_fields["text_share"].default
        if given.get("task.text_share", usual) != usual and len(self.train) == 1:
            raise InputError("task.text_share has no effect, since no DATA is plain text.")
        super().report(given)

    def fill_settings(self, draft: Draft[Any, Any], parent: Settings | None) -> None:
        draft.model.fill(chat_template=DEFAULT)
        if parent is None:
            log.warning("This starts from random weights. --init-from a trained model does better.")

    def example_lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        talks = self._talks
        wanted = set(picked(talks.stats.documents, MEASURED_EXAMPLES).tolist())
        measured = (placed for number, placed in enumerate(talks) if number in wanted)
        return whole_lengths(measured, ChatTemplate(template_source(self.settings), tokenizer))

    def tokenize(self, tokenizer: Tokenizer) -> ChatData:
        remarks: list[str] = []

        def encode(opened: Corpus) -> Any:
            if not isinstance(opened, Conversations):
                return tokenize(opened, tokenizer)
            sequences, own = opened.tokenize(tokenizer, self.settings)
            remarks.extend(own)
            return sequences

        train, text, *_ = *map(encode, self.train), None, None
        valid = [*map(encode, self.valid)]
        corpora, keep_apart = self.valid, self.settings.data.keep_apart
        scored_talks = [corpus for corpus in corpora if isinstance(corpus, Conversations)]
        scored_texts = [stream for stream in valid if isinstance(stream, TokenStream)]
        if not (scored_talks or self.settings.data.valid):
            train, held_out, found = self._hold_out(train)
            corpora, valid = [self.train[0], *corpora], [held_out, *valid]
            remarks += found
        elif keep_apart and train and scored_talks:
            train, found = self._without_copies(train, scored_talks)
            remarks += found
        if keep_apart and text and scored_texts:
            finder = CopyFinder(scored_texts, tokenizer)
            text, found = finder.remove_from(text, self.train[1].label)
            remarks += found
        if train and self.settings.data.weights:
            train = self._weighted(train)
        lengths = train.lengths if train else np.zeros(0, int)
        if text:
            # Windows of text are as long as conversations, so that they need no more padding.
            share = self.settings.task.text_share
            count = max(1, round(len(lengths) * share / (1 - share)))
            like = np.sort(lengths)[(2 * np.arange(count) + 1) * len(lengths) // (2 * count)]
            lengths = np.append(lengths, like.clip(max=text.tokens))
        names = set_names(corpora)
        return ChatData(
            train, text, lengths[:, None], dict(zip(names, valid, strict=True)), remarks
        )

    @property
    def _talks(self) -> Conversations:
        assert isinstance(self.train[0], Conversations)
        return self.train[0]

    def _weighted(self, sequences: Sequences) -> Sequences:
        """Repeat sources until their sequences are in proportion. None loses any."""
        owners = np.cumsum(self._talks.counts).searchsorted(sequences.conversations, "right")
        weights = np.array(self.settings.data.weights)
        sizes = np.bincount(owners, minlength=len(weights))
        if not sizes.all():
            raise nothing_left(self.sources.train[sizes.argmin()].label)
        wanted, numbers = np.rint(weights * (sizes / weights).max()).astype(int), []
        for owner, (size, count) in enumerate(zip(sizes, wanted, strict=True)):
            numbers.append(np.flatnonzero(owners == owner)[np.arange(count) * size // count])
        return replace(sequences, rows=sequences.rows[np.concatenate(numbers)])

    def _hold_out(self, sequences: Sequences) -> tuple[Sequences, Sequences, list[str]]:
        numbers = np.unique(sequences.conversations)
        openings = self._talks.openings()[numbers]
        keys, groups = None, openings["exact"]
        if self.settings.data.keep_apart:
            keys, groups = openings["whole"], groups_of(openings)
        division = hold_out(groups, keys, _HELD_OUT_SHARE, self._talks.label, "conversation")
        train = sequences.of_conversations(numbers[division.train])
        return train, sequences.of_conversations(numbers[division.valid]), division.remarks

    def _without_copies(
        self, sequences: Sequences, scored: list[Conversations]
    ) -> tuple[Sequences, list[str]]:
        numbers = np.unique(sequences.conversations)
        openings = [self._talks.openings()[numbers], *(talks.openings() for talks in scored)]
        keys, *valid_keys = opening_keys(openings)
        division = without_copies(keys, valid_keys, self._talks.label)
        return sequences.of_conversations(numbers[division.train]), division.remarks


def template_source(settings: Settings[Any, Any]) -> str:
    return settings.model.chat_template or DEFAULT


def _open(sources: list[FileSource], data: DataSettings) -> Corpus:
    if not reading.is_plain_text(sources[0]):
        return Conversations(sources, data)
    plain = data.model_copy(update=dict.fromkeys(("field", "pair_field", "max_documents")))
    return Corpus([_reopened(source, plain) for source in sources], plain)


def _reopened(source: FileSource, data: DataSettings) -> FileSource:
    if not isinstance(source, LocalSource):
        return open_source(source.spec, data)
    same_files = source.part(source.files)
    same_files.settings = data
    return same_files

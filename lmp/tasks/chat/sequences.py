"""Tokenize conversations into sequences that fit the context, and store them in the cache."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from lmp.data.cache import Metadata
from lmp.data.chat_template import ChatTemplate, Conversation, Tokens
from lmp.data.readers.source import counted
from lmp.errors import InputError
from lmp.tasks.causal.scoring import Window

Placed = tuple[str, Conversation]
"""This is a conversation with its file and line."""

_BATCH_CHARACTERS, _BATCH_MESSAGES = 4_000_000, 20_000
_REMARKS = {
    "split": ("Split {} to fit {}", "conversation"),
    "cut": ("Cut short the reply of {}, to fit {}", "exchange"),
    "dropped": ("Dropped {} with no reply in {}", "exchange"),
    "refused": ("Dropped {} as unfit for the model", "conversation"),
}


@dataclass(frozen=True)
class Sequences:
    ids: np.ndarray
    in_reply: np.ndarray
    rows: np.ndarray
    """Each sequence has its start in `ids`, its number of inputs, and the number of its
    conversation."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        ids = np.asarray(np.memmap(folder / "ids.bin", "<u4", mode="r"))
        in_reply = np.asarray(np.memmap(folder / "in_reply.bin", bool, mode="r"))
        return cls(ids, in_reply, np.load(folder / "rows.npy"))

    @property
    def lengths(self) -> np.ndarray:
        return self.rows[:, 1]

    @property
    def conversations(self) -> np.ndarray:
        return self.rows[:, 2]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def of_conversations(self, numbers: np.ndarray) -> Self:
        return replace(self, rows=self.rows[np.isin(self.conversations, numbers)])

    def window(self, number: int) -> Window:
        start, length, _ = self.rows[number].tolist()
        return Window(self.ids, start, start + length, length, mask=self.in_reply)


def write_sequences(
    conversations: Iterable[Placed], template: ChatTemplate, context: int, folder: Path
) -> Metadata:
    """Write the files of `Sequences`, and return their count, with remarks on what did not fit."""
    rows, start, fitter = [], 0, _Fitter(template, context)
    with (folder / "ids.bin").open("wb") as ids, (folder / "in_reply.bin").open("wb") as in_reply:
        for batch in _batches(conversations):
            for number, tokens in fitter.fit(batch):
                ids.write(tokens.ids.astype("<u4").data)
                in_reply.write(tokens.in_reply.data)
                rows.append((start, len(tokens.ids) - 1, number))
                start += len(tokens.ids)
    np.save(folder / "rows.npy", np.array(rows, np.int64))
    return {"sequences": len(rows), "remarks": fitter.remarks()}


def whole_lengths(conversations: Iterable[Placed], template: ChatTemplate) -> np.ndarray:
    """Return the context that each conversation needs, of those that the template accepts."""
    lengths = []
    for batch in _batches(conversations):
        texts = template.render(conversation for _, conversation in batch)
        encoded = template.encode(text for text in texts if isinstance(text, str))
        lengths += [len(_to_last_reply(tokens).ids) - 1 for tokens in encoded]
    return np.array(lengths)


def endings(conversation: Conversation) -> Iterator[Conversation]:
    """Yield a conversation, and then ever less of it, without its oldest exchanges."""
    system = conversation[: conversation[0].role == "system"]
    return (system + conversation[start:] for start in exchange_starts(conversation))


def exchange_starts(conversation: Conversation) -> list[int]:
    """Return where each exchange begins: after the system turn, and at the turn after a reply."""
    pairs = enumerate(pairwise(turn.role for turn in conversation), 1)
    later = [number for number, roles in pairs if roles == ("assistant", "user")]
    return [int(conversation[0].role == "system"), *later]


class _Fitter:
    """This splits a long conversation between its exchanges, and cuts an exchange that is long."""

    def __init__(self, template: ChatTemplate, context: int) -> None:
        self._template, self._context = template, context
        self._counts = Counter[str]()
        self._first: dict[str, str] = {}
        self._totals = Counter[str]()
        self._longest = Counter[str]()

    def fit(self, batch: list[Placed]) -> Iterator[tuple[int, Tokens]]:
        numbered = enumerate(batch, self._totals["conversation"])
        waiting = [(place, number, whole) for number, (place, whole) in numbered]
        self._totals["conversation"] += len(batch)
        self._totals["exchange"] += sum(len(exchange_starts(whole)) for _, whole in batch)
        is_whole = True
        while waiting:
            texts = self._template.render(conversation for _, _, conversation in waiting)
            encoded = iter(self._template.encode(text for text in texts if isinstance(text, str)))
            current, waiting = waiting, []
            for (place, number, conversation), text in zip(current, texts, strict=True):
                if isinstance(text, InputError):
                    self._note("refused", f"{place}. {text}".rstrip("."))
                    continue
                tokens = _to_last_reply(next(encoded))
                parts = _split(conversation, math.ceil((len(tokens.ids) - 1) / self._context))
                if len(parts) > 1:
                    self._counts["split"] += is_whole
                    self._longest["split"] = max(self._longest["split"], len(tokens.ids) - 1)
                    waiting += [(place, number, part) for part in parts]
                    continue
                kept = _to_last_reply(Tokens(*(own[: self._context + 1] for own in tokens)))
                if len(kept.ids) < max(2, len(tokens.ids)):
                    self._note("cut" if len(kept.ids) else "dropped", place, len(tokens.ids) - 1)
                if len(kept.ids):
                    yield number, kept
            is_whole = False

    def remarks(self) -> list[tuple[str, int]]:
        """Return each remark with the context that would have made it needless, or else 0."""
        context = f"the context of {self._context:,} tokens"
        lines = []
        for kind, (line, unit) in _REMARKS.items():
            if count := self._counts[kind]:
                first = f"; the first is {self._first[kind]}" if kind in self._first else ""
                share = f"{count:,} of {counted(self._totals[unit], unit)}"
                lines.append((f"{line.format(share, context)}{first}.", self._longest[kind]))
        return lines

    def _note(self, kind: str, place: str, length: int = 0) -> None:
        self._counts[kind] += 1
        self._longest[kind] = max(self._longest[kind], length)
        self._first.setdefault(kind, place)


def _split(conversation: Conversation, parts: int) -> list[Conversation]:
    """Split a conversation into up to this many, each with the system turn."""
    starts = exchange_starts(conversation)
    edges = sorted({starts[len(starts) * part // parts] for part in range(parts)})
    system = conversation[: starts[0]]
    return [system + conversation[a:b] for a, b in pairwise([*edges, len(conversation)])]


def _to_last_reply(tokens: Tokens) -> Tokens:
    length = len(np.trim_zeros(tokens.in_reply, "b"))
    return Tokens(tokens.ids[:length], tokens.in_reply[:length])


def _batches(conversations: Iterable[Placed]) -> Iterator[list[Placed]]:
    batch, characters, messages = list[Placed](), 0, 0
    for place, conversation in conversations:
        batch.append((place, conversation))
        characters += sum(len(turn.content) for turn in conversation)
        messages += len(conversation)
        if characters >= _BATCH_CHARACTERS or messages >= _BATCH_MESSAGES:
            yield batch
            batch, characters, messages = [], 0, 0
    yield batch

"""Tokenize conversations into sequences that fit the context, and store them in the cache."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Self

import numpy as np

from lmp.data.cache import Metadata
from lmp.data.chat_template import ChatTemplate, Conversation, Tokens, in_batches
from lmp.data.readers.source import counted
from lmp.errors import InputError
from lmp.tasks.causal.scoring import Window
from lmp.tasks.chat.replies import Replies, to_last_reply

Placed = tuple[str, Conversation]
"""This is a conversation with its file and line."""
_Numbered = tuple[str, int, Conversation]

MOST_CHARACTERS_PER_TOKEN = 16
_MOST_MEASURED_TURNS, _MOST_COMPARED = 16, 20_000
_REMARKS = {
    "split": ("Split {} to fit {}", "conversation"),
    "cut": ("Cut short the reply of {}, to fit {}", "exchange"),
    "dropped": ("Dropped {} with no reply in {}", "exchange"),
    "refused": ("Dropped {} as unfit for the model", "conversation"),
    "reasoning": ("The model's chat template has no place for the reasoning of {}", "conversation"),
    "system": ("The model's chat template leaves out the system turn of {}", "conversation"),
    "tools": ("The model's chat template leaves out the tools of {}", "conversation"),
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

    def reply_copies(self) -> float:
        """Return how often an epoch has a reply after the same turns, as a tree's paths do."""
        tokens, distinct = 0, {}
        for start, length, _ in self.rows[:_MOST_COMPARED].tolist():
            in_reply = np.pad(self.in_reply[start : start + length + 1], 1)
            key, read = 0, start
            for first, end in (start + np.flatnonzero(np.diff(in_reply))).reshape(-1, 2).tolist():
                key, read = hash((key, self.ids[read:end].tobytes())), end
                tokens, distinct[key] = tokens + end - first, end - first
        return tokens / sum(distinct.values()) if distinct else 1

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
        for batch in in_batches(conversations, itemgetter(1)):
            for number, tokens in fitter.fit(batch):
                ids.write(tokens.ids.astype("<u4").data)
                in_reply.write(tokens.in_reply.data)
                rows.append((start, len(tokens.ids) - 1, number))
                start += len(tokens.ids)
    np.save(folder / "rows.npy", np.array(rows, np.int64))
    return {"sequences": len(rows), "remarks": fitter.remarks()}


def whole_lengths(conversations: Iterable[Placed], template: ChatTemplate) -> np.ndarray:
    """Return the context that each conversation needs, of those that the template accepts."""
    lengths, replies = [], Replies(template)
    for batch in in_batches((talk for _, talk in conversations), lambda talk: talk):
        short = [talk for talk in batch if len(talk) <= _MOST_MEASURED_TURNS]
        long = [talk for talk in batch if len(talk) > _MOST_MEASURED_TURNS]
        lengths += [own.length for own in replies.exact(short) if not isinstance(own, InputError)]
        lengths += [len(own.ids) - 1 for own in replies.whole(long) if isinstance(own, Tokens)]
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
        self._replies, self._context = Replies(template), context
        self._counts = Counter[str]()
        self._first: dict[str, str] = {}
        self._totals = Counter[str]()
        self._longest = Counter[str]()
        self._noted: set[tuple[str, int]] = set()

    def fit(self, batch: list[Placed]) -> Iterator[tuple[int, Tokens]]:
        numbered = enumerate(batch, self._totals["conversation"])
        waiting = [(place, number, whole) for number, (place, whole) in numbered]
        self._totals["conversation"] += len(batch)
        self._totals["exchange"] += sum(len(exchange_starts(whole)) for _, whole in batch)
        self._noted.clear()
        while waiting:
            current, waiting = waiting, []
            wholes = self._replies.whole([talk for _, _, talk in current])
            fitting = []
            for item, whole in zip(current, wholes, strict=True):
                if isinstance(whole, InputError):
                    self._note("refused", item, why=whole)
                elif parts := self._parts(item, len(whole.ids) - 1):
                    waiting += parts
                else:
                    fitting.append((item, whole))
            talks, known = [item[2] for item, _ in fitting], [whole for _, whole in fitting]
            for (item, _), own in zip(fitting, self._replies.exact(talks, known), strict=True):
                if isinstance(own, InputError):
                    self._note("refused", item, why=own)
                elif parts := self._parts(item, own.length):
                    waiting += parts
                else:
                    for kind in own.left_out:
                        self._note(kind, item)
                    yield from ((item[1], kept) for kept in self._cut(item, own.sequences))

    def _parts(self, item: _Numbered, length: int) -> list[_Numbered]:
        """Return the parts of a conversation that is too long, if it has any."""
        place, number, talk = item
        count = math.ceil(length / self._context)
        if talk[0].role == "system" and talk[0].size > MOST_CHARACTERS_PER_TOKEN * self._context:
            first = _split(talk, len(talk))[0]  # No part would have room for a reply.
            self._counts["dropped"] += len(exchange_starts(talk)) - 1
            return [] if first == talk else [(place, number, first)]
        if len(parts := _split(talk, count)) < 2:
            return []
        self._note("split", item, length)
        return [(place, number, own) for own in parts if any(t.is_learned_reply for t in own)]

    def _cut(self, item: _Numbered, sequences: list[Tokens]) -> Iterator[Tokens]:
        for ids, in_reply, _ in sequences:
            kept = to_last_reply(Tokens(ids[: self._context + 1], in_reply[: self._context + 1]))
            if len(kept.ids) < max(2, len(ids)):
                self._note("cut" if len(kept.ids) else "dropped", item, len(ids) - 1)
            if len(kept.ids):
                yield kept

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

    def _note(self, kind: str, item: _Numbered, length: int = 0, why: object = None) -> None:
        place, number, _ = item
        self._counts[kind] += _REMARKS[kind][1] == "exchange" or (kind, number) not in self._noted
        self._noted.add((kind, number))
        self._longest[kind] = max(self._longest[kind], length)
        if kind != "split":
            self._first.setdefault(kind, f"{place}. {why}".rstrip(".") if why else place)


def _split(conversation: Conversation, parts: int) -> list[Conversation]:
    """Split a conversation into up to this many, each with the system turn."""
    starts = exchange_starts(conversation)
    edges = sorted({starts[len(starts) * part // parts] for part in range(parts)})
    system, tools = conversation[: starts[0]], conversation[0].tools
    found = [system + conversation[a:b] for a, b in pairwise([*edges, len(conversation)])]
    return [(own[0]._replace(tools=tools), *own[1:]) for own in found]

"""Read conversations from tables. A row holds a list of messages, or a prompt and its reply."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from string import ascii_uppercase
from typing import Any

from lmp.data.chat_template import Conversation, Message
from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.files import FileSource
from lmp.data.readers.listing import TABLES
from lmp.data.readers.quiz import ANSWERS, Quiz, choice_columns
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import USUAL_NAMES, BadRow, Table, folded
from lmp.errors import InputError
from lmp.tasks.chat import messages
from lmp.tasks.chat.exports import in_export

Cells = dict[str, Any]
_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem")
_REPLIES = ("output", "completion", "answer", "response")
_SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction", "system_message")
_REASONING = (*messages.REASONING, "complex_cot", "cot", "chain_of_thought", "rationale")
_SPELLS_PARTS = re.compile(r"""\[?\{["'](text|parts|role)["']:""")
# Alpaca's `input` and Dolly's `context` hold the text that the instruction is about.
_ABOUT = ("input", "context", "passage")
_KNOWN = (*_LISTS, *_PROMPTS, "history", "tools", "functions", "chosen", "rejected", "text")
_MEDIA = ("images", "image", "audios", "audio", "videos", "video")
_RATINGS = ("label", "desirable", "thumbs_up")


def is_plain_text(source: FileSource) -> bool:
    """Say whether a source is running text: text files, or tables with only a text column."""
    file = next((file for file in source.files if file.format in TABLES), source.files[0])
    if file.format not in TABLES:
        if source.format_by_content(file) != "jsonl":
            return True
        file = replace(file, format="jsonl")
    if in_export(table := source.table(file, ReadStats())):
        return False
    columns = Columns(table, depth=1)
    with suppress(InputError):
        if len(called(columns.chosen.values(), USUAL_NAMES)) < len(columns.chosen):
            return False
    texts = [column for column in called(columns.first, USUAL_NAMES) if not _holds_lists(column)]
    return bool(texts) and not called(columns.first, (*_LISTS, *_REPLIES, "role", "chosen"))


def _holds_lists(column: Column) -> bool:
    return all(value.startswith(("[{", "{'")) for value in column.counts)


def conversations(table: Table) -> Iterator[tuple[str, Conversation]]:
    """Yield each conversation with its file and line. It ends with its last reply."""
    for number, turns in in_export(table) or _in_rows(table):
        try:
            yield table.place(number), checked(turns, table.stats)
        except BadRow as problem:
            table.reject(number, problem)


def _in_rows(table: Table) -> Iterator[tuple[int, list[Message]]]:
    if any(messages.is_messages((table.whole or {}).get(name)) for name in _LISTS):
        table.read = lambda *_: iter([(1, table.whole)])  # The file is one conversation.
    layout = Layout(table)
    for number, cells in rows(table):
        try:
            if layout.is_rated_bad(cells):
                table.stats.skipped["badly rated row"] += 1
            else:
                yield number, layout.turns(cells, layout.reply)
        except BadRow as problem:
            table.reject(number, problem)


def rows(table: Table) -> Iterator[tuple[int, Cells]]:
    for number, row in table.rows():
        if type(row) is not dict:
            table.reject(number, BadRow("is not a record with fields"))
        elif any(str(value or "").strip() for value in row.values()):
            yield number, messages.fields_of(row)
        else:
            table.stats.skipped["empty row"] += 1


class Layout:
    """The `first` column holds messages or a prompt, and any `reply` column what follows."""

    def __init__(self, table: Table, replies: tuple[str, ...] = _REPLIES) -> None:
        self.columns = columns = Columns(table, depth=1)
        self._stats, named_reply = table.stats, table.settings.pair_field
        found = [called(columns.first, names) for names in (_LISTS, _PROMPTS, ["input"])]
        found += [[*filter(_holds_lists, called(columns.first, ["contents"]))]]
        found += [called(columns.first, ["chosen"])]
        if named_reply:  # The list may be the whole conversation, and the prompt its start.
            found.insert(2, found.pop(0))
        is_message = all(called(columns.first, n) for n in (messages.SPEAKERS, messages.CONTENTS))
        if is_message and not (table.settings.field or any(found)):
            raise InputError(
                f"{table.name} is read as one message in each row, and not one conversation. Write "
                'each conversation on a line of a .jsonl file, as {"messages": [...]}.'
            )
        first = columns.choose("field", "messages or prompts", found)
        self.first, self.reply, self._quiz = folded(first.name), None, None
        choices = choice_columns(columns)
        names = [replies, ["chosen"], ["solution"], ANSWERS if choices else ()]
        found = [called(columns.first, own) for own in names]
        is_whole = self.first in (*_LISTS, "chosen") or (_holds_lists(first) and not any(found))
        if named_reply or not is_whole:
            reply = columns.choose("pair_field", "replies", found)
            self.reply = folded(reply.name)
            if choices and not reply.is_prose:
                self._quiz = Quiz(columns, choices, reply)

        # One reply may well begin with its prompt's words.
        first_rows = map(messages.fields_of, islice(table.preview(), 20))
        self._repeats_prompts = all(
            str(own.get(side)).startswith(str(own.get(self.first)))
            for own in first_rows
            for side in ("chosen", "rejected")
        )
        labels = called(columns.first, _RATINGS)
        self._has_ratings = all({*own.counts} <= {"0", "1", "0.0", "1.0"} for own in labels)
        # ShareGPT's reasoning is in its turns. A column beside them may be a rater's.
        self._reasoning = _REASONING if self.reply else messages.REASONING
        known = {self.first, self.reply, *(folded(own.name) for own in choices if self._quiz)}
        known |= {*_SYSTEM, *self._reasoning, *_REPLIES, *_KNOWN, *(_ABOUT if self.reply else ())}
        for own in columns.first:
            if own.is_prose and len(own.counts) > 1 and folded(own.name) not in known:
                table.stats.warnings.append(f'The column "{own.name}" of {table.name} is not read.')

    def is_rated_bad(self, cells: Cells) -> bool:
        """A label of 0 is a rating only if the others are 1, and so no classes."""
        ratings = (cells.get(name) for name in _RATINGS if name not in (self.first, self.reply))
        return any(
            messages.is_false(own) and (self._has_ratings or "0" not in str(own)) for own in ratings
        )

    def turns(self, cells: Cells, reply: str | None) -> list[Message]:
        stats = self._stats
        if medium := next((name for name in _MEDIA if parsed(cells.get(name))), None):
            raise BadRow(f'has "{medium}", which a model of text cannot take in')
        if (found := messages.in_cell(cells.get(self.first), stats)) is None and reply is None:
            raise BadRow(f'has no list of messages in "{self.first}"')
        if found is None:
            texts = [self._text(cells, name) for name in _ABOUT]
            prompt = messages.as_text(cells.get(self.first), stats, self.first)
            found = [Message("user", "\n\n".join(filter(None, (prompt, *texts))))]
        if reply:
            found = messages.history(cells.get("history"), stats) + found
        elif found[-1].role == "user":  # Some sets keep the last reply in a column of its own.
            reply = next(filter(cells.get, (*_REPLIES, "chosen")), None)
        if reply and reply != self.first:
            found = self._answered(found, cells, reply)
        if found[0].role != "system":
            found.insert(0, Message("system", self._text(cells, *_SYSTEM)))
        if reasoning := self._text(cells, *self._reasoning):
            found[-1] = found[-1]._replace(reasoning=found[-1].reasoning or reasoning)
        tools = messages.tools(cells.get("tools") or cells.get("functions"))
        found[-1] = found[-1]._replace(tools=tools or max(turn.tools for turn in found))
        return found

    def _answered(self, prompt: list[Message], cells: Cells, name: str) -> list[Message]:
        """Add the reply, whose cell may repeat the prompt."""
        *earlier, last = prompt
        if self._quiz:
            choices = self._quiz.choices(cells)
            listed = (f"{n}. {text}" for n, text in zip(ascii_uppercase, choices, strict=False))
            asked = last._replace(content="\n".join([last.content, *listed]))
            return [*earlier, asked, Message("assistant", choices[self._quiz.answer(cells)])]
        if (reply := messages.in_cell(cells.get(name), self._stats)) is None:
            text = messages.as_text(cells.get(name), self._stats, name)
            if self._repeats_prompts and name in ("chosen", "rejected"):
                text = text.removeprefix(last.content).lstrip()
            reply = [Message("assistant", text)]
        if reply[0].role == "assistant":
            is_answered = last.role == "assistant" and name in ("chosen", "rejected")
            return (earlier if is_answered else prompt) + reply
        question = next((turn for turn in prompt[::-1] if turn.role == "user"), last)
        if not any(question.content.strip() in turn.content for turn in reply):
            return prompt + reply
        return prompt[: prompt[0].role == "system" != reply[0].role] + reply

    def _text(self, cells: Cells, *names: str) -> str:
        for name in names:
            value = cells.get(name)
            if name in _SYSTEM and _SPELLS_PARTS.match(str(value)):
                value = parsed(value)
            is_free = name not in (self.first, self.reply) and type(value) is not bool
            if is_free and (text := messages.joined(value, self._stats)).strip():
                return text
        return ""


def checked(turns: list[Message], stats: ReadStats) -> Conversation:
    """Return the turns up to the last reply that is learned, with the tools on the first."""
    tools = max((turn.tools for turn in turns), default="")
    turns = [t._replace(tools="") for t in turns if t.role != "system" or t.content.strip()]
    if empty := next((t for t in turns if not (t.content.strip() or t.tool_calls)), None):
        raise BadRow(f"has an empty turn of the {empty.role}")
    count = len(turns)
    while turns and not turns[-1].is_learned_reply:
        turns.pop()
    if not any(turn.role == "user" for turn in turns):
        raise BadRow("has no reply of the assistant to a turn of the user")
    stats.skipped["last turn without a reply to learn"] += count - len(turns)
    return (turns[0]._replace(tools=tools), *turns[1:])

"""Read conversations from tables. A row holds a list of messages, or a prompt and its reply."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lmp.data.chat_template import Conversation, Message
from lmp.data.readers.columns import Column, Columns, called
from lmp.data.readers.files import FileSource
from lmp.data.readers.listing import TABLES
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import USUAL_NAMES, BadRow, Table, folded
from lmp.errors import InputError
from lmp.tasks.finetune.data import parsed

_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query")
_REPLIES = ("output", "completion", "answer", "response")
_SPEAKERS, _CONTENTS = ("role", "from"), ("content", "value", "text", "parts")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}


def is_plain_text(source: FileSource) -> bool:
    """Say whether a source is running text: text files, or tables with only a text column."""
    file = next((file for file in source.files if file.format in TABLES), source.files[0])
    if file.format not in TABLES:
        if source.format_by_content(file) != "jsonl":
            return True
        file = replace(file, format="jsonl")
    columns = Columns(source.table(file, ReadStats()), depth=1)
    with suppress(InputError):
        if len(called(columns.chosen.values(), USUAL_NAMES)) < len(columns.chosen):
            return False
    texts = [column for column in called(columns.first, USUAL_NAMES) if not _holds_lists(column)]
    return bool(texts) and not called(columns.first, (*_LISTS, *_REPLIES, "role"))


def _holds_lists(column: Column) -> bool:
    return all(value.startswith(("[{", "{'")) for value in column.counts)


def conversations(table: Table) -> Iterator[tuple[str, Conversation]]:
    """Yield each conversation with its file and line. It ends with its last reply."""
    columns = Columns(table, depth=1)
    names = [() if table.settings.pair_field else _LISTS, _PROMPTS, ["input"]]
    has_names = table.settings.field or any(called(columns.first, own) for own in names)
    if not has_names and called(columns.first, _SPEAKERS) and called(columns.first, _CONTENTS):
        raise InputError(
            f"{table.name} is read as one message in each row, and not one conversation. Write "
            'each conversation on a line of a .jsonl file, as {"messages": [...]}.'
        )
    first = columns.choose(
        "field", "messages or prompts", (called(columns.first, n) for n in names)
    )
    reply, key = None, folded(first.name)
    replies = called(columns.first, _REPLIES)
    if table.settings.pair_field or (key not in _LISTS and (replies or not _holds_lists(first))):
        reply = folded(columns.choose("pair_field", "replies", [replies]).name)
    for number, row in table.rows():
        try:
            if type(row) is not dict:
                raise BadRow("is not a record with fields")
            if not any(str(value or "").strip() for value in row.values()):
                table.stats.skipped["empty row"] += 1
                continue
            cells = {folded(name): value for name, value in row.items()}
            turns = _turns(cells, key, reply, table.stats)
            yield table.place(number), _checked(turns)
        except BadRow as problem:
            table.reject(number, problem)


def _turns(cells: dict[str, Any], first: str, reply: str | None, stats: ReadStats) -> list[Message]:
    def text(*names: str) -> str:
        texts = (Column((name,)).text(cells, stats) for name in names if name not in (first, reply))
        return next(filter(str.strip, texts), "")

    def turns(name: str, role: str) -> list[Message]:
        value = parsed(cell := cells.get(name))
        if _is_messages(value) and (value is cell or _spells_messages(value)):
            return _messages(value, stats)
        return [Message(role, Column((name,)).text(cells, stats))]

    if reply is None:
        if not _is_messages(value := parsed(cells.get(first))):
            raise BadRow(f'has no list of messages in "{first}"')
        found = _messages(value, stats)
        # Some sets keep the last reply in a column of its own.
        if found[-1].role == "user" and (name := next(filter(cells.get, _REPLIES), None)):
            found += turns(name, "assistant")
    else:
        *earlier, prompt = turns(first, "user")
        # Alpaca's `input` and Dolly's `context` hold the text that the instruction is about.
        about = "\n\n".join(filter(None, (prompt.content, text("input"), text("context"))))
        history = _history(parsed(cells.get("history")), stats)
        found = [*history, *earlier, Message(prompt.role, about), *turns(reply, "assistant")]
    if found[0].role != "system":
        found.insert(0, Message("system", text("system", "system_prompt")))
    return found


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool({*_SPEAKERS} & {*map(folded, map(str, first))})


def _spells_messages(value: Any) -> bool:
    """Tell the messages in a CSV file's cell from a prompt or a reply that is itself JSON."""
    first = value[0] if isinstance(value, list) else value
    fields = {folded(str(key)): own for key, own in first.items()}
    speaker = fields.get("role") or fields.get("from")
    if isinstance(value, dict):
        speaker = speaker[0] if isinstance(speaker, list) and speaker else None
    return folded(str(speaker)) in _ROLES and bool(fields.keys() & _CONTENTS)


def _messages(value: Any, stats: ReadStats) -> list[Message]:
    if isinstance(value, dict):  # Older versions of `datasets` store a list for each key.
        lists = [own if isinstance(own, list) else [own] for own in value.values()]
        value = [dict(zip(value, own, strict=True)) for own in zip(*lists, strict=False)]
    if not value:
        raise BadRow("has no messages")
    return [_message(item, stats) for item in value]


def _message(item: Any, stats: ReadStats) -> Message:
    fields = {folded(str(key)): value for key, value in item.items()} if type(item) is dict else {}
    speaker = fields.get("role") or fields.get("from")
    if (role := _ROLES.get(folded(str(speaker)))) is None:
        raise BadRow(f"has a turn with the role {speaker!r:.40}, not system, user or assistant")
    if fields.get("tool_calls") or fields.get("function_call") or fields.get("weight") == 0:
        raise BadRow("has a tool call or a turn of weight 0, which are not supported")
    content = next((own for own in map(fields.get, _CONTENTS) if own is not None), "")
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and part.get("type", "text") == "text":
            part = part.get("text")
        texts.append(Column(("content",)).text({"content": part}, stats))
    return Message(role, "".join(texts))


def _history(value: Any, stats: ReadStats) -> list[Message]:
    """Return Alpaca's earlier turns, which are pairs of a prompt and its reply."""
    if _is_messages(value):
        return _messages(value, stats)
    if not value or value != value:  # pandas writes NaN for what is missing.
        return []
    if not (isinstance(value, list) and all(type(x) is list and len(x) == 2 for x in value)):
        raise BadRow('has a "history" that is not a list of [prompt, reply] pairs')
    return [
        _message({"role": role, "content": text}, stats)
        for pair in value
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _checked(turns: list[Message]) -> Conversation:
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip()]
    if empty := next((turn for turn in turns if not turn.content.strip()), None):
        raise BadRow(f"has an empty turn of the {empty.role}")
    while turns and turns[-1].role != "assistant":
        turns.pop()
    if not any(turn.role == "user" for turn in turns):
        raise BadRow("has no reply of the assistant to a turn of the user")
    return tuple(turns)

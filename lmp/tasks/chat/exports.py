"""Read conversations from the exports of ChatGPT, Telegram and Open Assistant."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from lmp.data.chat_template import Message
from lmp.data.readers.secrets import row_without_keys
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import BadRow, Table
from lmp.errors import InputError
from lmp.tasks.chat.messages import as_text, is_false

Numbered = Iterator[tuple[int, list[Message]]]
# After a silence of this many seconds, a chat in Telegram is a new conversation.
_PAUSE = 6 * 3600


def in_export(table: Table) -> Numbered | None:
    """Return the conversations if the table is one of these exports."""
    match table.whole:
        case {"type": str(), "messages": [{"date": _, "type": _}, *_]}:
            return _telegram(table, [table.whole])
        case {"chats": {"list": list(chats)}}:
            return _telegram(table, chats)
    match next(table.preview(), None):
        case {"mapping": dict(), "current_node": _}:
            return _each(table, table.rows(), _chatgpt)
        case {"message_tree_id": _, "prompt": {"replies": _}}:
            return _each(table, ((n, row.get("prompt")) for n, row in table.rows()), _branches)
        case {"message_id": _, "parent_id": _, "role": _, "text": _}:
            return _each(table, _trees(table), _branches)
    return None


def _each(table: Table, rows: Iterable[tuple[int, Any]], read: Any) -> Numbered:
    for number, row in rows:
        try:
            yield from [(number, turns) for turns in read(row, table.stats)]
        except (BadRow, LookupError, TypeError, AttributeError, RecursionError) as problem:
            table.reject(number, BadRow(f"is not laid out as the others are ({problem})"))


def _merged(turns: Iterable[Message]) -> list[Message]:
    """Join the messages that one side sends in a row."""
    merged = []
    for role, own in groupby(turns, lambda turn: turn.role):
        texts, thoughts = zip(*((turn.content, turn.reasoning) for turn in own), strict=True)
        text, reasoning = ("\n".join(filter(None, parts)) for parts in (texts, thoughts))
        merged.append(Message(role, text, reasoning))
    return merged


def _chatgpt(row: dict[str, Any], stats: ReadStats) -> Iterator[list[Message]]:
    """Follow the branch that was last shown. The others were edited or generated again."""
    nodes, key, shown = dict(row["mapping"]), row["current_node"], []
    while node := nodes.pop(key, None):
        shown.append(node.get("message"))
        key = node.get("parent")
    stats.skipped["replaced message"] += sum(bool(own.get("message")) for own in nodes.values())
    turns = []
    for own in filter(None, reversed(shown)):
        role, content = own["author"]["role"], own["content"]
        is_said = role != "tool" and own.get("recipient") in (None, "all")
        if thoughts := content.get("thoughts"):
            turns.append(Message(role, "", "\n".join(one["content"] for one in thoughts)))
        elif is_said and "parts" in content:
            texts = [as_text(part, stats) for part in content["parts"] if isinstance(part, str)]
            stats.skipped["attachment"] += len(content["parts"]) - len(texts)
            turns += [Message(role, "\n".join(texts))] * any(texts)
        else:
            stats.skipped["hidden or tool message"] += 1
    yield _merged(turns)


def _trees(table: Table) -> Iterator[tuple[int, Any]]:
    replies, roots = defaultdict[Any, list[Any]](list), []
    for number, row in table.rows():
        node = row | {"replies": replies[row.get("message_id")]}
        if isinstance(parent := row.get("parent_id"), str) and parent:
            replies[parent].append(node)
        else:
            roots.append((number, node))
    return iter(roots)


def _branches(prompt: dict[str, Any], stats: ReadStats) -> Iterator[list[Message]]:
    """Take the best reply to each prompt, and every prompt after it. A reply is learned once."""
    replies = [own for own in prompt.get("replies") or () if _is_kept(own)]
    stats.skipped["outranked or deleted answer"] += len(prompt.get("replies") or ()) - bool(replies)
    if not replies:
        stats.skipped["unanswered prompt"] += 1
        return
    best = min(replies, key=lambda own: float(own.get("rank") or 0))
    asked, text = Message("user", as_text(prompt["text"], stats)), as_text(best["text"], stats)
    further = filter(_is_kept, best.get("replies") or ())
    endings = [turns for own in further for turns in _branches(own, stats)]
    for number, ending in enumerate(endings or [[]]):
        yield [asked, Message("assistant", text, learned=not number), *ending]


def _is_kept(node: dict[str, Any]) -> bool:
    return is_false(node.get("deleted") or False) and not is_false(node.get("review_result"))


def _telegram(table: Table, chats: list[Any]) -> Numbered:
    """The one who exported a chat is the user, unless data.pair_field names who replies."""
    stats, named, number = table.stats, table.settings.pair_field, 0
    if not table.settings.keep_secrets:
        chats = row_without_keys(chats, partial(stats.count_key, table.name))
    senders = sorted({own.get("from") for chat in chats for own in chat["messages"]} - {None})
    has_partner = any(chat.get("type") in ("personal_chat", "bot_chat") for chat in chats)
    if named not in senders and (named or not has_partner):
        raise InputError(
            f"{table.name} has messages from {', '.join(senders[:20])}. Say whose are the replies, "
            "with --set data.pair_field=NAME."
        )
    stats.used.add("pair_field")
    for chat in chats:
        talks, latest = list[tuple[int, list[Message]]](), -_PAUSE - 1
        for own in chat["messages"]:
            number += 1
            parts = own.get("text") if isinstance(own.get("text"), list) else [own.get("text")]
            text = "".join(as_text(p["text"] if type(p) is dict else p, stats) for p in parts)
            if own.get("type") != "message" or not text.strip():
                stats.skipped["message without text"] += 1
                continue
            if (sent := int(own.get("date_unixtime", 0))) - latest > _PAUSE:
                talks.append((number, []))
            is_partner = own.get("from_id") == f"user{chat.get('id')}"
            replies = own.get("from") == named if named else is_partner
            talks[-1][1].append(Message("assistant" if replies else "user", text))
            latest = sent
        for first, talk in talks:
            turns = _merged(talk)
            opening = int(turns[0].role == "assistant")
            stats.skipped["unprompted message"] += opening
            if turns[opening + 1 :]:
                yield first, turns[opening:]
            else:
                stats.skipped["unanswered message"] += len(turns) - opening

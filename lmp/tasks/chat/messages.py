"""Read the messages of every usual layout as `Message`. What is not read is counted."""

import json
import re
from typing import Any

from lmp.data.chat_template import Message
from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import BadRow, folded

SPEAKERS, CONTENTS = ("role", "from"), ("content", "value", "text", "parts")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
_CALLS = ("tool_calls", "function_call")
_LEARNED = ("loss", "weight", "loss_weight", "train", "train_on_turn", "training")
_ABOUT = re.compile(
    r"(.*_)?(id|uuid|type|time|timestamp|date|created|at|model|lang|language|index|tokens)"
    r"|finish_reason|stop_reason|status"
)
_READ = {*SPEAKERS, *CONTENTS, *REASONING, *_CALLS, *_LEARNED, "tools", "refusal"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_IN_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")


def fields_of(item: Any) -> dict[str, Any]:
    return {folded(str(key)): own for key, own in item.items()} if type(item) is dict else {}


def is_false(value: Any) -> bool:
    return str(value).strip().casefold() in ("false", "0", "0.0")


def as_text(value: Any, stats: ReadStats, name: str = "content") -> str:
    return Column((name,)).text({name: value}, stats)


def in_cell(cell: Any, stats: ReadStats) -> list[Message] | None:
    """Return the messages that a cell holds or spells, or None if it is one text."""
    value = parsed(cell)
    if is_messages(value) and (value is cell or _spells_messages(value)):
        return _messages(value, stats)
    if isinstance(cell, str) and cell.lstrip().startswith("Human:") and "\n\nAssistant:" in cell:
        _, *parts = _IN_TRANSCRIPT.split(as_text(f"\n\n{cell.lstrip()}", stats))
        turns = zip(parts[::2], parts[1::2], strict=True)
        found = [Message(_ROLES[speaker.lower()], text.strip()) for speaker, text in turns]
        return found if found[-1].content else found[:-1]
    return None


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return not fields_of(first).keys().isdisjoint(SPEAKERS)


def _spells_messages(value: Any) -> bool:
    """Tell the messages in a CSV file's cell from a prompt or a reply that is itself JSON."""
    fields = fields_of(value[0] if isinstance(value, list) else value)
    speaker = fields.get("role") or fields.get("from")
    if isinstance(value, dict) and isinstance(speaker, list):
        speaker = speaker[0] if speaker else None
    elif isinstance(value, dict) and (len(value) > 2 or _ROLES.get(str(speaker)) != "assistant"):
        return False
    return folded(str(speaker)) in _ROLES and bool(fields.keys() & CONTENTS)


def _messages(value: Any, stats: ReadStats) -> list[Message]:
    if isinstance(value, dict) and any(type(value.get(key)) is list for key in SPEAKERS):
        # Older versions of `datasets` store a list for each key.
        lists = [own if isinstance(own, list) else [own] for own in value.values()]
        value = [dict(zip(value, own, strict=True)) for own in zip(*lists, strict=False)]
    if not value:
        raise BadRow("has no messages")
    return [message(item, stats) for item in _listed(value)]


def message(item: Any, stats: ReadStats) -> Message:
    given = fields_of(item).items()
    fields = {key: value for key, value in given if value not in (None, "", [], {})}
    speaker = folded(str(fields.get("role") or fields.get("from")))
    if (role := _ROLES.get(speaker)) is None:
        raise BadRow(f"has a turn with the role {speaker!r:.40}, not system, user or assistant")
    for key in sorted(fields.keys() - _READ):
        if not (_ABOUT.fullmatch(key) or (role, key) == ("tool", "name")):
            stats.skipped[f'unread "{key[:30]}" value'] += 1
    content = next((fields[key] for key in (*CONTENTS, "refusal") if key in fields), "")
    calls = [call for key in _CALLS if key in fields for call in _listed(parsed(fields[key]))]
    if speaker == "function_call":
        content, calls = "", _listed(parsed(content))
    texts: list[str] = []
    thoughts = [as_text(fields[key], stats) for key in REASONING if key in fields][:1]
    for part in _listed(content):
        match part:
            case {"thought": True, "text": thought} | {"type": "thinking", "thinking": thought}:
                thoughts.append(as_text(thought, stats))
            case {"type": "reasoning", "value": thought} | {"type": "reasoning", "text": thought}:
                thoughts.append(as_text(thought, stats))
            case {"type": "tool_call", "value": call}:
                calls.append(parsed(call))
            case {"reasoningContent": {"reasoningText": {"text": thought}}}:
                thoughts.append(as_text(thought, stats))
            case {"functionCall": dict(call)} | {"toolUse": dict(call)}:
                calls.append(call)
            case {"type": "tool_use"}:
                calls.append(part)
            case {"functionResponse": {"response": result}}:
                role, texts = "tool", [*texts, json.dumps(result, ensure_ascii=False)]
            case {"type": "tool_result", "content": result} | {"toolResult": {"content": result}}:
                role, texts = "tool", [*texts, joined(result, stats)]
            case _:
                texts.append(joined(part, stats))
    return Message(
        role,
        "\n".join(filter(None, texts)),
        "\n".join(thoughts),
        json.dumps([*map(_call, calls)], ensure_ascii=False) if calls else "",
        role != "assistant" or not any(is_false(fields.get(key)) for key in _LEARNED),
        tools(fields.get("tools")),
    )


def joined(content: Any, stats: ReadStats) -> str:
    """Return a text, or that of a list of parts. A picture or a sound makes the row bad."""
    match content:
        case list(parts) | {"parts": list(parts)}:
            return "\n".join(joined(part, stats) for part in parts)
        case {"text": str(text)} | {"type": "text", "value": str(text)}:
            return as_text(text, stats)
    return as_text(content, stats)


def _call(call: Any) -> dict[str, Any]:
    """Return a call as transformers' templates take it, with its arguments as an object."""
    outer = fields_of(call)
    function = fields_of(outer.get("function")) or outer
    if not isinstance(function.get("name"), str):
        raise BadRow("has a tool call without a name")
    arguments = function.get("arguments") or function.get("args") or function.get("input") or {}
    own = {"name": function["name"], "arguments": parsed(arguments)}
    return {"type": "function", "function": own}


def tools(cell: Any) -> str:
    """Return the descriptions of the tools as JSON, in the form that transformers takes."""
    if not (value := parsed(cell)) or value != value:  # pandas writes NaN for what is missing.
        return ""
    found = [
        one for own in _listed(value) for one in fields_of(own).get("functiondeclarations", [own])
    ]
    if not all(isinstance(tool, dict) for tool in found):
        raise BadRow('has "tools" that are not a list of JSON objects')
    wrapped = [own if "function" in own else {"type": "function", "function": own} for own in found]
    return json.dumps(wrapped, ensure_ascii=False)


def history(cell: Any, stats: ReadStats) -> list[Message]:
    """Return Alpaca's earlier turns, which are pairs of a prompt and its reply."""
    if (found := in_cell(cell, stats)) is not None:
        return found
    if not (value := parsed(cell)) or value != value:
        return []
    if not (isinstance(value, list) and all(type(x) is list and len(x) == 2 for x in value)):
        raise BadRow('has a "history" that is not a list of [prompt, reply] pairs')
    return [
        Message(role, joined(text, stats))
        for pair in value
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

"""Turn conversations into ids with a chat template, as transformers' `apply_chat_template` does.

Unlike there, only the template can write a special token. Where a message spells one, the name is
hidden while the template runs, and is then encoded as plain text.
"""

import copy
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from functools import cache, cached_property, partial
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lmp.child import Child, Failed
from lmp.data import jinja
from lmp.data.tokenizers.base import CONTROL, BatchEncoder, Tokenizer
from lmp.data.tokenizers.imported import ImportedTokenizer, stages
from lmp.errors import InputError

DEFAULT = (
    "{{ bos_token }}{% for message in messages %}{% if message['role'] == 'assistant' %}"
    "{{ 'Assistant:\\n' }}{% generation %}{{ message['content'] + eos_token }}{% endgeneration %}"
    "{% else %}{{ message['role'] | capitalize }}{{ ':\\n' + message['content'] + eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
"""A model without a template gets this one. It needs no new tokens: the roles are words, and each
turn ends with the end token, which the model knows already and which no text can spell."""
FIXED_DATE = date(2025, 1, 1)
"""A template that tells the date is given this one, wherever a result must be reproducible."""

_SECONDS, _BYTES = 30, 2**30
_BATCH_CHARACTERS, _BATCH_MESSAGES = 4_000_000, 20_000
Item = TypeVar("Item")
# Unicode reserves these for a program's own use.
_HIDDEN, _REPLY = "\ufdd0", "\ufdd1"


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    tool_calls: str = ""
    learned: bool = True
    """If false, a reply is only context."""
    tools: str = ""
    """The first turn describes the tools. These and `tool_calls` are lists, as JSON."""

    @property
    def is_learned_reply(self) -> bool:
        return self.role == "assistant" and self.learned

    @property
    def is_plain(self) -> bool:
        return self == Message(self.role, self.content)

    @property
    def size(self) -> int:
        return sum(map(len, (self.content, self.reasoning, self.tool_calls, self.tools)))

    def stored(self) -> tuple[Any, ...]:
        """Stored runs know their data by a hash of these."""
        return self[:2] if self.is_plain else self


Conversation = tuple[Message, ...]


class Tokens(NamedTuple):
    ids: np.ndarray
    in_reply: np.ndarray
    """This is true for the tokens of the assistant's text, and for the one that ends each reply."""
    is_exact: bool = True
    """If false, a token holds both the end of a prompt and the start of its reply."""


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, today: date = FIXED_DATE) -> None:
        self.source, self._today = source, today
        added = _added_tokens(tokenizer)
        names = {token["id"]: token["content"] for token in added}
        self.bos, self.eos = names.get(tokenizer.start_id, ""), names.get(tokenizer.end_id, "")
        # Some models do not mark their role tokens as special. The assistant may write those.
        special = [token for token in added if token["special"]]
        marks = [t for t in added if t["special"] or (t["content"].strip() or "\0") in source]
        self._ids = {token["content"].strip(): token["id"] for token in marks}
        self._hideable = [_HIDDEN, _REPLY, *self._ids]
        self._hidden_in_replies, self._hidden = (
            _any_of([_HIDDEN, _REPLY, *(re.escape(t["content"].strip()) for t in tokens)])
            for tokens in (special, marks)
        )
        self._marks = _any_of(map(_pattern, marks))
        self._text_tokenizer = _for_text(tokenizer, marks)
        self._lacks_space = self._text_tokenizer.adds_space != tokenizer.adds_space
        self.opening, self.reply_end_id = self._find_replies()
        self.tokenizer = copy.copy(tokenizer)
        """This is the model's tokenizer, with the token that ends a reply among its end tokens."""
        others = [token for token in tokenizer.other_end_ids if token != self.reply_end_id]
        self.tokenizer.other_end_ids = [*others, *{self.reply_end_id} - {tokenizer.end_id}]

    def render(
        self, conversations: Iterable[Conversation], *, prompting: bool = False
    ) -> list[str | InputError]:
        """Return each conversation's text, or why the template refuses it.

        With `prompting`, the text ends where the assistant's next reply begins.
        """
        variables: dict[str, Any] = {"bos_token": self.bos, "eos_token": self.eos}
        variables["add_generation_prompt"] = prompting
        renderer, results = _renderer(os.getpid(), threading.get_ident()), []
        for batch in in_batches(conversations, lambda conversation: conversation):
            hidden = [_with_call_ids([*map(self._hide, messages)]) for messages in batch]
            try:
                results += renderer.call(jinja.render, self.source, hidden, variables, self._today)
            except Failed as error:
                limits = f"{_SECONDS} seconds or {_BYTES // 2**30} GB of memory"
                raise _failure(f"was stopped, since it takes more than {limits}") from error
        return [text if type(text) is str else _failure(f"fails: {text}") for text in results]

    def texts(self, conversations: Iterable[Conversation], *, prompting: bool = False) -> list[str]:
        """Return what `render` does, but raise if the template refuses a conversation."""
        texts = self.render(conversations, prompting=prompting)
        for text in texts:
            if isinstance(text, InputError):
                raise text
        return [*map(str, texts)]

    def prompt(self) -> str:
        """Return the text of a sample conversation, up to where its first reply begins."""
        return self.texts([(Message("user", "Hello"),)], prompting=True)[0]

    def encode(self, texts: Iterable[str], at_start: bool = True) -> list[Tokens]:
        """Encode rendered conversations or, unless `at_start`, later parts of them."""
        opening = re.compile(f"(?<={re.escape(self.opening)})")
        # Each of these alternates between a text and the name of a special token.
        splits: list[list[Any]] = [self._marks.split(opening.sub(_REPLY, text)) for text in texts]
        for parts in splits:
            if at_start and self._lacks_space and parts[0][:1] not in " ":
                parts[0] = f" {parts[0]}"
            parts[::2] = map(self._reveal, parts[::2])
        plain = [before + reply for parts in splits for before, _, reply in parts[::2]]
        found = self._encode_batch([text for text in plain if text] or [" "])
        encoded, results = iter(np.split(found.ids, found.ends[:-1])), []
        for parts in splits:
            ids, in_reply, replying, is_exact = list[int](), list[bool](), False, True
            for (before, opens, reply), name in zip(parts[::2], [*parts[1::2], ""], strict=True):
                own = next(encoded).tolist() if before or reply else []
                first = len(own)
                if opens:
                    first, is_apart = self._count_before(before, reply, own)
                    is_exact &= is_apart
                in_reply += [replying] * first + [True] * (len(own) - first)
                ids += own
                replying |= bool(opens)
                if name:
                    ids.append(self._ids[name.strip()])
                    in_reply.append(replying)
                    replying = replying and ids[-1] != self.reply_end_id
            results.append(Tokens(np.array(ids, np.uint32), np.array(in_reply, bool), is_exact))
        return results

    def _find_replies(self) -> tuple[str, int]:
        """Return the text that opens every reply, and the id that ends one."""
        turns = [Message("user", "QQ1"), Message("assistant", "AA1")]
        turns += [Message("user", "QQ2"), Message("assistant", "AA2")]
        prompt, whole = self.texts([(*turns[:1],), (*turns,)], prompting=True)
        between = re.findall("QQ[12](.*?)AA[12]", whole, re.DOTALL)
        opening = commonprefix([prompt.partition("QQ1")[2], *between])  # noqa: RUF071
        end = self._marks.match(whole.partition("AA1")[2].lstrip())
        if not (opening and end):
            raise _failure("does not open each reply, and end it with a special token")
        return opening, self._ids[end[0].strip()]

    def is_mark(self, token: int) -> bool:
        return token in self._ids.values()

    def _hide(self, message: Message) -> dict[str, Any]:
        hide = partial(self.hidden, role=message.role)
        fields: dict[str, Any] = {"role": message.role, "content": hide(message.content)}
        if message.reasoning:  # Templates differ in its name.
            fields |= dict.fromkeys(("reasoning_content", "thinking"), hide(message.reasoning))
        for name in ("tool_calls", "tools"):
            if text := getattr(message, name):
                fields[name] = json.loads(self.hidden(text, "tool"))
        return fields

    def hidden(self, text: str, role: str) -> str:
        """Return a message's text as the template is given it."""
        if broken := re.search("[\ud800-\udfff]", text):
            raise InputError(f"The text is not valid UTF-8 at character {broken.start()}.")
        names = self._hidden_in_replies if role == "assistant" else self._hidden
        return names.sub(lambda name: f"{_HIDDEN}{self._hideable.index(name[0])};", text)

    def _reveal(self, text: str) -> list[str]:
        """Restore the hidden names, and partition the text where a reply opens."""
        return [
            re.sub(f"{_HIDDEN}([0-9]+);", lambda number: self._hideable[int(number[1])], part)
            for part in text.partition(_REPLY)
        ]

    def _count_before(self, before: str, reply: str, ids: list[int]) -> tuple[int, bool]:
        """Return how many of the `ids` of `before + reply` hold nothing of the reply, and whether
        those are the ids of `before` alone."""
        alone = self._text_tokenizer.encode(before)
        if ids[: len(alone)] == alone:
            return len(alone), True
        _, spans = self._text_tokenizer.encode_with_spans(before + reply)
        return sum(end <= len(before) for _, end in spans), False

    @cached_property
    def _encode_batch(self) -> BatchEncoder:
        return self._text_tokenizer.batch_encoder()


def in_batches(
    items: Iterable[Item], conversation_of: Callable[[Item], Conversation]
) -> Iterator[list[Item]]:
    batch, characters, messages = list[Item](), 0, 0
    for item in items:
        batch.append(item)
        characters += sum(turn.size for turn in conversation_of(item))
        messages += len(conversation_of(item))
        if characters >= _BATCH_CHARACTERS or messages >= _BATCH_MESSAGES:
            yield batch
            batch, characters, messages = [], 0, 0
    yield from [batch] if batch else []


def _with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Results answer the calls in order. Mistral's templates need ids of nine characters."""
    calls = [call for own in messages for call in own.get("tool_calls", ())]
    results = (own for own in messages if own["role"] == "tool")
    for number, call in enumerate(calls):
        call["id"] = next(results, {})["tool_call_id"] = f"call{number:05}"
    return messages


@cache
def _renderer(process: int, thread: int) -> Child:
    """A child answers one caller at a time, so each process and thread has its own."""
    return Child(seconds=_SECONDS, memory_bytes=_BYTES)


def _failure(what: str) -> InputError:
    return InputError(f"The model's chat template {what.rstrip('.')}.")


def _added_tokens(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.description["added_tokens"]
    return [{"id": token, "content": name, "special": True} for token, name in enumerate(CONTROL)]


def _pattern(token: dict[str, Any]) -> str:
    """Return a regular expression for a token, with any white space that it absorbs."""
    left, right = (r"\s*" if token.get(side) else "" for side in ("lstrip", "rstrip"))
    return left + re.escape(token["content"]) + right


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(sorted(patterns, key=len, reverse=True)) or '(?!)'})")


def _for_text(tokenizer: Tokenizer, marks: Sequence[dict[str, Any]]) -> Tokenizer:
    """Return a tokenizer for the text between the `marks`, which never gives one of those."""
    if not isinstance(tokenizer, ImportedTokenizer):
        return tokenizer
    if not tokenizer.adds_space and all(token["special"] for token in marks):
        return tokenizer
    description = copy.copy(tokenizer.description)
    description["added_tokens"] = [
        token | {"special": token in marks} for token in description["added_tokens"]
    ]
    # The space that some tokenizers add belongs only at the start of the whole conversation.
    description["pre_tokenizer"] = copy.deepcopy(description["pre_tokenizer"])
    for step in stages(description["pre_tokenizer"]):
        if step.get("prepend_scheme") == "first":
            step["prepend_scheme"] = "never"
    return tokenizer.of(description, tokenizer.vocab_size, tokenizer.start_id, tokenizer.end_id)

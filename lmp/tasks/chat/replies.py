"""Lay out each reply after exactly the tokens that it would follow in a chat.

Most templates write a conversation by adding to its start, and one sequence then serves all the
replies. Others write the last turn differently, as Mistral's does with the system prompt and
Qwen3's with reasoning. Each reply then has its own sequence.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lmp.data.chat_template import ChatTemplate, Conversation, Message, Tokens
from lmp.errors import InputError

_THINK, _THOUGHT = "<think>", "</think>"


class LaidOut(NamedTuple):
    sequences: list[Tokens]
    left_out: list[str]
    """The template has no place for these of "reasoning", "system" and "tools"."""

    @property
    def length(self) -> int:
        return max(len(own.ids) for own in self.sequences) - 1


class Replies:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def whole(self, talks: Sequence[Conversation]) -> list[Tokens | InputError]:
        """Return each conversation as the template writes it at once."""
        texts = self._template.render(talks)
        encoded = iter(self._template.encode(text for text in texts if isinstance(text, str)))
        return [to_last_reply(next(encoded)) if isinstance(own, str) else own for own in texts]

    def exact(
        self, talks: Sequence[Conversation], wholes: Sequence[Tokens | InputError] | None = None
    ) -> list[LaidOut | InputError]:
        """`wholes` is what `whole` returns for the `talks`, if that is known."""
        wholes = self.whole(talks) if wholes is None else wholes
        found: dict[int, LaidOut | InputError] = {}
        for number, (talk, whole) in enumerate(zip(talks, wholes, strict=True)):
            if isinstance(whole, InputError):
                found[number] = whole
            elif whole.is_exact and self._is_usual(talk):
                found[number] = LaidOut([whole], [])
        others = [number for number in range(len(talks)) if number not in found]
        ends = {number: _learned(talks[number]) for number in others}
        starts = [talks[number][:end] for number in others for end in ends[number]]
        answered = [talks[number][: end + 1] for number in others for end in ends[number]]
        prompts = iter(self._template.render(starts, prompting=True))
        texts = iter(self._template.render(answered))
        for number in others:
            replies = [(talks[number][end], next(prompts), next(texts)) for end in ends[number]]
            try:
                found[number] = self._one_by_one(talks[number], replies)
            except InputError as error:
                found[number] = error
        return [found[number] for number in range(len(talks))]

    def _is_usual(self, talk: Conversation) -> bool:
        roles = [turn.role for turn in talk]
        return (
            self._only_adds
            and all(turn.is_plain and _THOUGHT not in turn.content for turn in talk)
            and all(one != other for one, other in pairwise(roles))
            and {*roles[1:]} <= {"user", "assistant"}
        )

    @cached_property
    def _only_adds(self) -> bool:
        roles = "system", "user", "assistant", "user", "assistant"
        sample = tuple(Message(role, f"QQ{number}") for number, role in enumerate(roles))
        for talk in (sample, sample[1:]):
            (whole,) = self._template.render([talk])
            if isinstance(whole, InputError):
                continue
            ends = _learned(talk)
            prompts = self._template.render([talk[:end] for end in ends], prompting=True)
            for end, prompt in zip(ends, prompts, strict=True):
                before = whole.partition(talk[end].content)[0]
                if before not in (prompt, f"{prompt} ") or talk[0].content not in before:
                    return False
        return True

    def _one_by_one(
        self, talk: Conversation, replies: list[tuple[Message, str | InputError, str | InputError]]
    ) -> LaidOut:
        sequences, left_out, template = list[Tokens](), set[str](), self._template

        def lacks(text: str, part: str, role: str = "assistant") -> bool:
            return template.hidden(part.strip(), role) not in text

        for reply, prompt, text in replies:
            if not (isinstance(prompt, str) and isinstance(text, str)):
                raise prompt if isinstance(prompt, InputError) else InputError(str(text))
            body = self._body(reply, prompt, text)
            if any(lacks(body, name) for name in _names(reply.tool_calls)):
                raise InputError("The model's chat template has no place for tool calls.")
            if lacks(body, _reasoning(reply)):
                left_out.add("reasoning")
            if any(lacks(prompt, own.content, "system") for own in talk[:1] if own[0] == "system"):
                left_out.add("system")
            if any(lacks(prompt, name) for name in _names(talk[0].tools)):
                left_out.add("tools")
            ids, in_reply, _ = self._tokens(prompt, body)
            if sequences and np.array_equal(sequences[-1].ids, ids[: len(sequences[-1].ids)]):
                earlier = sequences.pop().in_reply
                in_reply[: len(earlier)] = earlier
            sequences.append(Tokens(ids, in_reply))
        if not sequences:
            raise InputError("None of its replies follows a turn of the user.")
        return LaidOut(sequences, sorted(left_out))

    def _body(self, reply: Message, prompt: str, text: str) -> str:
        """Return what the model writes after the `prompt`. `text` has the reply as a past turn."""
        if text.startswith(prompt):
            return text[len(prompt) :]
        (_, opens, begun), (_, opened, body) = (
            own.rpartition(self._template.opening) for own in (prompt, text)
        )
        if not (opens and opened):
            raise InputError("The model's chat template does not open each reply alike.")
        if body.startswith(begun):
            return body[len(begun) :]
        answer = body.rpartition(_THOUGHT)[2].lstrip() if _THINK in begun else body
        if _THINK not in begun or _THOUGHT in begun:
            return answer
        return f"{self._template.hidden(_reasoning(reply), 'assistant')}\n{_THOUGHT}\n\n{answer}"

    def _tokens(self, prompt: str, body: str) -> Tokens:
        template = self._template
        before, joined = (own.ids.tolist() for own in template.encode([prompt, prompt + body]))
        after = joined[len(before) :]
        if joined[: len(before)] != before:
            after = template.encode([body], at_start=False)[0].ids.tolist()
        # A call of a tool may end with another token than a reply does.
        marks = [count for count, token in enumerate(after, 1) if template.is_mark(token)]
        ends = [count for count in marks if after[count - 1] == template.reply_end_id]
        ids = np.array(before + after[: (ends[:1] or marks or [len(after)])[-1]], np.uint32)
        return Tokens(ids, np.arange(len(ids)) >= len(before))


def to_last_reply(tokens: Tokens) -> Tokens:
    length = len(np.trim_zeros(tokens.in_reply, "b"))
    return tokens._replace(ids=tokens.ids[:length], in_reply=tokens.in_reply[:length])


def _learned(talk: Conversation) -> list[int]:
    """A greeting before the user's first turn is context only."""
    first = next((number for number, turn in enumerate(talk) if turn.role == "user"), len(talk))
    return [number for number in range(first, len(talk)) if talk[number].is_learned_reply]


def _reasoning(reply: Message) -> str:
    inline = reply.content.rpartition(_THOUGHT)[0].removeprefix(_THINK)
    return (reply.reasoning or inline).strip()


def _names(functions: str) -> list[str]:
    return [str(own["function"].get("name", "")) for own in json.loads(functions or "[]")]

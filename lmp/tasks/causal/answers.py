"""Have a model answer questions in its own words, and compare that with the references."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from lmp.tasks.causal.benchmark_files import Asked
from lmp.tasks.causal.benchmarks import accuracy
from lmp.tasks.finetune.span import answer_words
from lmp.terminal import progress

_DIGITS = r"(?<![A-Za-z0-9.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_NUMBER, _MARKED = re.compile(_DIGITS), re.compile(rf"####\s*({_DIGITS})")
_AT_END = re.compile(rf"(?<![/:^-])({_DIGITS})[\s.%]*\Z")
_SIGNS = re.compile(r"-?\d+(?:[./]\d+)*|(?<=\w)[+#]+")
_AT_ONCE = 32


def is_right(reply: str, reference: str) -> bool:
    reply, reference = _plain(reply), _plain(reference)
    if reply.rstrip(".").casefold() == reference.rstrip(".").casefold() != "":
        return True
    if not (wanted := _AT_END.search(reference)):
        has_same_signs = _SIGNS.findall(reply) == _SIGNS.findall(reference)
        return has_same_signs and answer_words(reply) == answer_words(reference) != []
    # A model that has learned GSM8K's form may go on after its answer.
    said = _MARKED.findall(reply)[:1] or _NUMBER.findall(reply)
    return bool(said) and Decimal(said[-1].replace(",", "")) == Decimal(wanted[1].replace(",", ""))


def _plain(text: str) -> str:
    text = text.replace("−", "-").replace("{,}", ",").replace("$", "")
    return re.sub(r"\\boxed\{([^{}]*)\}", r"\1", text).strip()


def run(
    questions: Sequence[Asked], reply_to: Callable[[list[str]], list[str]], show: int
) -> dict[str, Any]:
    texts = sorted({own.question for own in questions}, key=lambda text: (len(text), text))
    replies: dict[str, str] = {}
    with progress("Answering", len(texts)) as report:
        for start in range(0, len(texts), _AT_ONCE):
            batch = texts[start : start + _AT_ONCE]
            replies |= dict(zip(batch, reply_to(batch), strict=True))
            report(len(replies), f"{len(replies) / len(texts):.0%}")
    right = [any(is_right(replies[asked], own) for own in wanted) for asked, wanted in questions]
    missed = [
        {"question": asked, "reference": wanted[0], "reply": replies[asked]}
        for (asked, wanted), is_met in zip(questions, right, strict=True)
        if not is_met
    ]
    return accuracy(right) | ({"missed": missed[:show]} if show else {})

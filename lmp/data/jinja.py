"""Render a chat template in Jinja's sandbox.

The sandbox keeps a template from reaching Python, but not from looping for ever or filling the
memory. So this runs in a child process, which has limits on both.
"""

import json
from datetime import date
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Generation(Extension):
    """transformers finds the replies by `{% generation %}` blocks, which change no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def render(
    source: str, conversations: list[Any], variables: dict[str, Any], today: date
) -> list[str | TemplateError]:
    """Return the text of each conversation, or why the template fails on it."""
    # Templates are written for transformers, which sets Jinja up like this.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": today.strftime}
    template, results = None, list[str | TemplateError]()
    for messages in conversations:
        try:
            template = template or jinja.from_string(source)
            tools = messages[0].pop("tools", None) if messages else None
            text = template.render(messages=messages, tools=tools, **variables)
            text.encode()
            if len(text) > 100_000 + 10 * len(str((messages, tools))):
                _refuse("it writes far more than the conversation holds")
            results.append(text)
        except MemoryError:
            raise
        except Exception as error:  # A template can raise anything.
            results.append(TemplateError(str(error)[:300] or type(error).__name__))
    return results

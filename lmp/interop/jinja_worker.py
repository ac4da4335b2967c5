"""Render a chat template in Jinja's sandbox. This is a program, which imports nothing of lmp.

The sandbox keeps a template from reaching Python, but not from looping for ever or filling the
memory. A process of its own can be given limits on both. It reads one JSON request from standard
input, and writes a list with a {"text"} or an {"error"} for each conversation.
"""

import json
import sys
from contextlib import suppress
from datetime import date
from functools import partial
from typing import NoReturn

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


def main() -> None:
    request = json.load(sys.stdin)
    with suppress(ImportError, ValueError):  # Windows has no such limits, and macOS not both.
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (request["seconds"],) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (request["bytes"],) * 2)
    # Templates are written for transformers, which sets Jinja up like this.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    today = date.fromisoformat(request["date"])
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": today.strftime}
    template, results = None, []
    for messages in request["conversations"]:
        try:
            template = template or jinja.from_string(request["template"])
            text = template.render(messages=messages, **request["variables"])
            text.encode()
            if len(text) > 100_000 + 10 * len(str(messages)):
                _refuse("it writes far more than the conversation holds")
            results.append({"text": text})
        except MemoryError:
            sys.exit(1)
        except Exception as error:  # A template can raise anything.
            results.append({"error": str(error)[:300] or type(error).__name__})
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()

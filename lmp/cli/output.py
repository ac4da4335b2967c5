"""Results on standard output."""

import json
import sys
from typing import Any

from lmp.terminal import printable


def show(text: str, end: str = "\n") -> None:
    """A file or pipe gets the text exactly; a terminal gets nothing that it would obey."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_json(value: Any) -> None:
    show(json.dumps(value))


def show_facts(facts: dict[str, Any]) -> None:
    width = max(map(len, facts))
    for key, value in facts.items():
        spelled = {float: "{:.4f}", int: "{:,}"}.get(type(value), "{}").format(value)
        show(printable(f"{key:<{width}}  {spelled}"))

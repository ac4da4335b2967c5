"""Tell whether a part of the decoder's block is the one that the kernels were written for.

A kernel computes a part without calling it. So it may stand in only for a module of the stock
class, whose code nobody has edited, and which has no hooks and no methods of its own.
"""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any

from lmp.storage import digest
from lmp.terminal import log

SOURCES = {
    "Block": "535d9ecb3bd40e68",
    "Attention": "d1f42f878f5ae155",
    "FeedForward": "90e5fc46e4d9e933",
    "Linear": "bc037f123e745cbb",
    "Span": "56bf5dd5492d416f",
    "RmsNorm": "1dbc242ec9db332f",
}
"""These are the `source_digest` of the classes in lmp/models/transformer/."""


def is_stock(module: Any, name: str) -> bool:
    hooked = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    own_methods = vars(module).keys() & vars(type(module)).keys()
    return not (hooked or own_methods) and is_stock_class(type(module), name)


def is_stock_class(module_class: type, name: str) -> bool:
    return source_digest(module_class) == SOURCES[name]


def edit_of(*classes: type) -> str | None:
    """Return a digest of the stock classes' code if it was edited, and then say so once."""
    found = {module_class.__name__: source_digest(module_class) for module_class in classes}
    if found == SOURCES:
        return None
    _warn_of_edit(", ".join(name for name in found if found[name] != SOURCES.get(name)))
    return digest(found)[:16]


@cache
def _warn_of_edit(names: str) -> None:
    log.warning(
        f"The decoder's {names} differs from what the CPU kernels compute, so on a CPU it runs in "
        "plain torch, which is slower."
    )


def source_digest(module_class: type) -> str:
    """Hash the code of the class's own methods, without comments and blank lines."""
    members = vars(module_class).items()
    written = (x for name, x in members if not (is_dataclass(module_class) and name[:2] == "__"))
    return _digest(*filter(callable, (getattr(x, "fget", x) for x in written)))


@cache
def _digest(*methods: Callable[..., Any]) -> str:
    try:
        lines = "".join(map(inspect.getsource, methods)).splitlines()
    except (OSError, TypeError):
        return "code without a source file"
    return digest([code for line in lines if (code := line.partition("#")[0].rstrip())])[:16]

"""Pretrain language models from your own text.

The names exported here, the commands, the settings and the folder format are stable. So is
`lmp.plugin`. Every other submodule is internal, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmp.errors import LmpError

if TYPE_CHECKING:
    from lmp.api import (
        Model,
        Tokenizer,
        chat,
        check,
        embed,
        export,
        generate,
        load,
        metrics,
        runs,
        score,
        tokenize,
        train,
    )

__all__ = [
    "LmpError",
    "Model",
    "Tokenizer",
    "chat",
    "check",
    "embed",
    "export",
    "generate",
    "load",
    "metrics",
    "runs",
    "score",
    "tokenize",
    "train",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Import `lmp.api` on first use, so that `lmp --help` starts quickly."""
    if name == "plugin":
        return import_module("lmp.plugin")
    if name not in __all__:
        raise AttributeError(f"module 'lmp' has no attribute {name!r}")
    from lmp import api

    return getattr(api, name)

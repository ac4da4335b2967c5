"""Pretrain language models from your own text.

The names exported here, the commands, the settings and the folder format are stable. Every
submodule is internal, and may change in any release.
"""

from typing import TYPE_CHECKING, Any

from lmp.errors import LmpError

if TYPE_CHECKING:
    from lmp.api import Model, export, generate, load, score, tokenize, train

__all__ = ["LmpError", "Model", "export", "generate", "load", "score", "tokenize", "train"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Import `lmp.api` on first use, so that `lmp --help` starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'lmp' has no attribute {name!r}")
    from lmp import api

    return getattr(api, name)

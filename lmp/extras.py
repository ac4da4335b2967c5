"""Heavy packages that only some commands need, and so are installed on request."""

from importlib.util import find_spec

from lmp.errors import InputError

_EXTRAS = {"gguf": "gguf", "matplotlib": "plot", "transformers": "hf"}


def missing(package: str) -> str | None:
    """How to install `package`, or None if it is there."""
    if find_spec(package):
        return None
    return f'Install it with: pip install {package} (it is lmp\'s extra "{_EXTRAS[package]}")'


def require(package: str, purpose: str) -> None:
    if remedy := missing(package):
        raise InputError(f"{purpose} needs the {package} package. {remedy}")

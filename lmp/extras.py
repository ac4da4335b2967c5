"""Check for the optional dependencies, which are large and which only some commands need."""

from importlib.util import find_spec

from lmp.errors import InputError

_EXTRAS = {"gguf": "gguf", "matplotlib": "plot", "transformers": "hf"}
_EXTRAS |= {"mlflow": "mlflow", "wandb": "wandb"}


def missing(package: str) -> str | None:
    """Return instructions to install `package`, or None if it is installed."""
    if find_spec(package):
        return None
    return f'Install it with: pip install {package} (it is lmp\'s extra "{_EXTRAS[package]}")'


def require(package: str, purpose: str) -> None:
    if remedy := missing(package):
        raise InputError(f"{purpose} needs the {package} package. {remedy}")

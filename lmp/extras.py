"""Check for the optional dependencies, which are large and which only some commands need."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from lmp.errors import MissingPackage

_EXTRAS = {"gguf": "gguf", "matplotlib": "plot", "transformers": "hf"}
_EXTRAS |= {"mlflow": "mlflow", "wandb": "wandb", "ray": "ray", "bitsandbytes": "4bit"}
_EXTRAS |= {"lm_eval": "harness"}
_EXTRAS |= dict.fromkeys(
    [
        "lxml",
        "mwparserfromhell",
        "py3langid",
        "pypdfium2",
        "striprtf",
        "cssselect2",
        "trafilatura",
        "w3lib",
        "warcio",
    ],
    "prepare",
)


def missing(package: str) -> str | None:
    """Return instructions to install `package`, or None if it is installed."""
    if find_spec(package):
        return None
    if _EXTRAS[package] == "prepare":  # Its packages are of use only together.
        return "In lmp's checkout, install its extra with: pip install '.[prepare]'"
    return f'Install it with: pip install {package} (it is lmp\'s extra "{_EXTRAS[package]}")'


def require(package: str, purpose: str) -> None:
    if remedy := missing(package):
        raise MissingPackage(f"{purpose} needs the {package} package. {remedy}")


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Hide the package `kernels`, through which other libraries fetch code from the Hub."""
    before = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": before} if before else {})

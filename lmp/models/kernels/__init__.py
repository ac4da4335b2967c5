"""CPU kernels, compiled on first use. Importing this package does not import torch."""


def start_build() -> None:
    """Start compiling in the background."""


def available() -> bool:
    """Wait for the build, and say whether the kernels can be used."""
    return False

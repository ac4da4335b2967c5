"""CPU kernels, compiled on first use. Importing this package does not import torch."""

from lmp.models.kernels.build import available, failure, start_build

__all__ = ["available", "failure", "start_build"]

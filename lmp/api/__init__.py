"""These are the public functions that `lmp` exports. Each imports torch only when it needs it."""

from lmp.api.models import Model, export, generate, load, score
from lmp.api.tokenizers import tokenize
from lmp.api.training import train, train_in_parallel

__all__ = [
    "Model",
    "export",
    "generate",
    "load",
    "score",
    "tokenize",
    "train",
    "train_in_parallel",
]

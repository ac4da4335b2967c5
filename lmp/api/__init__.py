"""These are the public functions that `lmp` exports. Each imports torch only when it needs it."""

from lmp.api.checks import check
from lmp.api.models import Model, chat, export, generate, load, score
from lmp.api.results import metrics, runs
from lmp.api.tokenizers import Tokenizer, tokenize
from lmp.api.training import train, train_in_parallel
from lmp.api.vectors import embed

__all__ = [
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
    "train_in_parallel",
]

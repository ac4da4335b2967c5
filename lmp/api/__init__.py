"""The public functions, which `lmp` exports. Each imports torch only once it needs it."""

from lmp.api.exporting import export
from lmp.api.generating import generate
from lmp.api.models import Model, load
from lmp.api.scoring import score
from lmp.api.tokenizing import tokenize
from lmp.api.training import train
from lmp.errors import LmpError

__all__ = ["LmpError", "Model", "export", "generate", "load", "score", "tokenize", "train"]

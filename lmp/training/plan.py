"""Everything about a run that is decided before anything is written."""

from dataclasses import dataclass

from lmp.config.schema import Settings
from lmp.data.datasets import Dataset, Prepared
from lmp.data.tokenizers import Tokenizer
from lmp.distributed.layout import Layout
from lmp.experiment.checkpoints import Checkpoint
from lmp.interop.stored import StoredModel
from lmp.training.sizing import Facts


@dataclass(frozen=True)
class Plan:
    settings: Settings
    tokenizer: Tokenizer
    dataset: Dataset
    data: Prepared
    origin: StoredModel | None = None
    """Where the first weights come from, if they are not new. Only the leader has it."""
    checkpoint: Checkpoint | None = None
    """The run's own newest checkpoint, if it has one."""


def facts_of(data: Prepared, tokenizer: Tokenizer, layout: Layout) -> Facts:
    return Facts(data.train_tokens, data.valid_tokens, tokenizer.vocab_size, layout, data)

"""A run's training and validation data, from the settings to tokens."""

from lmp.config import kinds
from lmp.config.schema import Settings
from lmp.data.datasets.base import Dataset, Prepared
from lmp.data.datasets.labelled import LabelledDataset
from lmp.data.datasets.pairs import PairDataset
from lmp.data.datasets.text import TextDataset
from lmp.errors import InputError

__all__ = ["Dataset", "Prepared", "open_dataset"]


def open_dataset(settings: Settings, scoring: bool = False) -> Dataset:
    """With `scoring`, all of `data.valid` is one set, and there is nothing to train on."""
    task = settings.task.kind
    if not (settings.data.train or settings.data.valid):
        raise InputError("There is no text to train on. Give DATA: a file, a folder or a glob.")
    if task in kinds.RUNNING_TEXT:
        return TextDataset(settings, scoring)
    return (PairDataset if task == "translate" else LabelledDataset)(settings, scoring)

"""What every kind of labelled example offers."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

from lmp.config.layers import Layer
from lmp.config.schema import Settings, TaskSettings
from lmp.data.readers import ReadStats
from lmp.data.rows import Row
from lmp.data.tokenizers import Tokenizer


class Item(ABC):
    @classmethod
    @abstractmethod
    def open(cls, spec: str, settings: Settings, stats: ReadStats) -> tuple[str, Iterator[Self]]:
        """What opens the same data again from anywhere, and its examples."""

    @classmethod
    @abstractmethod
    def from_prompt(cls, prompt: str) -> Self:
        """An example whose label is to be predicted."""

    @classmethod
    @abstractmethod
    def implied(cls, items: Sequence[Any]) -> Layer:
        """The settings that follow from these training examples."""

    @abstractmethod
    def texts(self) -> tuple[str, ...]: ...

    @abstractmethod
    def content(self) -> Any:
        """A JSON value with all that affects training."""

    @abstractmethod
    def rows(self, tokenizer: Tokenizer, settings: Settings) -> list[Row]: ...

    def check(self, task: TaskSettings) -> None:  # noqa: B027
        """Refuse an example of another form than the model's."""

    def labels(self) -> Iterator[tuple[str, str]]:
        """Each label, after its place in the data."""
        return iter(())

    def group(self) -> Hashable:
        """Examples of one group are too alike to be divided between training and validation."""
        return self.texts()

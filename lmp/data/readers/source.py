"""What every kind of source offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmp.config.schema import DataSettings
from lmp.data.readers.records import Table
from lmp.data.readers.tally import Tally
from lmp.errors import InputError
from lmp.storage import digest

# Raise this whenever the same files would give other documents, so that caches are rebuilt.
READER_VERSION = 1

# Some text, and whether it ends its document.
Fragment = tuple[str, bool]


class Source(ABC):
    spec: str
    """Opens the same data again, from any working directory."""
    size: int = 0
    """Stored bytes, or 0 if unknown."""
    settings: DataSettings

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.spec.removeprefix(f"{Path.cwd()}{os.sep}")

    def tables(self, tally: Tally, column: str | None) -> Iterator[Table]:
        """Its records with all their fields. The name of a `column` helps to find a header."""
        raise InputError(f"{self.label} is not a table. Give CSV, TSV, JSON Lines or Parquet.")

    @abstractmethod
    def read(self, tally: Tally) -> Iterator[Fragment]:
        """Stream the documents, none of them blank, and keep `tally` up to date."""

    @abstractmethod
    def content(self) -> Any:
        """A JSON value that differs whenever the stored data does."""

    def fingerprint(self) -> str:
        """Equal fingerprints mean equal documents, wherever the data is kept."""
        reading = self.settings.field, self.settings.encoding, self.settings.document
        return digest(READER_VERSION, reading, self.content())

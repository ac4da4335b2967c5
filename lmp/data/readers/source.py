"""Define the interface of a data source, and the account that readers keep of their work."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmp.data.readers.secrets import PRIVATE_KEY
from lmp.settings import DataSettings
from lmp.storage import digest

# Raise this whenever the same files would give other documents, so that caches are rebuilt.
READER_VERSION = 4
# A fragment is some text, and a flag that says whether it ends its document.
Fragment = tuple[str, bool]


@dataclass
class ReadStats:
    position: int = 0
    """This many bytes on disk have been read, out of `Source.size`."""
    skipped: Counter[str] = field(default_factory=Counter)
    """This counts the files and rows that were left out, by a noun such as "blank line"."""
    repaired: Counter[str] = field(default_factory=Counter)
    """This counts what was corrected, by a noun such as "answer offset"."""
    fields: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    """These data settings have had an effect."""
    warnings: list[str] = field(default_factory=list)

    def count_key(self, name: str) -> None:
        """Note that a private key was removed from the file `name`."""
        self.skipped[PRIVATE_KEY] += 1
        if (warning := f"{name} has a private key, which is left out.") not in self.warnings[-1:]:
            self.warnings.append(warning)

    def remarks(self) -> list[str]:
        names = ", ".join(f'"{name}"' for name in self.fields)
        phrases = [f"field{'s' * (len(self.fields) > 1)} {names}"] if names else []
        for verb, counts in (("skipped", self.skipped), ("repaired", self.repaired)):
            if kinds := (+counts).most_common():
                phrases.append(f"{verb} {', '.join(counted(n, kind) for kind, n in kinds)}")
        return phrases


def counted(count: int, kind: str) -> str:
    noun, without, rest = kind.partition(" without ")
    return f"{count:,} {noun}{'s' * (count != 1)}{without}{rest}"


class Source(ABC):
    spec: str
    """This DATA argument opens the same data again, from any working directory."""
    size: int = 0
    """This is the size on disk in bytes, or 0 if it is unknown."""
    settings: DataSettings
    is_slow = False
    """If true, the text is kept in the cache when it is first read."""
    unread_documents: Sequence[str] = ()
    """These files were skipped, although `lmp prepare` could read them."""

    @property
    def label(self) -> str:
        """Return the name of the source as messages show it."""
        return self.spec.removeprefix(f"{Path.cwd()}{os.sep}")

    @abstractmethod
    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        """Stream the documents, none of them blank, and keep `stats` up to date."""

    @abstractmethod
    def content(self) -> Any:
        """Return a JSON value that differs whenever the stored data does."""

    def fingerprint(self) -> str:
        """Return a hash that is equal only for equal documents, wherever the data is kept."""
        reading = self.settings.model_dump(
            exclude={"train", "valid", "weights", "keep_apart", "sample_bytes"}
        )
        return digest(READER_VERSION, reading, self.content())

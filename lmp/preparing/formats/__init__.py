"""Each module here turns one kind of document into the text that a person would read in it."""

import io
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_UNZIPPED_BYTES = 512 * 10**6


@dataclass
class Document:
    data: bytes
    decode: Callable[[bytes], str]
    left_out: Counter[str] = field(default_factory=Counter)
    """A reader counts here what may be content and is not in its text, by a noun."""

    @property
    def text(self) -> str:
        return self.decode(self.data)

    def unzipped(self) -> zipfile.ZipFile:
        if self.data.startswith(b"\xd0\xcf\x11\xe0"):
            raise ValueError("it is encrypted, or in an older format")
        archive = zipfile.ZipFile(io.BytesIO(self.data))
        if sum(member.file_size for member in archive.infolist()) > _UNZIPPED_BYTES:
            raise MemoryError
        return archive


def xml(data: bytes) -> Any:
    from lxml import etree

    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, remove_comments=True))


def name_of(element: Any) -> str:
    """Return an element's tag without its namespace or prefix."""
    return str(element.tag).rpartition("}")[2].rpartition(":")[2]


def attribute(element: Any, name: str) -> str | None:
    """Return an attribute, whatever its namespace."""
    items = () if element is None else element.items()
    return next((value for key, value in items if key.rpartition("}")[2] == name), None)

"""Hold the examples of some DATA, such as conversations or labelled texts, as a corpus."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lmp.data.corpus import Corpus, CorpusStats
from lmp.data.readers.plain import fragments
from lmp.data.readers.source import Fragment, ReadStats, Source, counted
from lmp.errors import InputError
from lmp.settings import DataSettings

Facts = dict[str, Any]
"""This is what reading found, as JSON, so that the cache can keep it."""


def facts_of(count: int, sha256: str, stats: ReadStats) -> Facts:
    return {
        "documents": count,
        "text_sha256": sha256,
        "remarks": stats.remarks(),
        "warnings": stats.warnings,
        "used_settings": sorted(stats.used),
    }


class Examples(Corpus, ABC):
    """Its statistics count examples, and its documents are the `texts` for a tokenizer."""

    noun = "example"

    def __init__(self, sources: Sequence[Source], settings: DataSettings, facts: Facts) -> None:
        texts = _Texts(sources[0].spec, settings, facts["text_sha256"], self.texts)
        super().__init__([texts], settings, limited=False)
        self.label += f" and {len(sources) - 1} more" * (len(sources) > 1)
        self.facts = facts
        if not facts["documents"]:
            remarks = f" ({'; '.join(facts['remarks'])})" if facts["remarks"] else ""
            problem = f"{self.label} holds no {self.noun}s{remarks}. Give at least a few."
            raise InputError("\n".join([problem, *facts["warnings"]]))

    @abstractmethod
    def texts(self) -> Iterable[str]: ...

    @property
    def stats(self) -> CorpusStats:
        return replace(super().stats, **self.facts)

    def describe(self) -> str:
        facts = counted(self.facts["documents"], self.noun), *self.facts["remarks"]
        return f"{self.label}: {'; '.join(facts)}"


@dataclass
class _Texts(Source):
    spec: str
    settings: DataSettings
    sha256: str
    texts: Callable[[], Iterable[str]]

    def content(self) -> str:
        return self.sha256

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        for text in self.texts():
            yield from fragments(text, True)

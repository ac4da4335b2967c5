"""Open a run's training and validation data from its settings, and tokenize it."""

import json
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Protocol

import numpy as np

from lmp.data.copies import CopyFinder
from lmp.data.corpus import Corpus
from lmp.data.prepared import PreparedCorpus
from lmp.data.readers import ReadStats, open_source
from lmp.data.readers.files import FileSource, LocalSource, PreparedSource
from lmp.data.readers.hub import HubSource
from lmp.data.readers.sampling import SampledSource, text_bytes
from lmp.data.sources import Opener, Sources
from lmp.data.tokenizers import train_tokenizer
from lmp.data.tokenizers.base import Tokenizer
from lmp.data.tokens import TokenStream, tokenize, tokenize_holding_out
from lmp.errors import InputError
from lmp.settings import DataSettings, Draft, Overrides, Settings, TokenizerSettings, differences
from lmp.terminal import human, log

# More arguments than this are the files of one set, from a glob that the shell expanded.
_MOST_SETS = 20
READING = {"field", "encoding", "document", "separator"}
"""These data settings say how files become documents, so `lmp prepare` takes them too."""
MEASURED_EXAMPLES = 2000
"""The lengths of this many examples stand for those of all."""
_SHOWN_CHARACTERS, _SHOWN_WARNINGS = 160, 5
# These values only say what happens anyway, so they suit any data.
_USUAL = {"field": "text", "document": "file"}
_NEEDS = {
    "field": "a table",
    "pair_field": "a table",
    "label_field": "a table",
    "document": "plain text",
    "separator": "plain text that contains it",
}


class Prepared(Protocol):
    """This is the tokenized data, in a form that depends on the task."""

    @property
    def train_tokens(self) -> int: ...

    @property
    def valid_tokens(self) -> int: ...

    @property
    def lengths(self) -> np.ndarray:
        """Return the token counts of the training examples or documents, as [examples, sides]."""

    @property
    def remarks(self) -> list[str]:
        """Return notes for the user on what was dropped or truncated."""


class Dataset(ABC):
    train: list[Corpus]
    valid: list[Corpus]

    kept_for_scoring: tuple[str, ...] = ("field", "pair_field", "label_field")
    """Other data is scored with the run's values of these data settings."""

    def __init__(
        self, settings: Settings, scoring: bool = False, opener: Opener = open_source
    ) -> None:
        """With `scoring`, there is only `data.valid`, and nothing to train on."""
        if not (settings.data.train or settings.data.valid):
            raise InputError("There is no text to train on. Give DATA: a file, a folder or a glob.")
        self.settings = settings
        self.sources = Sources(settings.data, opener)

    def locations(self) -> dict[str, list[str]]:
        """Return the settings that find the same data from any working directory."""
        return self.sources.locations

    @abstractmethod
    def tokenize(self, tokenizer: Tokenizer) -> Prepared: ...

    def describe(self) -> list[str]:
        return [corpus.describe() for corpus in self.train + self.valid]

    def example(self) -> str:
        """Return the first example as the task sees it."""
        return quoted((self.train + self.valid)[0].stats.opening)

    def warnings(self) -> list[str]:
        return [line for corpus in self.train + self.valid for line in corpus.stats.warnings]

    def used_settings(self) -> Collection[str]:
        """Return the names of the data settings that had an effect, or may have had."""
        found = [corpus.stats.used_settings for corpus in self.train + self.valid]
        return {name for names in found for name in (_NEEDS if names is None else names)}

    def report(self, given: Overrides) -> None:
        """Show what was read, and refuse any of the `given` data settings that had no effect."""
        refuse_unused(given, self.used_settings())
        for line in self.sources.notices:
            log.info(line)
        for line in self.describe():
            log.info(f"Read {line}")
        if not self.settings.data.keep_secrets:
            log.info(f"Example: {self.example()}")
        warnings = list(dict.fromkeys(self.warnings()))
        for line in warnings[:_SHOWN_WARNINGS]:
            log.warning(line)
        if more := warnings[_SHOWN_WARNINGS:]:
            log.warning(f"There are {len(more):,} more such warnings.")

    def fingerprints(self) -> dict[str, list[str]]:
        return {
            "train": [corpus.stats.text_sha256 for corpus in self.train],
            "valid": [corpus.stats.text_sha256 for corpus in self.valid],
        }

    def fill_settings(self, draft: Draft[Any], parent: Settings | None) -> None:  # noqa: B027
        """Fill in the settings that follow from the data, for a new run from `parent`."""

    def example_lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        """Return the context that each of some training examples needs. Running text has none."""
        return np.zeros(0, int)

    def train_tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        return train_tokenizer(self.train, settings)


def refuse_unused(given: Overrides, used: Collection[str]) -> None:
    """Raise if one of the `given` data settings is not among those that reading has `used`."""
    for name, needed in _NEEDS.items():
        if given.get(f"data.{name}") not in (None, _USUAL.get(name)) and name not in used:
            raise InputError(
                f"data.{name} has no effect on this data, since it is for {needed}. "
                "Leave it out, or check the DATA."
            )


def quoted(text: str) -> str:
    """Return the start of `text` in quotes, on one line."""
    shown = json.dumps(text[:_SHOWN_CHARACTERS], ensure_ascii=False)
    return shown + "…" * (len(text) > _SHOWN_CHARACTERS)


def set_names(corpora: list[Corpus]) -> list[str]:
    """Return a short, distinct name for each corpus that is safe in the name of a metric."""
    names: list[str] = []
    for corpus in corpora:
        stem = PurePath(corpus.specs[0]).name.partition(".")[0]
        name = re.sub(r"[^\w-]+", "_", stem).strip("_") or "text"
        names.append(f"{name}.{len(names) + 1}" if name in names else name)
    return names


@dataclass(frozen=True)
class Streams:
    train: list[TokenStream]
    valid: dict[str, TokenStream]
    remarks: list[str] = field(default_factory=list)

    @property
    def train_tokens(self) -> int:
        return sum(stream.tokens for stream in self.train)

    @property
    def valid_tokens(self) -> int:
        return sum(stream.tokens for stream in self.valid.values())

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(stream.documents) for stream in self.train])


class TextDataset(Dataset):
    """This is unlabelled text. The training sources form one corpus, unless they have weights."""

    kept_for_scoring = ("document", "separator")

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data, train, valid = settings.data, self.sources.train, self.sources.valid
        if scoring:
            is_one_set = len(valid) > _MOST_SETS or data.max_bytes or data.max_documents
            groups = [valid]
            if len(valid) > 1 and not is_one_set:
                groups = [[one] for one in valid if next(one.read(ReadStats()), None)] or groups
            self.train, self.valid = [], [_open(sources, data) for sources in groups]
        else:
            groups = [[source] for source in train] if data.weights else [train]
            shares = [weight / sum(data.weights) for weight in data.weights] or [1]
            groups = [*map(self._sampled, groups, shares)]
            self.train = [_open(sources, data) for sources in groups if sources]
            # The validation split of a large corpus on the Hub can be a long download by itself.
            by_bytes = data.model_copy(update={"max_documents": None})
            self.valid = [_open([one], by_bytes, one.spec.startswith("hf:")) for one in valid]

    def _sampled(self, sources: Sequence[FileSource], share: float) -> list[FileSource]:
        """`share` of the batches come from these sources."""
        wanted, size = share * (self.settings.data.sample_bytes or 0), local_bytes(sources)
        if not wanted or wanted >= size:
            return [*sources]
        samples = [
            SampledSource.of(source, wanted / size) if isinstance(source, LocalSource) else source
            for source in sources
        ]
        starts = [name for one in samples for name in getattr(one, "from_start", ())]
        where = f"Of files like {starts[0]} it is the start. " if starts else ""
        self.sources.notices.append(
            f"Reading a sample of about {human(wanted, 'B')}, from all over the {human(size, 'B')} "
            f"of text. {where}To read it all, --set data.sample_bytes=0."
        )
        return samples

    def tokenize(self, tokenizer: Tokenizer) -> Streams:
        keep_apart = self.settings.data.keep_apart
        if self.valid:
            train = [_whole(corpus, tokenizer, not keep_apart) for corpus in self.train]
            valid = [_whole(corpus, tokenizer) for corpus in self.valid]
        else:
            pairs = [_split(corpus, tokenizer) for corpus in self.train]
            train, valid = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        remarks = []
        if keep_apart and not self._is_vouched_for():
            finder = CopyFinder(valid, tokenizer)
            for number, corpus in enumerate(self.train):
                train[number], found = finder.remove_from(train[number], corpus.label)
                remarks += found
        named = dict(zip(set_names(self.valid or self.train), valid, strict=True))
        return Streams(train, named, remarks)

    def _is_vouched_for(self) -> bool:
        only, *others = self.train + self.valid
        return not others and isinstance(only, PreparedCorpus) and only.vouches_for_split

    def report(self, given: Overrides) -> None:
        super().report(given)
        for corpus in self.train:
            if flaws := corpus.flaws():
                specs = [spec.removeprefix(f"{Path.cwd()}{os.sep}") for spec in corpus.specs]
                reading = self.settings.data.model_dump(include=READING, exclude_defaults=True)
                options = [word for k, v in reading.items() for word in ("--set", f"data.{k}={v}")]
                command = shlex.join(["lmp", "prepare", *specs, *options, "--out", "prepared"])
                log.warning(
                    f"{corpus.label} has {'; '.join(flaws)}. To extract and clean its text, run "
                    f"this, and then train on its result:\n  {command}"
                )


def local_bytes(sources: Sequence[FileSource]) -> int:
    """Estimate how much text the files hold that can be sampled."""
    local = (source for source in sources if isinstance(source, LocalSource))
    return sum(text_bytes(file) for source in local for file in source.files)


def hub_bytes(sources: Sequence[FileSource]) -> int:
    """Estimate how much text the sources hold, if all of them are on the Hub."""
    remote = [source for source in sources if isinstance(source, HubSource)]
    return sum(source.text_bytes for source in remote) if len(remote) == len(sources) else 0


def _open(sources: Sequence[FileSource], data: DataSettings, limited: bool = True) -> Corpus:
    folders = [Path(source.spec) for source in sources if isinstance(source, PreparedSource)]
    if len(folders) < len(sources) or (limited and (data.max_bytes or data.max_documents)):
        return Corpus(sources, data, limited)
    return PreparedCorpus(folders, data)


def _whole(corpus: Corpus, tokenizer: Tokenizer, with_held_out: bool = True) -> TokenStream:
    if isinstance(corpus, PreparedCorpus):
        return corpus.whole(tokenizer, with_held_out)
    return tokenize(corpus, tokenizer)


def _split(corpus: Corpus, tokenizer: Tokenizer) -> tuple[TokenStream, TokenStream]:
    if isinstance(corpus, PreparedCorpus):
        return corpus.split(tokenizer)
    return tokenize_holding_out(corpus, tokenizer)


def text_differences(old: Mapping[str, list[str]], new: Mapping[str, list[str]]) -> list[str]:
    """Return a line for the training and for the validation text, if its fingerprints differ."""
    before, after = (
        {f"data.{part}: text_sha256": [one[:12] for one in sums] for part, sums in side.items()}
        for side in (old, new)
    )
    return differences(before, after)

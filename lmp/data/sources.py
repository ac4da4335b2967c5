"""Open the DATA and --valid of a run, so that no file is on both sides."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from lmp.data.holdout import nothing_left
from lmp.data.readers import open_source
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.readers.listing import File
from lmp.data.splits import Split, splits_across
from lmp.settings import DataSettings

Opener = Callable[[str, DataSettings], FileSource]
_NAMED_FILES = 5


class Sources:
    """`train` and `valid` have a source for each argument, with only the files that belong there.

    Without --valid, `valid` has the validation split of DATA, if there is one.
    """

    def __init__(self, data: DataSettings, opener: Opener = open_source) -> None:
        self.train = [opener(spec, data) for spec in data.train]
        self.valid = [opener(spec, data) for spec in data.valid]
        self.locations = {
            "data.train": [source.spec for source in self.train],
            "data.valid": [source.spec for source in self.valid],
        }
        """These settings find the same data from any working directory."""
        self.notices: list[str] = []
        if not data.keep_apart:
            return
        self.valid = [self._scored_part(source) for source in self.valid]
        self._train_only_on_training_files(data)

    def _train_only_on_training_files(self, data: DataSettings) -> None:
        scored = {os.path.realpath(file.path) for file in _local_files(self.valid)}
        splits = _splits(self.train)
        found = _by_split(_local_files(self.train), splits)
        unused = found["test"] + found["notes"]
        if data.valid:
            unused = found["valid"] + unused
        elif found["valid"]:
            parts = (_part(source, {*found["valid"]}, "valid") for source in self.train)
            self.valid = [part for part in parts if isinstance(part, LocalSource)]
            self.notices.append(f"Validating on {_listed(found['valid'])}, a split of its own.")
        if unused:
            self.notices.append(f"Not training on {_listed(unused)}, outside the training split.")
        repeated = [
            file for file in found["train"] if scored and os.path.realpath(file.path) in scored
        ]
        if repeated:
            self.notices.append(f"Not training on {_listed(repeated)}, which is validation text.")
        wanted = {*found["train"]} - {*repeated}
        parts_by_source = [(source, _part(source, wanted)) for source in self.train]
        self.train = [part for _, part in parts_by_source if part]
        emptied = [source for source, part in parts_by_source if not part]
        if emptied and (data.weights or not self.train):
            raise nothing_left(emptied[0].label)

    def _scored_part(self, source: FileSource) -> FileSource:
        if not isinstance(source, LocalSource):
            return source
        splits = _by_split(source.files, _splits([source]))
        if not (files := splits["valid"] or splits["test"]):
            return source
        self.notices.append(f"{source.label} has splits, so only {_listed(files)} is scored.")
        return source.part(files, "valid" if splits["valid"] else "test")


def _local_files(sources: Sequence[FileSource]) -> list[File]:
    return [file for source in sources if isinstance(source, LocalSource) for file in source.files]


def _splits(sources: Sequence[FileSource]) -> dict[str, Split]:
    return splits_across([[file.path for file in _local_files([source])] for source in sources])


def _by_split(files: Sequence[File], splits: Mapping[str, Split]) -> dict[Split, list[File]]:
    found: dict[Split, list[File]] = {"train": [], "valid": [], "test": [], "notes": []}
    for file in files:
        found[splits[file.path]].append(file)
    return found


def _part(source: FileSource, wanted: set[File], split: str = "") -> FileSource | None:
    """Return a local source with only the `wanted` files, if it has any, and another one whole."""
    if not isinstance(source, LocalSource):
        return source
    files = [file for file in source.files if file in wanted]
    return source.part(files, split) if files else None


def _listed(files: Sequence[File]) -> str:
    names = [files[0].name, *(Path(file.path).name for file in files[1:_NAMED_FILES])]
    more = len(files) - len(names)
    return ", ".join(names) + f" and {more:,} more" * (more > 0)

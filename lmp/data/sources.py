"""Open the DATA and --valid of a run, so that no file is on both sides."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lmp.data.holdout import nothing_left
from lmp.data.readers import open_source
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.readers.listing import File
from lmp.data.splits import Split, splits_of
from lmp.settings import DataSettings

Opener = Callable[[str, DataSettings], FileSource]
_NAMED_FILES = 5


class Sources:
    """`train` and `valid` have a source for each argument, with only the files that belong there.

    Without --valid, `valid` has the validation split of each folder in DATA that has one.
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
        given = [source for source in self.valid if isinstance(source, LocalSource)]
        self._scored_paths = {os.path.realpath(f.path) for source in given for f in source.files}
        self._has_valid = bool(data.valid)
        parts = [(source, self._training_part(source)) for source in self.train]
        self.train = [part for _, part in parts if part]
        emptied = [source for source, part in parts if not part]
        if emptied and (data.weights or not self.train):
            raise nothing_left(emptied[0].label)

    def _scored_part(self, source: FileSource) -> FileSource:
        if not isinstance(source, LocalSource):
            return source
        splits = _by_split(source.files)
        if not (files := splits["valid"] or splits["test"]):
            return source
        self.notices.append(f"{source.label} has splits, so only {_listed(files)} is scored.")
        return source.part(files, "valid" if splits["valid"] else "test")

    def _training_part(self, source: FileSource) -> FileSource | None:
        if not isinstance(source, LocalSource):
            return source
        splits = _by_split(source.files)
        unused = splits["test"] + splits["notes"]
        if self._has_valid:
            unused = splits["valid"] + unused
        elif splits["valid"]:
            self.valid.append(source.part(splits["valid"], "valid"))
            self.notices.append(f"Validating on {_listed(splits['valid'])}, a split of its own.")
        if unused:
            self.notices.append(f"Not training on {_listed(unused)}, outside the training split.")
        files = splits["train"]
        if self._scored_paths:
            scored = {file for file in files if os.path.realpath(file.path) in self._scored_paths}
            if scored:
                names = _listed([file for file in files if file in scored])
                self.notices.append(f"Not training on {names}, which is validation text.")
                files = [file for file in files if file not in scored]
        return source.part(files) if files else None


def _by_split(files: Sequence[File]) -> dict[Split, list[File]]:
    found: dict[Split, list[File]] = {"train": [], "valid": [], "test": [], "notes": []}
    for file, split in zip(files, splits_of([file.path for file in files]), strict=True):
        found[split].append(file)
    return found


def _listed(files: Sequence[File]) -> str:
    names = [files[0].name, *(Path(file.path).name for file in files[1:_NAMED_FILES])]
    more = len(files) - len(names)
    return ", ".join(names) + f" and {more:,} more" * (more > 0)

"""Recognise the training, validation and test splits of a data set by the names of its files.

A name alone proves nothing, since a novel may be called "The Test". So a file or folder counts as
held out only beside a training one that is named the same way:

    wiki.train.tokens   wiki.valid.tokens   wiki.test.tokens
    train.de            val.de              test_2016_flickr.de
    train/              dev/                test/
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

Split = Literal["train", "valid", "test", "notes"]
"""The notes are the README and the licence that lie beside the splits."""

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)"
    r"|(?P<valid>val(?:id(?:ation)?)?|dev(?:el)?|eval|testa)"
    r"|(?P<test>test(?:b|ing)?|tst|devtest|newstest))(?:set|data)?(?![a-z])"
)
_ARTICLE = re.compile(r"(?<![a-z])(the|an?)[ _-]$")
# These vary between the splits of one data set: numbers of shards, versions and years.
_NUMBERING = re.compile(r"-of-\d+(-[0-9a-f]{8,})?|v?\d+|[_-]")
_NOTES = re.compile(r"(readme|licen[cs]e|copying)(\.(md|rst|txt))?")
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|c|h|cc|[ch]pp|cu|go|rs|java|kt|scala|swift|rb|php|lua|jl|r|sh"
    r"|bat|ya?ml|toml|cfg|ini)$"
)
# A manual may well have a page on training and one on validation.
_PAGE = re.compile(r"\.(mdx?|markdown|rst|html?|tex|pdf|docx|epub|log)$")


class _Name(NamedTuple):
    """This is a name that has the word for a split, with what stands before and after that."""

    before: str
    split: Split
    after: str

    def goes_with(self, training: "_Name") -> bool:
        is_bare = not training.after and " " not in self.after
        return self.before == training.before and (self.after == training.after or is_bare)


def splits_across(arguments: Sequence[Sequence[str]]) -> dict[str, Split]:
    """Return the split of each file of several arguments, which a shell may have made of a glob."""
    found: dict[str, Split] = {}
    together = list(dict.fromkeys(path for paths in arguments for path in paths))
    for paths in [*arguments, together] if len(arguments) > 1 else arguments:
        for path, split in zip(paths, splits_of(paths), strict=True):
            if found.get(path, "train") == "train":
                found[path] = split
    return found


def splits_of(paths: Sequence[str]) -> list[Split]:
    """Return the split of each of the files of one folder or glob. Most are simply "train"."""
    if not any("train" in path.lower() for path in paths):
        return ["train"] * len(paths)
    parts = [PurePath(path.lower()).parts for path in paths]
    found = dict(_recognised(parts, range(len(paths)), 0))
    code = sum(bool(_CODE.search(path[-1])) for n, path in enumerate(parts) if n not in found)
    if code > len(found):  # These are the fixtures of a source tree.
        found = {}
    return [found.get(number, "train") for number in range(len(paths))]


def _recognised(
    paths: list[tuple[str, ...]], numbers: Sequence[int], depth: int
) -> Iterator[tuple[int, Split]]:
    """Yield the split of each file that has one, among the `numbers` that lie in one folder."""
    entries = defaultdict[str, list[int]](list)
    for number in numbers:
        entries[paths[number][depth]].append(number)
    folders = {name for name, inside in entries.items() if len(paths[inside[0]]) > depth + 1}
    with_code = {
        name for name, inside in entries.items() if any(_CODE.search(paths[n][-1]) for n in inside)
    }
    splits = _among([n for n in entries if n in folders or not (n in with_code or _PAGE.search(n))])
    # Folders of code are splits only if there is no other code, and one is for validation.
    if with_code - splits.keys() or "valid" not in splits.values():
        splits = _among([name for name in splits if name not in with_code])
    for name, inside in entries.items():
        if name in splits:
            yield from ((number, splits[name]) for number in inside)
        elif name in folders:
            yield from _recognised(paths, [n for n in inside if paths[n][depth + 1 :]], depth + 1)
        elif splits and _NOTES.fullmatch(name):
            yield from ((number, "notes") for number in inside)


def _among(names: list[str]) -> dict[str, Split]:
    """Return the splits among the names in one folder, if one to train on has one to hold out."""
    parsed = {name: found for name in names if (found := _parse(name))}
    training = {found for found in parsed.values() if found.split == "train"}
    splits = {
        name: found.split
        for name, found in parsed.items()
        if found in training or any(map(found.goes_with, training))
    }
    return splits if len(set(splits.values())) > 1 else {}


def _parse(name: str) -> _Name | None:
    words = list(_SPLIT_WORD.finditer(name))
    if not words or _ARTICLE.search(before := name[: words[-1].start()]):
        return None
    word = words[-1]
    split: Split = "train" if word["train"] else "valid" if word["valid"] else "test"
    after = name[word.end() :].partition(".")[0]
    return _Name(before, split, _NUMBERING.sub("", after))

"""Read a sweep's grid, name its runs, and say which automatic settings follow from a varied one."""

import math
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from lmp import sharing
from lmp.config.overrides import from_assignments, normalise
from lmp.errors import InputError
from lmp.settings import Overrides
from lmp.storage import digest, experiments_root

Grid = dict[str, list[Any]]
"""A grid maps each varied setting to its values."""

MOST_RUNS = 10_000
_SIZE = ("model.layers", "model.width", "model.context", "model.dropout")
_TABLES = ("optim.sparse_tables", "optim.*_lr_scale", "optim.betas")
_VOCABULARY = ("train.candidates", "train.start_from_counts", *_TABLES)
_LENGTH = ("schedule.*", "train.*_every", "train.eval_tokens")
# The first pattern that matches a varied setting gives those that are chosen anew for each of its
# values. "model.*" leaves out `_SIZE`, and so means the heads, the inner widths and the like.
_FOLLOWERS = {
    "data.*": ("task.*",),
    "tokenizer.*": ("tokenizer.*", *_VOCABULARY),
    "task.kind": ("task.*", "model.*", "optim.*", *_VOCABULARY),
    "model.kind": ("model.*", "optim.*", *_VOCABULARY),
    "model.tied": _VOCABULARY,
    "model.dropout": (),
    "model.*": ("model.*",),
    "lora.*": ("lora.*", "optim.*", "train.recompute", *_VOCABULARY),
    "optim.kind": ("optim.*", "schedule.warmup_steps"),
    "optim.sparse_tables": _TABLES,
    "schedule.kind": ("schedule.decay_*",),
    "train.candidates": _TABLES,
    "train.*_from": ("*",),
    **dict.fromkeys(("train.steps", "train.epochs", "train.tokens", "train.batch_*"), _LENGTH),
}


def parse(assignments: Iterable[str]) -> Grid:
    """Read each KEY=V1,V2. A value in brackets or quotes may have commas of its own."""
    grid: Grid = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        key, words = key.strip().lower(), re.findall(r'\s*(\[[^]]*\]|"[^"]*"|[^,]*[^,\s])', text)
        if not words:
            raise InputError(
                f'--vary takes KEY=V1,V2, such as optim.lr=0.01,0.02, not "{assignment}".'
            )
        if key == "train.seed":
            raise InputError("A sweep averages over its seeds. Give --seeds K, and not --vary.")
        for word in words:
            value = normalise(from_assignments([f"{key}={word}"]))[key]
            if value not in grid.setdefault(key, []):
                grid[key].append(value)
    return grid


def combinations(grid: Grid, seeds: int) -> list[Overrides]:
    if (count := seeds * math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise InputError(f"That is {count:,} runs, and the limit is {MOST_RUNS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def run_name(sweep: str, combination: Overrides, seed: int) -> str:
    """Return a name such as optimizers-muon-lr0.01-seed0, which holds if the grid grows.

    A name is shared, so it has no folders in it, unless an earlier release stored the run so.
    """
    with_folders = _spell(sweep, combination, combination, seed)
    if os.path.exists(experiments_root() / with_folders):  # noqa: PTH110 (It may be too long.)
        return with_folders
    return _spell(sweep, combination, sharing.settings(combination), seed)


def _spell(sweep: str, combination: Overrides, shown: Overrides, seed: int) -> str:
    words = [sweep]
    for key, value in combination.items():
        word = ("" if key.endswith(".kind") else key.partition(".")[2]) + str(shown[key])
        safe = re.sub(r"[^\w.+-]+", "_", word).strip("_")[-40:].lower()
        is_whole = safe == word.lower() and shown[key] == value
        words.append(safe if is_whole else f"{safe}_{digest(value)[:6]}")
    return "-".join([*words, f"seed{seed}"])


def shaping(combination: Overrides) -> Overrides:
    """Return the part of a combination from which other settings follow."""
    return {key: value for key, value in combination.items() if _followers(key)}


def follows(key: str, varied: Iterable[str]) -> bool:
    patterns = [pattern for own in varied for pattern in _followers(own)]
    return "*" in patterns or (key not in _SIZE and any(fnmatchcase(key, p) for p in patterns))


def _followers(varied: str) -> tuple[str, ...]:
    return next((own for pattern, own in _FOLLOWERS.items() if fnmatchcase(varied, pattern)), ())

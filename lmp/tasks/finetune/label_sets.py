"""Read, learn and score several labels to a text."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from lmp.data.readers.cells import parsed
from lmp.data.readers.columns import Column, Columns
from lmp.data.readers.table import BadRow
from lmp.distributed.strategy import Batch
from lmp.errors import InputError
from lmp.kernels.plain import IGNORED
from lmp.tasks.base import EncoderObjective, share
from lmp.tasks.finetune import ClassifySettings

_SURVEYED_ROWS = 5000
_SEPARATOR = re.compile(r"\s*[,;|，；、]\s*")
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class LabelSets:
    """A row lists its labels, or has a flag for each: in a list, or in columns of their own."""

    def __init__(self, columns: Columns, flags: Sequence[Column] = ()) -> None:
        self._columns, self._flags = columns, flags
        self._column, self._stats = columns.chosen["label_field"], columns.table.stats
        self._is_multi_hot = False

    @classmethod
    def of(
        cls, columns: Columns, task: ClassifySettings, candidates: Iterable[list[Column]]
    ) -> Self | None:
        """Choose the column of the labels. Return None if each text has one label."""
        found = [] if "label_field" in columns.chosen else next(filter(None, candidates), [])
        flags = [own for own in found if {*map(str.lower, own.counts)} <= _FLAGS.keys()]
        if task.multi_label and flags[1:]:
            columns.chosen |= {own.name: own for own in flags} | {"label_field": flags[0]}
            return cls(columns, flags)
        column, sets = columns.choose("label_field", "labels", [found]), cls(columns)
        if task.multi_label is False:
            return None
        cells = [sets._cell(row) for row in islice(columns.table.preview(), _SURVEYED_ROWS)]
        lists = [cell for cell in cells if isinstance(cell, list)]
        lengths = {*map(len, lists)}
        is_flags = all(item.lower() in _FLAGS for own in lists for item in own)
        sets._is_multi_hot = is_flags and len(lengths) == 1 and lengths != {1}
        if task.multi_label or lengths - {1}:
            return sets
        parts = [_SEPARATOR.split(value) for value in column.counts]
        uses = Counter(part for own in parts for part in {*own})
        if joined := next((own for own in parts if own[1:] and min(uses[p] for p in own) > 1), ()):
            raise InputError(
                f'In {columns.table.name}, a cell of "{column.name}" has {" and ".join(joined)}. '
                "If those are several labels, --set task.multi_label=true. If they are one, "
                "--set task.multi_label=false."
            )
        return None

    def _cell(self, row: Any) -> list[str] | str:
        value = row
        for key in self._column.path:
            value = value.get(key) if isinstance(value, dict) else value
        if isinstance(value := parsed(value), list):
            return [str(item).strip() for item in value]
        return "" if value is None or value != value else str(value).strip()

    def read(self, row: Any) -> list[str]:
        if self._flags:
            cells = {own.name: own.text(row, self._stats).strip().lower() for own in self._flags}
            if not _FLAGS.keys() >= {*cells.values()}:
                raise BadRow("has a label that is neither 0 nor 1")
            return [name for name, cell in cells.items() if _FLAGS[cell]]
        if isinstance(cell := self._cell(row), str):
            return [*filter(None, _SEPARATOR.split(cell))]
        if self._is_multi_hot:
            return [str(number) for number, flag in enumerate(cell) if _FLAGS[flag.lower()]]
        return [*filter(None, cell)]


class EachLabel(EncoderObjective):
    """Each label is a question of yes or no. The loss is the mean over them, as in transformers."""

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits, targets = self.model.logits(hidden, batch["lengths"]), batch["targets"]
        weights = (targets != IGNORED) / targets.shape[1]
        wanted = targets.clamp_min(0).to(logits.dtype)
        loss = F.binary_cross_entropy_with_logits(logits, wanted, weights, reduction="sum")
        return {"loss": loss} if self.training else {"loss": loss, "logits": logits}


def set_scores(found: Sequence[set[str]], wanted: Sequence[set[str]]) -> dict[str, float]:
    """`accuracy` is the share of texts with exactly the right labels."""
    pairs = [*zip(found, wanted, strict=True)]
    right = Counter(label for said, true in pairs for label in said & true)
    either = Counter(label for labels in (*found, *wanted) for label in labels)
    return {
        "accuracy": fmean(said == true for said, true in pairs),
        "micro_f1": share(2 * right.total(), either.total()),
        "macro_f1": fmean([2 * right[label] / either[label] for label in sorted(either)] or [0]),
    }

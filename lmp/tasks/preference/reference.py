"""Find how likely the replies are to the model that a run began with.

Beneath new adapters, that model is still there. A run of all the weights opens it once before it
builds its own, and keeps what it finds in the cache.
"""

import hashlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmp.data.cache import Metadata, cached
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.kernels.plain import IGNORED
from lmp.models.base import LanguageModel
from lmp.settings import Settings
from lmp.tasks.base import BATCH_TOKENS
from lmp.tasks.causal import scoring
from lmp.tasks.causal.scoring import Window
from lmp.tasks.spec import outline
from lmp.terminal import progress

_COMPARED_TENSORS = 8


class Pair(NamedTuple):
    chosen: Window
    rejected: Window
    reference: tuple[float, float] = (0.0, 0.0)

    @property
    def tokens(self) -> int:
        return self.chosen.scored + self.rejected.scored

    @property
    def longest(self) -> int:
        return max(self.chosen.scored, self.rejected.scored)


def log_probs(model: LanguageModel, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the log-probability of each sequence's targets."""
    hidden = model(inputs)
    if torch.compiler.is_compiling() or not hidden.is_cpu:
        return model.log_probs(hidden, targets).sum(1)
    scored = targets != IGNORED
    scored[0, 0] = True  # A batch of fillers must not become empty.
    found = model.log_probs(hidden[scored][None], targets[scored][None])[0]
    return found.new_zeros(targets.shape).masked_scatter(scored, found).sum(1)


def _open(source: str) -> Any:
    from lmp.interop.published import open_stored

    return open_stored(source)


def fingerprint(source: str) -> str:
    stored, sha256 = _open(source), hashlib.sha256()
    if stored.checkpoint:
        return stored.checksum
    declared = [*outline(stored.settings, stored.tokenizer.vocab_size).declarations.items()]
    for name, own in declared[:: max(1, len(declared) // _COMPARED_TENSORS)]:
        sha256.update(stored.fetch(name, own.size).float().contiguous().numpy().data)
    return sha256.hexdigest()


def with_log_probs(sets: Sequence[list[Pair]], settings: Settings[Any]) -> list[list[Pair]]:
    task = settings.task

    @cache
    def model() -> Any:
        try:
            if fingerprint(task.reference) != task.reference_sha256:
                raise InputError("It now has other weights.")
        except InputError as error:
            raise InputError(f"The run needs its reference, {task.reference}. {error}") from error
        device = settings.train.device
        device = device if device != "auto" and devices.is_present(device) else "auto"
        return _open(task.reference).build(torch.device(devices.choose_device(device)))

    def compute(windows: list[Window], folder: Path) -> Metadata:
        np.save(folder / "log_probs.npy", _in_batches(model(), windows))
        return {}

    found = []
    for pairs in sets:
        windows, sha256 = [side for pair in pairs for side in pair[:2]], hashlib.sha256()
        for window in windows:
            sha256.update(window.ids[window.start : window.end + 1].tobytes())
        values = []
        if windows:
            key = task.reference_sha256, sha256.hexdigest()
            folder, _ = cached("references", key, partial(compute, windows))
            values = np.load(folder / "log_probs.npy").reshape(-1, 2).tolist()
        found.append([Pair(*own[:2], (a, b)) for own, (a, b) in zip(pairs, values, strict=True)])
    return found


@torch.no_grad()
def _in_batches(model: LanguageModel, windows: list[Window]) -> np.ndarray:
    order = np.argsort([-window.scored for window in windows], kind="stable")
    values, done = np.zeros(len(windows), np.float32), 0
    with progress("Scoring the reference", len(windows)) as report:
        while done < len(order):
            length = windows[order[done]].scored
            batch = order[done : done + max(1, BATCH_TOKENS // length)]
            packed = scoring.pack([windows[number] for number in batch], length)
            inputs, targets = (torch.from_numpy(array).to(model.device) for array in packed)
            values[batch] = log_probs(model, inputs, targets).cpu().numpy()
            report(done := done + len(batch), f"{done / len(order):.0%}")
    return values

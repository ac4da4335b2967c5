"""Tell the user's callbacks what a run has logged, scored and saved."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from lmp.experiment.checkpoints import Checkpoints
from lmp.training.listeners import Listener

Callback = Callable[[int, Any], object]


@dataclass
class Callbacks(Listener):
    """Callbacks get plain numbers and paths, and never the model."""

    checkpoints: Checkpoints
    on_log: Callback | None = None
    on_score: Callback | None = None
    on_save: Callback | None = None
    error: Exception | None = None
    """A callback raised this, and it is raised again once the run is saved."""

    def __post_init__(self) -> None:
        self.reads_checkpoints = self.on_save is not None

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        for callback, prefix in ((self.on_log, "train/"), (self.on_score, "valid/")):
            part = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
            if part:
                self._call(callback, step, part)

    def saved(self, step: int) -> None:
        if self.on_save:
            self._call(self.on_save, step, self.checkpoints.at(step, ()).path)

    def _call(self, callback: Callback | None, step: int, value: object) -> None:
        if callback is None or self.error:
            return
        try:
            with _torch_restored():
                answer = callback(step, value)
        except Exception as error:
            answer, self.error = True, error
        self.wants_stop |= isinstance(answer, bool | np.bool_) and bool(answer)


@contextmanager
def _torch_restored() -> Iterator[None]:
    """Undo changes to the global options that decide a step's bits. Each step seeds torch anew."""
    mkldnn: Any = torch.backends.mkldnn  # On CUDA, each step sets its own precision.
    options: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (lambda: mkldnn.matmul.fp32_precision, partial(setattr, mkldnn.matmul, "fp32_precision")),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ]
    before = [get() for get, _ in options]
    try:
        yield
    finally:
        for (get, restore), value in zip(options, before, strict=True):
            if get() != value:
                restore(value)

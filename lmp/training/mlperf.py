"""Log a run's events in MLPerf's format, if `train.mlperf_log` is set."""

import json
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmp.experiment.metrics import MLPERF_LOG, append
from lmp.training.listeners import Listener
from lmp.training.loop import target_reached
from lmp.training.trainer import Trainer

_TYPES = {"start": "INTERVAL_START", "stop": "INTERVAL_END"}


class MlperfLog(Listener):
    """A block is the training since the last evaluation, plus the next one. Epochs count from 1."""

    def __init__(self, trainer: Trainer, epoch_steps: float, folder: Path, began: float) -> None:
        self._settings = trainer.settings
        self._state = trainer.state
        self._path = folder / MLPERF_LOG
        self._began = time.time() - (time.monotonic() - began)
        self._epoch_steps = epoch_steps
        self._is_scoring = False

    def started(self) -> None:
        """Log the start. The clock includes preparing the data and the model sized from it."""
        settings, train = self._settings, self._settings.train
        for key in ("init_start", "init_stop", "run_start"):
            self._write(key, at=self._began)
        self._write("seed", train.seed)
        self._write("max_sequence_length", settings.model.context)
        unit = "sequences" if train.batch_size else "tokens"
        self._write("global_batch_size", train.batch_size or train.batch_tokens, unit=unit)
        self._write("opt_name", settings.optim.kind)
        self._write("opt_base_learning_rate", settings.optim.lr)
        self._open_block()
        self._write("epoch_start", epoch_num=self._epoch(self._state.step + 1))

    def updated(self) -> None:
        if self._ends_epoch():
            self._write("epoch_stop", epoch_num=self._epoch(self._state.step))

    def scoring(self) -> None:
        self._is_scoring = True
        self._write("eval_start", epoch_num=self._epoch(self._state.step))

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._is_scoring:
            name = self._settings.train.best_by
            epoch = self._epoch(step)
            self._write("eval_accuracy", metrics[f"valid/{name}"], epoch_num=epoch, metric=name)
            self._write("eval_stop", epoch_num=epoch)

    def step_ended(self) -> None:
        """Close and open blocks and epochs."""
        step, finished = self._state.step, self._state.finished
        scored, self._is_scoring = self._is_scoring, False
        if finished and not self._ends_epoch():  # The score has just stopped the run.
            self._write("epoch_stop", epoch_num=self._epoch(step))
        if scored:
            every = self._settings.train.eval_every
            self._write("block_stop", first_epoch_num=self._epoch((step - 1) // every * every + 1))
        if finished:
            missed = target_reached(self._settings, self._state) is False
            self._write("run_stop", status="aborted" if missed else "success")
            return
        if scored:
            self._open_block()
        if self._ends_epoch():
            self._write("epoch_start", epoch_num=self._epoch(step + 1))

    def _open_block(self) -> None:
        count = round(self._settings.train.eval_every / self._epoch_steps, 3)
        first = self._epoch(self._state.step + 1)
        self._write("block_start", first_epoch_num=first, epoch_count=count)

    def _epoch(self, update: int) -> int:
        return 1 + math.floor((update - 1) / self._epoch_steps + 1e-9)

    def _ends_epoch(self) -> bool:
        step = self._state.step
        return step == self._settings.train.steps or self._epoch(step + 1) > self._epoch(step)

    def _write(self, key: str, value: Any = None, at: float | None = None, **metadata: Any) -> None:
        caller = {"file": Path(__file__).name, "lineno": sys._getframe(1).f_lineno}
        event = {
            "namespace": "",
            "time_ms": round(1000 * (at or time.time())),
            "event_type": _TYPES.get(key.rpartition("_")[2], "POINT_IN_TIME"),
            "key": key,
            "value": value,
            "metadata": caller | metadata,
        }
        append(self._path, f":::MLLOG {json.dumps(event)}\n".encode())

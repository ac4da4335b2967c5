"""Write the same metrics to `metrics.jsonl` and to TensorBoard's event files, once each."""

import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from lmp import sharing, storage
from lmp.config.overrides import as_toml
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.contents import EVENTS, RUN
from lmp.settings import Settings
from lmp.terminal import printable

MLPERF_LOG = "mlperf.log"


class MetricsLogger:
    def __init__(self, folder: Path, state: TrainState) -> None:
        """Resume from `state`, truncating the files to the sizes that they had then."""
        step, sizes = state.step, state.record_sizes
        self._metrics = folder / "metrics.jsonl"
        self._board = folder / "tensorboard"
        with storage.writing(folder):
            self._board.mkdir(exist_ok=True)
            self._metrics.touch()
            for path in self._files():
                if path == self._metrics or path.name in sizes:
                    os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
                else:
                    path.unlink()
        # A running TensorBoard needs a new file, and a START event to make it drop later steps.
        self._events = self._board / f"events.out.tfevents.{time.time_ns()}.lmp"
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        append(self._metrics, json.dumps({"step": step, **values}).encode() + b"\n")
        tagged = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.summary(step, Summary(value=tagged))

    def text(self, step: int, tag: str, text: str) -> None:
        value = Summary.Value(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DT_STRING
        # TensorBoard renders Markdown, which leaves only an indented block as it is.
        block = "".join(f"    {line}\n" for line in printable(text).split("\n"))
        value.tensor.string_val.append(block.encode())
        self.summary(step, Summary(value=[value]))

    def settings(self, step: int, settings: Settings) -> None:
        """Log the settings as text, and for the HParams tab, which adds the latest scores."""
        shared = {name: sharing.table(name, own) for name, own in settings.tables().items()}
        self.text(step, "config", as_toml(shared))
        given = sharing.settings(
            {k: v for k, v in settings.select().items() if v not in (None, [])}
        )
        values = {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in given.items()}
        self.summary(step, hparams_pb(values, trial_id=printable(self._board.parent.name)))

    def summary(self, step: int, summary: Summary) -> None:
        self._event(step=step, summary=summary)

    def sizes(self) -> dict[str, int]:
        """Flush the files for a checkpoint, and return their sizes."""
        with storage.writing(self._metrics):
            for path in (self._metrics, self._events, *self._mlperf_log()):
                storage.flush(path)
            return {path.name: path.stat().st_size for path in self._files()}

    def _files(self) -> list[Path]:
        return [self._metrics, *self._mlperf_log(), *EVENTS.own_files(self._board)]

    def _mlperf_log(self) -> list[Path]:
        return list(filter(RUN.may_write, self._metrics.parent.glob(MLPERF_LOG)))

    def _event(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append(self._events, record.getvalue())


def append(path: Path, data: bytes) -> None:
    with storage.writing(path), path.open("ab") as file:
        file.write(data)

"""Send a run's metrics to Weights & Biases or MLflow, from a thread that training never waits for.

`tracker.json` holds the id of the tracked run and the last step that was sent. A resumed run goes
on from there, and first sends whatever `metrics.jsonl` has beyond that step.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from lmp import sharing, storage
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import Experiment
from lmp.experiment.history import Line, read_metrics
from lmp.settings import Overrides, Settings, without_none
from lmp.terminal import log
from lmp.training.listeners import Listener

FORMAT = 1
_PROJECT = "lmp"
_PARTING_SECONDS = 60
# By default, wandb also sends the command line, paths, the host's name, git's state and the output.
_NOTHING_PERSONAL: dict[str, Any] = {
    "console": "off",
    "host": "",
    "program": "lmp",
    "docker": "",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Wandb:
    only_queues = True
    """What it is given is sure to have been sent only when it closes. It ignores a step twice."""

    def __init__(self, name: str, settings: Overrides, known: str | None) -> None:
        import wandb
        from requests.utils import get_netrc_auth

        options = wandb.setup().settings
        if options.mode == "disabled":
            raise RuntimeError("wandb is disabled.")
        has_key = options.api_key or options.identity_token_file or get_netrc_auth(options.base_url)
        if not (has_key or options.mode in ("offline", "dryrun")):
            raise RuntimeError("wandb has no login. Run wandb login, or set WANDB_MODE=offline.")
        # In the working directory, its files might be read as DATA.
        folder = Path(os.environ.get("WANDB_DIR") or storage.experiments_root() / ".trackers")
        folder.mkdir(parents=True, exist_ok=True)
        self.id = known or uuid.uuid4().hex[:16]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            dir=folder,
            name=name,
            id=self.id,
            resume="allow",
            reinit="create_new",
            config=settings,
            settings=wandb.Settings(login_timeout=1, **_NOTHING_PERSONAL),
        )

    def send(self, step: int, values: Line) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


class Mlflow:
    only_queues = False

    def __init__(self, name: str, settings: Overrides, known: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        # The runs of a sweep would race to create a local database, and the experiment.
        with storage.lock(storage.cache_root() / "mlflow", wait=True):
            self._client = client = MlflowClient()
            if not known:
                project = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
                found = client.get_experiment_by_name(project)
                number = found.experiment_id if found else client.create_experiment(project)
        if known:
            client.update_run(known, "RUNNING")
        else:
            known = client.create_run(number, run_name=name).info.run_id
            client.log_batch(known, params=[Param(k, str(v)[:500]) for k, v in settings.items()])
        self.id = str(known)

    def send(self, step: int, values: Line) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self._client.log_batch(self.id, [Metric(k, v, now, step) for k, v in values.items()])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


_CLIENTS: dict[str, Any] = {"wandb": Wandb, "mlflow": Mlflow}


class Feed(Listener):
    """This feeds one tracked run. No failure of it reaches the caller."""

    def __init__(self, experiment: Experiment, settings: Settings, state: TrainState) -> None:
        self._experiment, self._settings, self._state = experiment, settings, state
        self._path = experiment.path / "tracker.json"
        self._queue: SimpleQueue[Line | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send_all, daemon=True)

    def start(self, kind: str | None) -> None:
        """Without a `kind`, the run keeps the tracker that it had, if any."""
        with _only_warning():
            self._stored = storage.read_versioned(self._path, FORMAT) if self._path.exists() else {}
            if kind and kind != self._stored.get("kind"):
                self._store(format=FORMAT, kind=kind, id=None, step=-1)
            if not self._stored or (
                self._state.finished and self._stored["step"] >= self._state.step
            ):
                return
            self._client = _CLIENTS[self._stored["kind"]]
            import_module(self._stored["kind"])  # Two threads that both import can deadlock.
            for line in read_metrics(self._experiment.path):
                if line["step"] <= self._state.step:
                    self._queue.put(line)
            self._thread.start()

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._queue.put({"step": step, **metrics})

    def close(self) -> None:
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(_PARTING_SECONDS)
        with _only_warning():
            if self._thread.is_alive():
                raise TimeoutError(f"It was not done {_PARTING_SECONDS} seconds after the run.")

    def _send_all(self) -> None:
        with _only_warning():
            settings = sharing.settings(without_none(self._settings.select()))
            tracker = self._client(self._experiment.name, settings, self._stored["id"])
            self._store(id=tracker.id)
            sent = self._stored["step"]
            while line := self._queue.get():
                if (step := line.pop("step")) > sent:
                    tracker.send(sent := step, line)
                    if not tracker.only_queues:
                        self._store(step=sent)
            tracker.close(self._state.finished)
            self._store(step=sent)

    def _store(self, **changes: Any) -> None:
        self._stored |= changes
        storage.write_json(self._path, self._stored)


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(
            f"The tracker failed, which does not affect training: {error}\n"
            "To send it what it has missed, repeat the run's command."
        )

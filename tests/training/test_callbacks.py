"""Callbacks and trackers. The trackers' real clients run offline, and with their telemetry off."""

import json
import os
import socket
import struct
import sys

import pytest
import torch

import lmp
from tests.support import (
    TINY,
    folder,
    interrupted_at,
    kept_steps,
    metrics,
    run,
    train,
    weight_bytes,
)

pytestmark = pytest.mark.usefixtures("exp")
OFTEN = {"model.dropout": 0.1, "train.eval_every": 2, "train.save_every": 2, "train.keep": 9}


@pytest.fixture
def plain(text, exp):
    train(text, "plain", OFTEN)
    return weight_bytes("plain")


def test_callbacks_get_what_is_logged_and_cannot_disturb_the_bits(text, plain):
    logged, scored, saved = [], [], []

    def meddle(step, values):
        logged.append((step, values.pop("loss")))
        torch.manual_seed(step)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        return 1  # Only True stops a run.

    def score(step, scores):
        scored.append((step, scores["loss"]))
        scores["loss"] = 0

    def load(step, path):
        saved.append((step, lmp.load("run").step, (path / "model.safetensors").exists()))

    lmp.train(text, name="run", settings=TINY | OFTEN, on_log=meddle, on_score=score, on_save=load)
    assert weight_bytes("run") == plain
    assert (logged, scored) == (metrics("plain", "train/loss"), metrics("plain", "valid/loss"))
    assert saved == [(step, step, True) for step in kept_steps("run")]


@pytest.mark.parametrize(("which", "step"), [("on_log", 3), ("on_score", 4), ("on_save", 4)])
def test_a_callback_stops_a_run_that_then_resumes_exactly(text, plain, which, step):
    result = lmp.train(text, name="run", settings=TINY | OFTEN, **{which: lambda at, _: at >= 3})
    assert (result["finished"], result["step"], kept_steps("run")[-1]) == (False, step, step)
    assert lmp.train(name="run")["finished"]
    assert weight_bytes("run") == plain


def test_a_run_is_saved_before_a_callbacks_error_is_raised(text):
    with pytest.raises(ZeroDivisionError):
        lmp.train(text, name="run", settings=TINY, on_log=lambda step, _: 1 / (3 - step))
    assert kept_steps("run")[-1] == 3


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        **{f"WANDB{part}_DIR": tmp_path for part in ("", "_CACHE", "_CONFIG", "_DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def in_mlflow(_):
    from mlflow import MlflowClient

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("lmp").experiment_id])
    assert (tracked.info.run_name, tracked.info.status) == ("run", "FINISHED")
    assert tracked.data.params["model.width"] == "32"
    return {
        tag: [(own.step, own.value) for own in client.get_metric_history(tracked.info.run_id, tag)]
        for tag in tracked.data.metrics
    }


def in_wandb(root):
    from wandb.proto.wandb_internal_pb2 import Record

    sys.modules["wandb"].teardown()
    found, ids = {}, set()
    for path in root.glob("wandb/offline-run-*/*.wandb"):
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            ids.add(record.run.run_id)
            for item in record.history.item:
                point = record.history.step.num, json.loads(item.value_json)
                found.setdefault(item.key or item.nested_key[0], []).append(point)
    assert len(ids - {""}) == 1
    return {tag: sorted(points) for tag, points in found.items() if "/" in tag}


def leveldb_records(data):
    """An offline run is a 7-byte header and then a LevelDB log. These fit its first block."""
    assert len(data) < 2**15
    at = 7
    while at < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, at)
        yield data[at + 7 : (at := at + 7 + length)]


def assert_all_sent(found):
    lines = (folder("run") / "metrics.jsonl").read_text().splitlines()
    tags = {tag for line in lines for tag in json.loads(line)} - {"step"}
    assert found.keys() == tags
    for tag in (tag for tag in tags if "per_second" not in tag):
        assert found[tag] == metrics("run", tag), tag


@pytest.mark.parametrize(("tracker", "read"), [("mlflow", in_mlflow), ("wandb", in_wandb)])
def test_a_tracker_gets_each_value_once_across_a_resume(
    text, plain, offline, tmp_path, tracker, read
):
    with interrupted_at(3):
        train(text, "run", OFTEN, "--tracker", tracker, status=130)
    # As after a kill, the tracker is ahead of the newest checkpoint.
    (folder("run") / "checkpoints" / "step-00000003").rename(tmp_path / "lost")
    assert "tracker failed" not in run("train", "--name", "run").stderr
    assert weight_bytes("run") == plain
    assert_all_sent(read(tmp_path))


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_tracker_gets_nothing_personal(text, offline, tmp_path, monkeypatch, tracker):
    monkeypatch.setattr(socket, "gethostname", lambda: "alices-laptop")
    monkeypatch.setattr(sys, "argv", ["/home/alice/bin/lmp", "train", "--alices-flag"])
    for variable in ("USER", "LOGNAME", "USERNAME"):
        monkeypatch.setenv(variable, "alice")
    story = tmp_path / "alices-client" / "story.txt"
    story.parent.mkdir()
    story.write_bytes(text.read_bytes())
    assert "tracker failed" not in train(story, "run", {}, "--tracker", tracker).stderr

    if tracker == "wandb":
        sys.modules["wandb"].teardown()
        files = [
            *tmp_path.glob("wandb/offline-*/*.wandb"),
            *tmp_path.glob("wandb/offline-*/files/*"),
        ]
    else:
        files = [path for path in (tmp_path / "mlruns").rglob("*") if path.is_file()]
    sent = b"".join(path.read_bytes() for path in files)
    assert b"story.txt" in sent
    assert b"alice" not in sent
    if tracker == "wandb":  # MLflow's local store notes its own place.
        assert str(tmp_path).encode() not in sent
        assert sys.executable.encode() not in sent


def test_a_failed_tracker_ends_nothing_and_catches_up_later(text, plain, offline, tmp_path):
    (tmp_path / "mlruns").write_text("This is in the way of the store.")
    assert "The tracker failed" in train(text, "run", OFTEN, "--tracker=mlflow").stderr
    assert weight_bytes("run") == plain
    (tmp_path / "mlruns").unlink()
    assert "tracker failed" not in train(text, "run", OFTEN, "--tracker=mlflow").stderr
    assert_all_sent(in_mlflow(tmp_path))


def test_a_missing_client_is_named_before_training(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        assert "pip install wandb" in train(text, "run", {}, "--tracker=wandb", status=2).stderr
    assert not folder("run").exists()


def test_mlflow_gets_step_0_and_any_name_of_a_validation_set(text, offline, tmp_path):
    (odd := tmp_path / "copy (1).txt").write_text("Another text, to validate on. " * 9)
    sets = "--valid", text, "--valid", odd
    done = train(
        text,
        "run",
        {"data.keep_apart": False, "train.eval_at_start": True},
        *sets,
        "--tracker=mlflow",
    )
    assert "tracker failed" not in done.stderr
    found = in_mlflow(tmp_path)
    assert found["valid/loss"] == metrics("run", "valid/loss")
    assert found["valid/loss"][0][0] == 0
    assert any("copy" in tag for tag in found)

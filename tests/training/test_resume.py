import shutil
import signal

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests.support import (
    after_step,
    folder,
    interrupted_at,
    kept_steps,
    metrics,
    prose,
    run,
    run_json,
    snapshot,
    train,
    weight_bytes,
    weights,
)

pytestmark = pytest.mark.usefixtures("exp")

RUN = {
    "train.steps": 20,
    "model.dropout": 0.2,
    "schedule.warmup_steps": 4,
    "train.eval_every": 7,
    "train.average_ratio": 0.3,
}
TAGS = ("train/loss", "train/lr", "train/grad_norm", "valid/loss")


class Killed(BaseException):
    pass


def kill(_):
    raise Killed


def assert_same_run(name, other):
    assert weight_bytes(name) == weight_bytes(other)
    for tag in TAGS:
        assert metrics(name, tag) == metrics(other, tag) != []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.precision": "bf16", "model.tied": True},
        {"train.precision": "fp16", "optim.kind": "adamw"},
        {"train.kernels": False, "optim.kind": "sgd", "train.micro_batch_size": 3},
        {"train.recompute": True, "optim.kind": "adam"},
    ],
)
def test_stopping_anywhere_changes_nothing(tmp_path, text, settings):
    # 320 tokens make an epoch of exactly five steps.
    short = tmp_path / "short.txt"
    short.write_text(prose(50).encode("ascii", "ignore").decode()[:319])
    train(short, "whole", RUN | settings, "--valid", text)
    for step in (2, 5, 8, 17):  # in warmup, at an epoch's end, within one, and while averaging
        with interrupted_at(step):
            train(short, "broken", RUN | settings, "--valid", text, status=130)
        assert kept_steps("broken")[-1] == step
    assert "Warning: These" not in run("train", "--name", "broken").stderr
    assert_same_run("broken", "whole")
    for name, average in weights("whole", part="average").items():
        assert average.equal(weights("broken", part="average")[name])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_says_how_to_go_on(text, number):
    with interrupted_at(3, number):
        result = train(text, "my run", status=128 + number)
    assert "lmp train --name 'my run'" in result.stderr
    assert kept_steps("my run") == [2, 3]


def test_steps_after_the_last_save_are_recorded_once(text):
    settings = RUN | {"train.save_every": 10}
    train(text, "whole", settings)
    with after_step(13, kill), pytest.raises(Killed):
        train(text, "killed", settings)
    assert metrics("killed", "train/loss")[-1][0] == 12
    train(text, "killed", settings)
    assert_same_run("killed", "whole")
    files = sorted((folder("killed") / "tensorboard").iterdir())
    events = [event for file in files for event in EventFileLoader(str(file)).Load()]
    found = [(value.tag, event.step) for event in events for value in event.summary.value]
    assert len(found) == len(set(found))
    assert [step for tag, step in found if tag == "train/loss"] == list(range(1, 21))
    assert {"config", "sample", "valid/loss"} <= {tag for tag, _ in found}


def test_a_run_killed_before_its_first_save_starts_again(text):
    train(text, "whole")
    with after_step(2, kill), pytest.raises(Killed):
        train(text, "killed")
    train(text, "killed")
    assert_same_run("killed", "whole")


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"optim.lr": 0.5}, "optim.lr: 0.02 -> 0.5"),
        ({"train.steps": 7}, "train.steps: 6 -> 7"),
        ({"train.steps": None, "train.tokens": 999}, "train.tokens: not set -> 999"),
        ({"train.seed": 1}, "train.seed: 0 -> 1"),
        ({"tokenizer.kind": "bpe"}, 'tokenizer.kind: "char" -> "bpe"'),
        ({"data.document": "line"}, "data.document"),
    ],
)
def test_other_settings_are_refused(text, finished, change, shown):
    with interrupted_at(99 if finished else 3):
        train(text, "run", {"optim.lr": 0.02}, status=0 if finished else 130)
    before = snapshot(folder("run"))
    assert shown in train(text, "run", change, status=2).stderr
    assert snapshot(folder("run")) == before


def test_text_may_move_but_not_change(tmp_path, text):
    train(text, "whole")
    moved = shutil.copy(text, tmp_path / "moved.txt")
    with interrupted_at(2):
        train(text, "run", status=130)
    with interrupted_at(4):
        train(moved, "run", status=130)
    moved.write_bytes(text.read_bytes().replace(b"cat", b"rat"))
    assert "other text" in run("train", "--name", "run", status=2).stderr
    assert "other text" in train(text, "run", None, "--valid", moved, status=2).stderr
    assert "other text" in train(moved, "whole", status=2).stderr
    train(text, "run")
    assert_same_run("run", "whole")


def test_intervals_change_freely_and_execution_with_a_notice(text):
    train(text, "whole")
    with interrupted_at(2):
        train(text, "run", status=130)
    with interrupted_at(4):
        result = train(text, "run", {"train.eval_every": 1, "train.save_every": 1}, status=130)
    assert "Warning" not in result.stderr
    result = train(text, "run", {"train.micro_batch_size": 1})
    assert "train.micro_batch_size: 4 -> 1" in result.stderr
    expected = [pytest.approx(row, rel=1e-4) for row in metrics("whole", "train/loss")]
    assert metrics("run", "train/loss") == expected


def test_the_scoring_interval_is_fixed_under_early_stopping(text):
    train(text, "run", {"train.patience": 2, "train.eval_every": 2})
    assert "eval_every" in train(text, "run", {"train.eval_every": 3}, status=2).stderr


def test_a_finished_run_says_so(text):
    train(text, "run", {"train.steps": None}, "--tokens", "0.5k")
    before = snapshot(folder("run"))
    assert "finished" in train(text, "run", {"train.steps": None}, "--tokens", "500").stderr
    assert run_json("train", "--name", "run")["step"] == 8
    assert snapshot(folder("run")) == before


def test_the_stored_config_reproduces_the_run(text, monkeypatch, tmp_path):
    monkeypatch.chdir(text.parent)
    run("train", text.name, "--name", "old", "--epochs", "0.5", "--set", "model.dropout=.1")
    monkeypatch.chdir(tmp_path)
    config = folder("old") / "config.toml"
    assert "auto" not in config.read_text()
    run("train", "--config", config, "--name", "new")
    assert_same_run("new", "old")
    assert (folder("new") / "config.toml").read_text() == config.read_text()

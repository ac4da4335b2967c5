import hashlib
import json
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from lmp import storage
from lmp.config import overrides
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import default_name
from lmp.experiment.metrics import MetricsLogger
from tests.support import ONE_CHECKPOINT, checkpoints, folder, run, run_json, snapshot, train

pytestmark = pytest.mark.usefixtures("exp")

VERSIONED = ["manifest.json", "tokenizer/description.json", "checkpoints/step-00000006/state.json"]


@pytest.mark.parametrize("name", ["../x", "a/../../b", "/tmp/x", "a:b", "..", "", "a\x1b[2J"])
def test_a_name_cannot_leave_the_folder(tmp_path, text, name):
    for command in (["train", text, "--name"], ["tokenize", text, "--name"], ["generate"]):
        assert "\x1b" not in run(*command, name, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_moved_folder_needs_nothing_outside_it(tmp_path, text, monkeypatch):
    copy = shutil.copy(text, tmp_path / "copy.txt")
    train(copy, "run")
    expected = run_json("eval", "run", text), run_json("generate", "run")
    copy.unlink()
    shutil.move(folder("run"), tmp_path / "elsewhere/renamed")
    monkeypatch.setenv("LMP_EXP_DIR", str(tmp_path / "elsewhere"))
    assert (run_json("eval", "renamed", text), run_json("generate", "renamed")) == expected
    assert "NEW_PATH" in run("eval", "renamed", status=2).stderr


def test_the_folder_holds_what_is_promised_and_no_pickle(text):
    train(text, "run")
    entries = {"config.toml", "manifest.json", "metrics.jsonl"}
    entries |= {"tokenizer", "tensorboard", "logs", "checkpoints"}
    assert {path.name for path in folder("run").iterdir()} == entries
    assert {path.suffix for path in checkpoints("run")[0].iterdir()} == {".safetensors", ".json"}
    assert "validation loss" in (folder("run") / "logs/rank-0.log").read_text()


@pytest.mark.parametrize("file", VERSIONED)
def test_a_newer_format_is_refused(text, file):
    train(text, "run")
    path = folder("run") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    before = snapshot(folder("run"))
    for command in (["eval"], ["train", "--name"]):
        assert "Upgrade lmp" in run(*command, "run", status=2).stderr
    assert snapshot(folder("run")) == before


@pytest.mark.parametrize("content", [None, "", "[]", '{"format": 1}', "\0\xff", "[" * 10**5])
def test_any_damaged_file_gives_a_clear_error(text, content):
    train(text, "run", ONE_CHECKPOINT)
    for file in [*VERSIONED, "config.toml", "tokenizer/vocabulary.json"]:
        path = folder("run") / file
        sound = path.read_bytes()
        path.unlink() if content is None else path.write_text(content)
        assert str(folder("run")) in run("generate", "run", status=2).stderr
        path.write_bytes(sound)


def test_an_edited_config_is_noticed(text):
    train(text, "run")
    config = folder("run") / "config.toml"
    config.write_text(config.read_text().replace("layers = 2", "layers = 1"))
    assert "model.layers: 2 -> 1" in run("eval", "run", status=2).stderr


@pytest.mark.parametrize("key", ["log_every", "eval_every", "save_every"])
def test_a_line_deleted_from_the_config_is_named(text, key):
    train(text, "run")
    shutil.rmtree(folder("run") / "checkpoints")
    config = folder("run") / "config.toml"
    config.write_text(re.sub(f"{key} = .*", "", config.read_text()))
    assert f"train.{key}" in run("train", "--name=run", status=2).stderr


@pytest.mark.parametrize("content", [b"[1]", b"7"])
def test_a_forged_tokenizer_gives_a_clear_error(text, content):
    run("tokenize", text, "--name=t", "--kind=char")
    (folder("t") / "tokenizer/vocabulary.json").write_bytes(content)
    path = folder("t") / "tokenizer/description.json"
    forged = storage.read_sealed(path, 1) | {"sha256": hashlib.sha256(content).hexdigest()}
    storage.write_sealed(path, forged)
    assert "damaged" in run("tokenize", "--name=t", "--encode", stdin="a", status=2).stderr


@pytest.mark.parametrize("link", ["metrics.jsonl", "logs/rank-0.log", "tensorboard"])
def test_links_in_a_strangers_folder_are_not_followed(tmp_path, text, link):
    train(text, "run")
    shutil.rmtree(folder("run") / "checkpoints")
    shutil.move(folder("run") / link, tmp_path / "private")
    (folder("run") / link).symlink_to(tmp_path / "private")
    before = snapshot(tmp_path)
    assert "is a link" in run("train", "--name", "run", status=2).stderr
    assert snapshot(tmp_path) == before


def test_users_text_stays_text(tmp_path, text):
    hostile = shutil.copy(text, tmp_path / 'a"\n[bold]\x1b[31m<img>.txt')
    result = train(hostile, "run")
    assert "[bold]\\x1b[31m" in result.stderr
    assert "\x1b" not in result.output + (folder("run") / "logs/rank-0.log").read_text()
    assert overrides.from_file(folder("run") / "config.toml")["data.train"] == [str(hostile)]

    MetricsLogger(tmp_path, TrainState()).text(1, "sample", "```\n# big\r<img>")
    *_, event = EventFileLoader(str(next((tmp_path / "tensorboard").iterdir()))).Load()
    assert event.summary.value[0].tensor.string_val == [b"    ```\n    # big\\r<img>\n"]


def test_default_names_follow_the_data_and_the_settings():
    data = {"data.train": ["corpora/my plays/train.txt"]}
    assert default_name(data, None) == "my-plays"
    assert default_name(data | {"train.keep": 9}, None) == "my-plays"
    assert (
        default_name(data | {"train.steps": 50, "optim.lr": 0.1}, None) == "my-plays-lr0.1-50steps"
    )
    assert default_name({"data.train": ["builtin:python"], "--time": 90}, None) == "python-1m30s"
    assert len({default_name(data | {"optim.clip": clip}, None) for clip in (1, 2)}) == 2

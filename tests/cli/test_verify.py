import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from lmp import storage
from lmp.experiment.folder import Experiment
from tests.support import checkpoints, flags, folder, run, run_json, snapshot, spawn, train

pytestmark = pytest.mark.usefixtures("exp")

SETTINGS = {"model.dropout": 0.1, "train.save_every": 2, "train.average_ratio": 0.5}


@pytest.fixture
def own_text(text, tmp_path):
    """The text of a run that is called "run", and has checkpoints at steps 2, 4 and 6."""
    train(copy := shutil.copy(text, tmp_path / "own.txt"), "run", SETTINGS)
    return copy


def failures(*more):
    result = json.loads(run("verify", "run", *more, "--json", status=1).stdout)
    assert not result["passed"]
    return {check["check"]: check["detail"] for check in result["checks"] if not check["passed"]}


def reseal(path, change):
    """Edit a file as someone would who also mends its checksum."""
    stored = storage.read_sealed(path, 99)
    change(stored)
    storage.write_sealed(path, stored)


def nudge_a_weight(checkpoint):
    file = checkpoint / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    tensors["final_norm"][0] = tensors["final_norm"][0].nextafter(tensors["final_norm"][0] + 1)
    save_file(tensors, file)
    checksum = storage.file_sha256(file)
    reseal(checkpoint / "state.json", lambda state: state["sha256"].update(model=checksum))


def test_an_honest_run_passes_and_is_left_as_it_was(own_text):
    before = snapshot(folder("run"))
    assert "From step 4 to 6, the weights match bit for bit" in run("verify", "run").stdout
    result = run_json("verify", "run", "--all")
    assert result["passed"]
    assert [check["check"] for check in result["checks"]].count("replay") == 3
    assert snapshot(folder("run")) == before


@pytest.mark.parametrize(("start", "first"), [("--init-from", 0), ("--branch-from", 6)])
def test_a_lone_checkpoint_is_replayed_from_the_origin(own_text, start, first):
    lone = ["--steps=9", "--set=train.keep=1", "--set=train.eval_every=9"]
    lone += ["--set=schedule.decay_ratio=1"]
    run("train", own_text, start, "run", "--name=next", *lone)
    assert f"From step {first} to 9, the weights match" in run("verify", "next").stdout


def test_a_changed_byte_fails(own_text):
    file = checkpoints("run")[0] / "optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert str(file) in failures()["checkpoints"]


def test_one_changed_bit_fails_even_with_its_checksum_mended(own_text):
    nudge_a_weight(checkpoints("run")[-1])
    detail = failures()["replay"]
    assert "model/final_norm" in detail
    assert "the run was altered, or" in detail
    assert "source code under the same version" in detail


def test_a_mismatch_names_what_differs_in_the_environment(own_text):
    nudge_a_weight(last := checkpoints("run")[-1])
    reseal(last / "state.json", lambda state: state["progress"]["conditions"].update(torch="1.0"))
    assert 'torch: "1.0" -> ' in failures()["replay"]


def test_changed_settings_fail_even_with_the_manifest_mended(own_text):
    config = folder("run") / "config.toml"
    config.write_text(config.read_text().replace("seed = 0", "seed = 1"))
    assert "train.seed: 0 -> 1" in failures()["settings"]
    reseal(folder("run") / "manifest.json", lambda m: m["settings"].update({"train.seed": 1}))
    assert list(failures()) == ["replay"]


def test_text_may_move_but_not_change(own_text, text):
    before = own_text.stat()
    own_text.write_bytes(own_text.read_bytes().replace(b"cat", b"rat", 1))
    os.utime(own_text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "not the text that the run began with" in failures()["data"]
    own_text.unlink()
    assert "give it as DATA" in failures()["data"]
    assert run_json("verify", "run", text)["passed"]


def test_a_run_in_training_is_refused(own_text):
    with Experiment("run").locked():
        assert "being trained" in run("verify", "run", status=2).stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_is_replayed_under_its_own_strategy(text, processes):
    # fsdp rounds the gradient's norm in its own way, which shows only in steps that are clipped.
    settings = flags(SETTINGS | {"optim.clip": 0.01, "train.steps": 24, "train.save_every": 12})
    spread = ["train-ddp", "--nproc", processes, "--strategy=fsdp", text, "--name=run", *settings]
    for command in (spread, ["verify", "run"]):
        with spawn(*command) as process:
            shown, errors = process.communicate()
        assert process.returncode == 0, shown + errors
    assert "From step 12 to 24, the weights match bit for bit" in shown

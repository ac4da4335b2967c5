"""Each run of each release opens, scores, exports and resumes on the split that it began with."""

import json
import shutil
import sys

import pytest
from click.testing import CliRunner
from gguf import GGUFReader
from safetensors.numpy import load_file

import lmp
from tests.release.plan import RUNS, STEPS
from tests.release.support import COMMANDS, losses
from tests.support import folder, run, run_json

TASKS = ["causal", "chat", "bert", "electra", "classify", "tag", "span", "gnmt"]
# A release took these from a sample of the validation text.
BEST = ("best_step", "best_loss", "best_score", "best_bits_per_byte")


@pytest.fixture(params=RUNS)
def old(request, release):
    return release.old_run(request.param)


def test_a_run_opens_scores_and_generates_as_it_did(old, release):
    for asked in old["answers"]:
        release.assert_same_answer(asked)
    loaded = old["loaded"]
    model = lmp.load(f"{old['stopped']}:last", device="cpu")
    assert 0 < model.step == loaded["step"] < STEPS
    assert model.encode(loaded["text"]) == loaded["ids"]
    assert model.decode(loaded["ids"]) == loaded["decoded"]


def test_a_stopped_run_is_finished_by_the_command_that_began_it(old, release):
    assert run_json(*old["command"])["name"] == old["stopped"]
    release.assert_ends_like(old, old["stopped"])


@pytest.mark.parametrize("name", ["causal", "chat", "translate", "span", "copies", "splits"])
def test_a_stopped_run_is_finished_by_its_name_from_the_releases_cache(
    name, release, tmp_path, monkeypatch
):
    old = release.old_run(name)
    shutil.copytree(release.folder / "cache", tmp_path / "cache")
    monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / "cache"))
    run("train", "--name", old["stopped"])
    release.assert_ends_like(old, old["stopped"])


@pytest.mark.parametrize("name", [*TASKS, "unigram", "words", "imported", "branch", "prepared"])
def test_a_finished_run_is_listed_and_left_as_it_is_and_its_settings_start_another(name, release):
    old = release.old_run(name)
    release.assert_same_answer(old["listed"], varying=[*BEST, "path", "settings"])
    run(*old["command"], "--name", name)
    release.assert_same_answer(old["final"])
    assert losses(folder(name)) == losses(release.folder / "exp" / name)
    again = run_json("train", "--config", folder(name) / "config.toml", "--name", "again")
    assert again["settings"]["model"].items() >= old["settings"]["model"].items()
    assert max(losses(folder("again"))) == STEPS


def exported_weights(path):
    if path.suffix == ".gguf":
        return {tensor.name: tensor.data for tensor in GGUFReader(path).tensors}
    return {
        (file.parent.relative_to(path), name): values
        for file in path.rglob("*.safetensors")
        for name, values in load_file(file).items()
    }


def test_a_run_is_exported_as_the_same_model(old, release, tmp_path, monkeypatch):
    # The tests in tests/interop have transformers check exports, which takes a while.
    monkeypatch.setitem(sys.modules, "transformers", None)
    for kind in old["exports"]["formats"]:
        out = tmp_path / f"{old['name']}.{kind}"
        run("export", old["name"], "--checkpoint", "last", "--format", kind, "--out", out)
        released = exported_weights(release.folder / "exports" / out.name)
        today = exported_weights(out)
        assert released
        assert today.keys() == released.keys()
        for name, values in released.items():
            assert abs(today[name] - values).max() < 1e-6, name
    if asked := old["exports"]["answer"]:
        release.assert_same_answer(asked)
        command = ["generate", str(tmp_path / f"{old['name']}.hf"), *asked["command"][2:]]
        release.assert_same_answer(asked | {"command": command})


@pytest.mark.parametrize("name", ["causal", "classify", "copies", "splits", "secrets"])
def test_a_runs_files_and_data_are_verified(name, release):
    """Only the replay may fail, since it asks for the release's very bits."""
    stopped = release.old_run(name)["stopped"]
    checks = json.loads(CliRunner().invoke(COMMANDS, ["verify", stopped, "--json"]).stdout)[
        "checks"
    ]
    passed = {check["check"] for check in checks if check["passed"]}
    assert passed >= {"settings", "tokenizer", "checkpoints", "data"}


@pytest.mark.parametrize("name", ["causal", "copies", "splits"])
def test_a_branch_goes_on_as_its_parent_did(name, release):
    old = release.old_run(name)
    run("train", "--branch-from", f"{name}:4", "--name", "longer")
    parent = losses(folder(name))
    assert losses(folder("longer"))[5] == pytest.approx(parent[5], rel=1e-3)
    scored = run_json("eval", "longer", "--checkpoint", "last")
    assert scored["tokens"] == old["final"]["result"]["tokens"]


def test_a_run_is_found_by_its_command_though_the_recipe_was_retuned(release):
    asked = release.record["by_recipe"]
    name = asked["result"]["name"]
    release.copy_run(name)
    assert run_json(*asked["command"])["name"] == name
    assert losses(folder(name)) == losses(release.folder / "exp" / name)


@pytest.mark.parametrize("section", ["task", "model", "tokenizer", "optim"])
def test_the_release_has_made_a_run_of_every_kind(section, release):
    """If this fails for a new release, add a run to `plan.RUNS`."""
    made = {old["settings"][section]["kind"] for old in release.record["runs"].values()}
    assert made >= {*release.record["settings"][f"{section}.kind"]}

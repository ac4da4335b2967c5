"""Today's code opens, scores, exports, resumes and reproduces the runs of each release."""

import hashlib
import json
import sys
from types import SimpleNamespace

import pytest

import lmp
from tests.release.plan import RUNS, TOKENIZERS
from tests.release.support import assert_kept
from tests.support import folder, run, run_json, snapshot

PLACE_AND_TIME = ("name", "path", "seconds")
BEST = ("best_step", "best_loss")
SPEEDS = ("train/tokens_per_second", "train/flops_per_second")


@pytest.fixture(params=RUNS)
def old(request, release, exp):
    """The record of a run, whose unbroken and stopped folders are copied into `exp`."""
    if request.param not in release.record["runs"]:
        pytest.skip("This release could not make such a run.")
    old = SimpleNamespace(name=request.param, **release.record["runs"][request.param])
    release.copy_runs([old.name, old.stopped, *old.parents], exp)
    return old


def assert_same_answers(*questions, varying=()):
    __tracebackhide__ = True
    for asked in questions:
        answer = json.loads(run(*asked["command"], "--json", stdin=asked["stdin"]).stdout)
        assert_kept(asked["result"], answer, varying, f"lmp {' '.join(asked['command'])}: result")


def digests(path, metadata=None):
    """Map the name of each file to a digest of its bytes, which reads well in a failure.

    The order of the keys in a config.json means nothing, so it is left out. A safetensors file
    that has no metadata is taken to have `metadata`, if that is given.
    """
    files = snapshot(path) if path.is_dir() else {path: path.read_bytes()}
    root = path if path.is_dir() else path.parent
    for file in (file for file in files if file.name.endswith("config.json")):
        files[file] = json.dumps(json.loads(files[file]), sort_keys=True).encode()
    for file in (file for file in files if metadata and file.suffix == ".safetensors"):
        end = 8 + int.from_bytes(files[file][:8], "little")
        index = {"__metadata__": metadata} | json.loads(files[file][8:end])
        files[file] = json.dumps(index, sort_keys=True).encode() + files[file][end:]
    return {
        file.relative_to(root).as_posix(): hashlib.sha256(content).hexdigest()[:16]
        for file, content in files.items()
    }


def assert_ends_like_the_unbroken_run(old, result):
    """The weights are the same byte for byte, and so are the metrics and the summary."""
    __tracebackhide__ = True
    runs = folder(old.name), folder(result["name"])
    released, today = (digests(path / "checkpoints/step-00000020") for path in runs)
    assert "model.safetensors" in released
    for file in ("model.safetensors", "average.safetensors"):
        assert today.get(file) == released.get(file), f"{file} differs from the release's."
    released, today = (
        list(map(json.loads, (path / "metrics.jsonl").read_text().splitlines())) for path in runs
    )
    assert_kept(released, today, SPEEDS, "metrics")
    assert_kept(old.trained, result, PLACE_AND_TIME)


def test_a_stopped_run_opens_scores_and_generates_as_it_did(old):
    before = digests(folder(old.stopped))
    # The release's `lmp runs` took the first of two equal scores, unlike its checkpoint `best`.
    assert_same_answers(old.listed, varying=["path", "best_step", "best_loss"])
    (listed,) = run_json("runs", old.name)
    assert [listed[key] for key in BEST] == [old.trained[key] for key in BEST]
    assert_same_answers(old.planned, varying=["path"])
    assert_same_answers(*old.eval, *old.generate)

    model = lmp.load(old.stopped, device="cpu")
    assert 0 < model.step == old.loaded["step"] < 20
    assert model.encode(old.loaded["text"]) == old.loaded["ids"]
    assert model.decode(old.loaded["ids"]) == old.loaded["decoded"]
    assert digests(folder(old.stopped)) == before


def test_a_run_is_exported_as_the_same_files(old, release, tmp_path, monkeypatch):
    """The model card may be worded differently."""
    # The tests in tests/interop have transformers check exports, which takes a while.
    monkeypatch.setitem(sys.modules, "transformers", None)
    for kind, result in old.exported.items():
        out = tmp_path / f"{old.name}.{kind}"
        answer = run_json("export", old.name, "--format", kind, "--out", out)
        assert_kept(result, answer, ["path", "bytes", "usage"])
        files = digests(release.folder / result["path"], {"format": "pt"})
        assert_kept(files, digests(out, {"format": "pt"}), ["README.md"], kind)
        assert digests(out).keys() == files.keys()


def test_a_stopped_run_is_verified(old):
    assert run_json("verify", old.stopped)["passed"]


def test_verifying_a_whole_run_gives_the_same_checks(release, exp):
    release.copy_runs(["causal"], exp)
    assert_same_answers(release.record["verified"], varying=["detail"])


def test_the_same_command_finds_a_stopped_run_without_its_name_and_finishes_it(old):
    result = run_json(*old.command)
    assert result["name"] == old.stopped
    assert_ends_like_the_unbroken_run(old, result)


def test_the_name_alone_finishes_a_stopped_run_from_the_releases_cache(old, release, monkeypatch):
    monkeypatch.setenv("LMP_CACHE_DIR", str(release.cache))
    assert_ends_like_the_unbroken_run(old, run_json("train", "--name", old.stopped))


def test_the_same_command_leaves_a_finished_run_alone(old):
    before = digests(folder(old.name))
    assert_same_answers(old.finished, varying=["path"])
    assert digests(folder(old.name)) == before


def test_a_run_is_reproduced_from_its_settings(old):
    result = run_json("train", "--config", folder(old.stopped) / "config.toml", "--name", "again")
    assert_ends_like_the_unbroken_run(old, result)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_gives_the_same_ids_and_text(name, release, exp):
    release.copy_runs([name], exp)
    record = release.record["tokenizers"][name]
    assert_same_answers(*record["used"])
    # The command that made it is refused if it would now make another tokenizer.
    assert_same_answers(record["made"])


@pytest.mark.parametrize("key", ["task.kind", "model.kind", "tokenizer.kind", "optim.kind"])
def test_the_release_has_made_a_run_of_every_kind(key, release):
    """If this fails for a new release, add a run to `plan.RUNS`."""
    section = key.partition(".")[0]
    runs = release.record["runs"].values()
    made = {own["trained"]["settings"][section]["kind"] for own in runs}
    assert made == {*release.record["settings"][key]}

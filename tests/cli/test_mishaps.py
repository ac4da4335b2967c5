"""A damaged cache, a full disk, killed commands, and runs of an earlier reader."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

import lmp
from lmp import storage
from lmp.data import cache
from lmp.decoding import generation
from lmp.distributed.layout import Rank
from lmp.errors import InputError
from lmp.experiment import history
from lmp.experiment.folder import Experiment
from lmp.tasks.finetune.classify import Text
from tests.data.support import corpus_of, learn, table, text_dataset, write
from tests.support import folder, interrupted_at, kept_steps, run, run_json, spawn, train
from tests.tasks.support import CASES, train_case

EAGER = {"train.kernels": False}


@pytest.fixture
def own_cache(tmp_path, monkeypatch, exp):
    monkeypatch.setenv("LMP_CACHE_DIR", str(tmp_path / "cache"))
    # Every file counts as large, so that it is checked as those of a real corpus are.
    monkeypatch.setattr(cache, "_ALWAYS_CHECKED_BYTES", 0)
    return tmp_path / "cache"


def damage(path, byte=b"\0"):
    status = path.stat()
    with path.open("r+b") as file:
        file.write(byte * min(4096, status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def prepared(text):
    stream = text_dataset(train=[str(text)]).tokenize(learn(corpus_of(text), "char")).train[0]
    return stream.ids.tolist(), stream.documents.tolist()


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
@pytest.mark.parametrize("pattern", ["*/*/train.bin", "tokenizers/*/[!e]*", "*/*/edges.npy"])
def test_a_damaged_cache_entry_is_rebuilt(text, own_cache, caplog, pattern, byte):
    before = prepared(text)
    damage(next(path for path in own_cache.glob(pattern) if ".locks" not in path.parts), byte)
    assert prepared(text) == before
    assert "is damaged, so it is made again" in caplog.text


def test_an_untouched_cache_is_not_read_at_the_start(text, own_cache):
    prepared(text)
    with mock.patch.object(storage, "file_sha256", wraps=storage.file_sha256) as hashed:
        prepared(text)
    assert not [call for call in hashed.call_args_list if own_cache in call.args[0].parents]


def test_verify_finds_damage_that_left_no_trace_in_the_file_system(text, own_cache, monkeypatch):
    monkeypatch.setattr(cache, "_stamp", lambda path: "unchanged")
    train(text, "a", EAGER)
    (tokens,) = own_cache.glob("tokens/*/train.bin")
    before = tokens.read_bytes()
    damage(tokens)
    assert "is damaged" in run("verify", "a").stderr
    assert tokens.read_bytes() == before


def test_a_resumed_fine_tuning_shows_an_example_and_tokenizes_nothing(data, own_cache):
    with interrupted_at(2):
        train_case(data, "classify", "a", EAGER | {"model.context": 256}, status=130)
    with mock.patch.object(Text, "sequences", side_effect=AssertionError):
        assert "Example: " in run("train", "--name", "a").stderr


def test_resuming_says_that_an_earlier_reading_was_corrected(text, exp):
    with interrupted_at(2):
        train(text, "a", status=130)
    manifest = storage.read_sealed(path := folder("a") / "manifest.json", 1)
    manifest["data"]["train"] = ["the checksum of raw JSON"]
    storage.write_sealed(path, manifest)
    assert "corrected" not in run("train", "--name", "a", status=2).stderr
    del manifest["reader_version"]
    storage.write_sealed(path, manifest)
    assert "has since been corrected" in run("train", "--name", "a", status=2).stderr


LINES = [f"Козы спят {n} дней, и это хорошо." for n in range(200)]
GUESSED = {
    "encoding": ("a.txt", "\n".join(LINES).encode("utf-16-le"), "utf-16-le", "utf-16-be"),
    "field": (
        "a.csv",
        table([("id", "kind"), *enumerate(["goat", "ewe"] * 400)]),
        "2",
        "id",
    ),
    "label_field": (
        "a.csv",
        table([("text", "category", "sentiment"), *((x, len(x), "1" in x) for x in LINES)]),
        "sentiment",
        "category",
    ),
}


@pytest.mark.parametrize("name", GUESSED)
def test_what_an_earlier_reader_guessed_can_be_named_on_resume(name, exp, tmp_path):
    (file, content, right, wrong), key = GUESSED[name], f"data.{name}"
    task = CASES["classify"] if name == "label_field" else {"data.keep_apart": False}
    with interrupted_at(2):
        train(write(tmp_path / file, content), "a", task | EAGER | {key: right}, status=130)
    # An earlier lmp stored no such setting, and counted its absence among the fixed ones.
    experiment = Experiment("a")
    settings, manifest = experiment.settings(), experiment.manifest()
    setattr(settings.data, name, None)
    del manifest.request[key]
    manifest.settings[key], manifest.reader_version = None, 1
    experiment.describe(settings, manifest)

    resume = "train", "--name", "a"
    assert "Name the columns or the encoding" in run(*resume, status=2).stderr
    run(*resume, "--set", f"{key}={wrong}", status=2)
    assert getattr(experiment.settings().data, name) is None
    run(*resume, "--set", f"{key}={right}")
    assert getattr(experiment.settings().data, name) == right
    assert experiment.checkpoints.newest().state.finished


def test_a_finished_run_stores_the_new_path_of_its_text(text, exp, tmp_path):
    train(text, "a")
    moved = shutil.copy(text, tmp_path / "moved.txt")
    run("train", moved, "--name", "a")
    assert Experiment("a").settings().data.train == [str(moved)]


def test_finished_lines_are_written_before_generation_stops(trained, tmp_path):
    prompts, extend = write(tmp_path / "a.txt", "The cat\n" * 40), generation.extend

    def stop_at_the_last(model, tokenizer, texts, sampler):
        if len(texts) < 32:
            raise KeyboardInterrupt
        extend(model, tokenizer, texts, sampler)

    with mock.patch.object(generation, "extend", stop_at_the_last):
        result = run("generate", trained, "--input", prompts, "--max-tokens", 2, status=130)
    assert result.stdout.count("---\nThe cat") == 31


def test_short_prompts_are_not_padded_to_a_very_long_one(data, exp):
    train_case(data, "lstm", "a")
    model, prompts = lmp.load("a"), ["The", "cat " * 600, "A dog"]
    with mock.patch.object(generation, "_prefill", wraps=generation._prefill) as prefill:
        together = lmp.generate(model, prompts, max_tokens=2)
    assert [len(call.args[1]) for call in prefill.call_args_list] == [2, 1]
    assert together == [lmp.generate(model, prompt, max_tokens=2)[0] for prompt in prompts]


def test_too_many_samples_are_refused(trained):
    assert "the limit is" in run("generate", trained, "--samples", 10**8, status=2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/full is a device of Linux")
def test_a_full_disk_under_standard_output_is_a_short_error():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = spawn("settings", stdout=full)
    assert process.communicate()[1] == "Error: standard output: No space left on device.\n"
    assert process.returncode == 1


def test_a_run_that_may_not_be_read_is_a_short_error(trained):
    denied = PermissionError(13, "Permission denied", "exp/trained/manifest.json")
    with mock.patch.object(Experiment, "has_run", side_effect=denied):
        assert run("eval", trained, status=1).stderr.endswith("manifest.json: Permission denied.\n")


@pytest.mark.parametrize("before", [[], ["settings", "a"], ["export", "a", "--format"], ["eval"]])
@pytest.mark.parametrize("argument", ["\x1b]0;title\x07", "--\x1b]0;title\x07"])
def test_a_refused_argument_is_escaped(before, argument):
    assert "\x1b" not in run(*before, argument, status=2).stderr


def test_an_export_removes_what_a_killed_one_left(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (process := subprocess.Popen([sys.executable, "-S", "-c", ""])).wait()
    dead, live = (tmp_path / f".partial-{pid}-out" for pid in (process.pid, os.getppid()))
    for partial in (dead, live):
        write(partial / "model.safetensors", "half")
    run("export", trained, "--format", "hf", "--out", tmp_path / "out")
    assert (dead.exists(), live.exists()) == (False, True)


def test_runs_keeps_no_metrics_and_settles_ties_as_training_does(data, exp, monkeypatch):
    scores = ({"accuracy": 0.5, "loss": loss, "examples": 9} for loss in (0.7, 0.5, 0.6))
    monkeypatch.setattr("lmp.training.trainer.Trainer.evaluate", lambda _: next(scores))
    train_case(data, "classify", "a", {"train.eval_every": 2})
    best = run_json("eval", "a", "--checkpoint=best")["step"]
    assert best == run_json("runs", "a")[0]["best_step"] == 4
    (found,) = history.histories(["a"])
    write(folder("a") / "metrics.jsonl", json.dumps({"step": 1}))
    assert found.lines == [{"step": 1}]


def test_another_optimizer_gets_a_rate_for_trained_weights(trained, text):
    dry_run = "train", text, "--name", "b", "--dry-run", "--steps", 9, "--set", "optim.kind=adamw"
    shape = "--set", "model.width=32", "--set", "model.layers=2"
    scratch, continued = (
        run_json(*dry_run, *more)["settings"]["optim"]["lr"]
        for more in (shape, ("--init-from", trained))
    )
    assert continued < scratch / 4


def test_half_of_a_launchers_variables_are_refused(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="lacks LOCAL_WORLD_SIZE and GROUP_RANK"):
        Rank.from_environment()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert Rank.from_environment() is None


def test_checkpoints_may_be_linked_to_other_storage_on_request(text, exp, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    folder("a").mkdir(parents=True)
    (folder("a") / "checkpoints").symlink_to(scratch)
    assert "LMP_LINKED_CHECKPOINTS=1" in train(text, "a", status=2).stderr
    monkeypatch.setenv("LMP_LINKED_CHECKPOINTS", "1")
    train(text, "a")
    assert kept_steps("a")[-1] == 6
    assert (scratch / "step-00000006").is_dir()

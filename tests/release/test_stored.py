"""The tokenizers, prepared folders, sweeps and tracker links of each release still serve."""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest

import lmp
from tests.release.plan import PREPARE, STEPS, TOKENIZERS
from tests.release.support import losses
from tests.support import flags, folder, run, run_json

SCORES = ("mean", "std", "bits_per_byte_mean", "bits_per_byte_std")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_gives_the_same_ids_and_text(name, release):
    release.copy_run(name)
    old = release.record["tokenizers"][name]
    run(*old["command"])  # This is refused if it asks for another tokenizer than the stored one.
    encoded = run("tokenize", "--name", name, "--encode", "--json", stdin=old["text"]).stdout
    assert json.loads(encoded) == old["ids"]
    decoded = run("tokenize", "--name", name, "--decode", "--json", stdin=encoded).stdout
    assert json.loads(decoded) == old["decoded"]


def test_a_prepared_folder_is_scored_and_trained_on(release):
    release.copy_run("causal")
    release.assert_same_answer(release.part("prepared_score"))
    release.copy_run("prepared")
    run("train", "corpus", "--name", "new", *flags({"tokenizer.kind": None}))
    assert lmp.Tokenizer("new").encode("The cat") == lmp.Tokenizer("prepared").encode("The cat")


def test_a_prepared_folder_takes_more_files_and_keeps_its_tokenizer(release, tmp_path):
    release.part("prepared")
    corpus = shutil.copytree(release.folder / "corpus", tmp_path / "corpus")
    before = run_json(*PREPARE, "--out", corpus)
    after = run_json(*PREPARE, "data/extra", "--out", corpus)
    assert after["documents"] == before["documents"] + 1
    assert after.keys() >= {"documents", "bytes", "tokens", "dropped"}
    release.copy_run("prepared")
    run("train", corpus, "--name", "new", *flags({"tokenizer.kind": None}))
    assert lmp.Tokenizer("new").encode("The cat") == lmp.Tokenizer("prepared").encode("The cat")


def test_a_sweep_is_listed_and_finished_on_the_split_that_it_began_with(release):
    sweep = release.part("sweep")
    first, last = sweep["scores"]
    for name in ("grid", first):  # As after a kill, the last run has not begun.
        release.copy_run(name)
    release.assert_same_answer(sweep["swept"], varying=SCORES)
    assert losses(folder(last)) == pytest.approx(losses(release.folder / "exp" / last), rel=1e-3)
    for asked in sweep["scores"].values():
        release.assert_same_answer(asked)
    by_name = sweep["swept"] | {"command": ["sweep", "--name", "grid"]}
    release.assert_same_answer(by_name, varying=SCORES)
    assert {row["name"] for row in run_json("runs", "grid")} == {first, last}


def test_a_tracked_run_goes_on_under_its_id_and_sends_no_step_twice(release, monkeypatch):
    old = release.part("tracked")
    release.copy_run("tracked")
    wandb = mock.MagicMock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    run("train", "--name", "tracked")
    assert wandb.init.call_args.kwargs["id"] == old["id"]
    sent = [call.kwargs["step"] for call in wandb.init.return_value.log.call_args_list]
    assert old["sent"]
    assert old["sent"] + sent == list(range(1, STEPS + 1))

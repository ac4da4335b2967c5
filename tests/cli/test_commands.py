import json
import os
import pty
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest

from lmp.cli import lmp
from tests.support import flags, run, run_json, spawn

pytestmark = pytest.mark.usefixtures("exp")

AWKWARD = "tab\t \r\n\n  ﬁ Ａ e\u0301 🎉 ᚠ ▁ <unk> </s> [MASK] \x1b[0m\0"


def test_help_needs_no_torch():
    script = (
        "import sys; from lmp.cli import lmp\n"
        "for words in [[], *([name] for name in lmp.commands)]:\n"
        "    lmp([*words, '--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert shown.count(b"Usage:") == 1 + len(lmp.commands)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_encode_and_decode_are_exact(text, kind):
    facts = run_json("tokenize", text, "--name", "t", "--kind", kind)
    assert (facts["documents"], facts["bytes"]) == (1, text.stat().st_size)
    ids = run("tokenize", "--name=t", "--encode", stdin=AWKWARD.encode()).stdout
    assert min(json.loads(ids)) > 4
    assert run("tokenize", "--name=t", "--decode", stdin=ids).stdout_bytes == AWKWARD.encode()
    whole = run("tokenize", "--name=t", "--encode", stdin=text.read_bytes()).stdout
    assert len(json.loads(whole)) + 1 == facts["tokens"]  # with the end of the document


@pytest.mark.parametrize("stdin", ["[1, 999999]", "[-1]", "[true]", "[1.5]", "{}", "oops"])
def test_bad_ids_are_refused(text, stdin):
    run("tokenize", text, "--name=t", "--kind=char")
    assert "list of ids" in run("tokenize", "--name=t", "--decode", stdin=stdin, status=2).stderr


def test_show_prints_documents_as_the_model_sees_them(text):
    lines = ["--set=data.document=line", "--set=tokenizer.lowercase=true"]
    shown = run("tokenize", text, "--name=t", "--show=2", *lines).stdout
    first, second, third = text.read_text().lower().splitlines()[:3]
    assert first[:200] in shown
    assert second[:200] in shown
    assert third not in shown


def test_a_dry_run_prints_settings_that_can_be_used(text, exp):
    printed = run("train", text, "--name=run", "--dry-run", *flags()).stdout
    assert printed.splitlines()[0].endswith("parameters, 384 tokens")
    assert tomllib.loads(printed)["model"]["ffn_width"] == 96
    assert not exp.exists()


@pytest.mark.parametrize("command", [["eval"], ["generate"], ["train", "--name"]])
def test_an_unknown_run_is_named(command):
    assert 'no run "nope"' in run(*command, "nope", status=2).stderr


def test_a_terminal_gets_a_bar_and_then_what_to_type_next(text):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with spawn("train", text, "--name=run", *flags(), stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert "lmp generate run" in process.stdout.read()
    os.close(ours)
    assert all(part in shown.decode() for part in ("━", "step 6/6", "loss", "tokens/s", "left"))


def test_a_trace_that_cannot_be_written_does_not_cost_the_run(text):
    result = run("train", text, "--name=run", *flags(), "--profile", text / "trace.json", status=1)
    assert "The run is saved, but no trace" in result.stderr
    assert "already finished" in run("train", "--name=run").stderr


@pytest.mark.parametrize("setting", ["data.valid=a.txt", "data.weights=[2]", "model.layers=2"])
def test_tokenize_refuses_settings_that_it_would_ignore(text, setting):
    assert "no effect" in run("tokenize", text, "--name=t", "--set", setting, status=2).stderr


def test_show_does_not_cut_a_word_into_one_that_is_unknown(tmp_path):
    (path := tmp_path / "words.txt").write_text("sixsix " * 100)
    result = run_json("tokenize", path, "--name=t", "--kind=whitespace", "--show=1")
    assert set(result["shown"][0]) == {" sixsix"}

"""`lmp chat` holds a conversation, and the exports hold the same one."""

import os
import shutil
import signal
import sys
from importlib import import_module

import gguf
import pytest

import lmp
from lmp.interop import ollama
from scripts import chat_elsewhere as elsewhere
from tests.chat.conftest import ANSWERS
from tests.chat.support import publish_brackets, talk
from tests.chat.test_template import template_of
from tests.interop.support import llama_cpp_greedy
from tests.support import run, run_json, train


@pytest.fixture
def asked(monkeypatch):
    """The texts of each conversation that the command asks a reply to."""
    found, chat = [], lmp.api.chat

    def noted(model, messages, **options):
        found.extend([[m["content"] for m in messages]] if options["max_tokens"] else [])
        return chat(model, messages, **options)

    monkeypatch.setattr(lmp.api, "chat", noted)
    return found


def test_a_pipe_gets_one_reply_for_each_line(tuned, asked):
    typed = "\ufeffWho paints?\r\n\nAnd then?\n/new\nWho counts?"
    result = run("chat", tuned, "--temperature=0", stdin=typed)
    assert result.stdout == "My aunt.\nThe cat sees\nships.\nOld Tom.\n"
    checkpoint, _new_conversation = result.stderr.splitlines()
    assert checkpoint.startswith("Using ")
    assert asked[1:] == [["Who paints?", "My aunt.", "And then?"], ["Who counts?"]]
    run("chat", tuned, "--system=Be brief.", "--max-tokens=1", stdin="a\\\nb\n/exit\nc\n")
    assert asked[3:] == [["Be brief.", "a\nb"]]


def test_generate_takes_a_prompt_as_one_turn(tuned):
    [result] = run_json("generate", tuned, "Who counts?", "--beam=2")
    assert (result["prompt"], result["text"]) == ("Who counts?", "Old Tom.")
    assert run("generate", tuned, "And then?", "--top-k=1").stdout == "The cat sees\nships.\n"


def test_in_a_terminal_ctrl_c_ends_only_the_reply(tuned, asked, monkeypatch):
    command = import_module("lmp.cli.chat")
    show, shown = command.show, []

    def interrupting(chunk, end="\n"):
        show(chunk, end)
        shown.append(chunk)
        if len(shown) == 1:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(command, "show", interrupting)
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda own: own is sys.stdin)
    run("chat", tuned, "--temperature=0", stdin="Who paints?\nWho counts?\n")
    assert asked[1] == ["Who paints?", shown[0], "Who counts?"]
    assert "My aunt.".startswith(shown[0]) and shown[0] != "My aunt."


def test_the_oldest_exchanges_make_room(tuned, caplog):
    caplog.set_level("INFO")
    messages = talk(*["Who paints?", "My aunt."] * 40, "Who counts?")
    model, read = lmp.load(tuned), []
    step = model._network.step
    model._network.step = lambda ids, state: read.append(ids[0].tolist()) or step(ids, state)
    lmp.chat(model, messages, max_tokens=64)
    text = model.decode(read[0])
    assert text.startswith("User:\nWho paints?") and text.endswith("Who counts?Assistant:\n")
    assert 160 < len(read[0]) <= 256 - 64
    assert "oldest turns" in caplog.text


def test_other_models_say_what_to_expect(tuned, data):
    said = run("chat", "base", "--max-tokens=2", stdin="Hi\nHo\n").stderr
    assert said.count("is a base model") == 1
    train(data / "prose.txt", "masked", {"task.kind": "bert", "train.steps": 1})
    assert "cannot be used for chat" in run("chat", "masked", stdin="Hi", status=2).stderr
    with pytest.raises(lmp.LmpError, match="the last must be user"):
        lmp.chat(tuned, talk("Hi", "Ho"))


@pytest.mark.parametrize("tool", ["transformers", "llama-server", "ollama"])
def test_an_export_holds_the_same_conversation_and_stops(tuned, tmp_path, monkeypatch, tool):
    monkeypatch.setattr(elsewhere, "TURNS", [*ANSWERS])
    program = shutil.which(tool, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(tool)
    if tool != "transformers" and not program:
        pytest.skip(f"{tool} is not installed")
    opener = getattr(elsewhere, f"in_{tool.replace('-', '_')}")
    with opener(tuned, tmp_path, *[program] * (tool != "transformers")) as reply:
        assert elsewhere.converse(reply) == [*ANSWERS.values()]


def test_the_token_that_ends_a_published_reply_is_an_end_token(chatml, tmp_path):
    end = template_of(chatml).reply_end_id
    lmp.export(chatml, tmp_path / "hf", format="hf")
    assert template_of(tmp_path / "hf").tokenizer.end_ids == [0, end]
    assert f'"eos_token_id":[0,{end}]' in "".join(
        (tmp_path / "hf/generation_config.json").read_text().split()
    )
    assert (
        "ignores its chat template"
        in run("export", chatml, "--format=gguf", "--out", tmp_path / "a").stderr
    )
    assert gguf.GGUFReader(tmp_path / "a").fields["tokenizer.ggml.eot_token_id"].contents() == end


def test_the_form_for_ollama_computes_the_same(tuned, tmp_path):
    """The run has grouped queries and a tied head, which that form lacks."""
    assert (
        "--format ollama" in run("export", "base", "--format=gguf", "--out", tmp_path / "a").stderr
    )
    run("export", "base", "--format=ollama", "--out", tmp_path / "b")
    [own] = lmp.generate("base", "The cat", temperature=0, max_tokens=16)
    assert llama_cpp_greedy(tmp_path / "b" / "model.gguf", "The cat", 16) == own["ids"]


def test_a_template_is_translated_for_ollama_or_warned_of(chatml, tmp_path, caplog):
    opening = '{{ else }}{{ "<|im_start|>system\\nBe kind.<|im_end|>\\n<|im_start|>user\\n" }}'
    assert opening in ollama.go_template(template_of(chatml))
    assert "differently" not in caplog.text
    assert '{{ else }}{{ "[INST] " }}' in ollama.go_template(
        template_of(publish_brackets(tmp_path))
    )
    assert "differently" in caplog.text

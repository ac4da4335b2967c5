"""The commands, flags, settings and Python that each release's docs show still work."""

import inspect
import json
import re
import sys
from pathlib import Path

import click
import pytest

import lmp
from tests.release import documents
from tests.release.support import COMMANDS, RELEASES
from tests.support import TINY, flags, run, run_json

# test_plugins.py runs the commands that load a plug-in.
SHOWN = sorted(
    {
        shown
        for commit in RELEASES
        for shown in documents.commands(commit)
        if "--plugin" not in shown
    }
)
# These map the names of runs in the docs to the stored runs that stand in for them.
STORED = {
    **dict.fromkeys(["first", "novels", "old", "wide"], "llama"),
    **dict.fromkeys(["lstm", "lstm-1", "words"], "lstm"),
    **dict.fromkeys(["bert", "encoder"], "bert"),
    "small": "causal",
    "electra": "electra",
    "talk": "chat",
    "mood": "classify",
    "answers": "span",
    "de-en": "translate",
    "bpe8k": "made-bpe",
    "pieces": "made-bpe",
}
# A command with any of these is only parsed. It needs several processes, a service, a minute,
# or files or a run that no stand-in can replace.
ONLY_PARSED = re.compile(
    r"^(train-ddp|sweep|doctor|verify)|--(push|tracker|assume|decontaminate|dry-run)"
    r"|hf:google|jsonl\.gz|runs optim|--name reviews|train\.target"
)
TINY_SHAPE = ("model.layers", "model.width", "model.context")


def test_the_docs_commands_are_found(release):
    shown = documents.commands(release.commit)
    assert ("eval", "first") in shown
    assert len(shown) > 50


@pytest.mark.parametrize("arguments", SHOWN, ids=" ".join)
def test_a_command_works(arguments, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # Checking an export takes a while.
    command, *rest = arguments
    Path("plan.toml").touch()
    COMMANDS.get_command(click.Context(COMMANDS), command).make_context(command, rest)
    if not ONLY_PARSED.search(" ".join(arguments)):
        provide_runs(arguments, project)
        run(*shrunk(arguments), stdin="Hello\n")


def provide_runs(arguments, release):
    makes_one = arguments[0] in ("train", "tokenize") and "--encode" not in arguments
    line = " ".join(arguments)
    line = re.sub(r"--(name|model|task) \S+" if makes_one else r"--task \S+", "", line)
    names = {*re.split(r"[ :]", line.replace("exp/old/", " old ").replace("lstm-*", "lstm-1"))}
    for name in names & STORED.keys():
        release.copy_run(STORED[name], name)
    if names & {"corpus", "./corpus"} and "--out corpus" not in line:
        Path("corpus").symlink_to(release.folder / "corpus")
    if "code-corpus" in names and arguments[0] == "train":
        run("prepare", "pdfs", "--out", "code-corpus", "--tokenizer", "./corpus", "--workers=1")


def shrunk(arguments):
    """Return the command with a tiny budget and model, and a local model for any on the Hub."""
    line = "\0".join(arguments)
    line = re.sub(r"hf:[^\0]+", "./some-folder", line)
    line = re.sub(r"(--branch-from\0\w+):\d+", r"\1:4", line)
    if arguments[0] != "train":
        more = {"prepare": ["--workers=1"], "chat": ["--max-tokens=8"]}.get(arguments[0], [])
        return [*line.split("\0"), *more]
    line = re.sub(r"\0--(time|tokens|epochs|steps)\0[^\0]+", "", line)
    if re.search("--branch-from|--config", line):
        return [*line.split("\0"), "--steps=6"]
    left_out = ["tokenizer.kind", "model.dropout"]
    left_out += TINY_SHAPE if "--init-from" in line else []
    changes = dict.fromkeys(left_out) | {"train.steps": 2, "train.eval_tokens": 32}
    if "--init-from" not in line:
        changes |= {"model.context": 32}
    return [*line.split("\0"), *flags(changes)]


def test_the_flags_and_their_choices_are_kept(release):
    shown = documents.words(release.commit)
    for command, released in release.record["help"].items():
        promised = shown & flags_and_choices(released)
        assert promised <= flags_and_choices(run(command, "--help").stdout), command


def flags_and_choices(help_text):
    declared = re.findall(
        r"^  ((?:-\w, )?--\S+(?: / --\S+)?(?: \[\S+\])?)", help_text, re.MULTILINE
    )
    return set(re.findall(r"[\w-]+", " ".join(declared)))


def test_the_settings_and_their_choices_are_kept(release):
    shown = documents.words(release.commit)
    today = {row["key"]: row["choices"] for row in run_json("settings")}
    for key, choices in release.record["settings"].items():
        if shown & {key, key.partition(".")[2]}:
            assert key in today
            assert not today[key] or {*choices} <= {*today[key]}, key


def test_the_recipes_are_kept(release):
    released = {file.stem for file in (release.folder / "code/lmp/recipes").glob("*.toml")}
    promised = released & documents.words(release.commit)
    assert "char-quick" in promised
    refusal = run("train", "data/prose.txt", "--recipe", "?", status=2).stderr
    assert promised <= set(re.findall(r"[\w-]+", refusal))


def test_a_dry_run_gives_its_cost(project):
    planned = run_json("train", "my_texts", *flags(), "--dry-run", "--assume", "gpu=h100")
    assert planned.keys() >= {"flops", "seconds_left", "seconds", "peak_memory_bytes", "disk_bytes"}


@pytest.fixture
def tiny_training(monkeypatch):
    """Whatever a program asks `lmp.train` for, it gets a few steps of a tiny model."""
    train = lmp.train
    tiny = {key: value for key, value in TINY.items() if key != "tokenizer.kind"}

    def train_briefly(*arguments, settings=None, **options):
        return train(*arguments, settings=(settings or {}) | tiny, **options)

    monkeypatch.setattr(lmp, "train", train_briefly)


@pytest.mark.parametrize("commit", RELEASES)
def test_the_python_examples_run(commit, project, tiny_training):
    project.copy_run("chat", "talk")
    pages = documents.pages(commit)
    names = {}
    for code in documents.blocks(pages["python.md"] + pages.get("chat.md", ""), "python"):
        if "lmp." in code:
            exec(code, names)
    assert names["scores"]["bits_per_byte"] > 0
    assert names["results"][0]["prompt"] == "Once upon a time"
    assert Path("first.gguf").is_file()


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_the_notebook_runs(project, tiny_training, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    notebook = project.folder / "code/examples/lstm_or_transformer.ipynb"
    names = {}
    for cell in json.loads(notebook.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]).replace("builtin:python", "my_texts"), names)
    assert list(names["table"]["name"]) == ["lesson-lstm", "lesson-transformer"]


def test_the_documented_functions_take_the_documented_arguments(release):
    table = documents.pages(release.commit)["python.md"]
    calls = re.findall(r"^\| `(\w+)\((.*?)\)`", table, re.MULTILINE)
    assert len(calls) >= 6
    for function, parameters in calls:
        names = [name for name in parameters.split(", ") if not name.startswith("*")]
        positional = [name for name in names if "=" not in name]
        keywords = {name.partition("=")[0]: ... for name in names if "=" in name}
        signature = inspect.signature(getattr(lmp, function))
        assert (
            list(signature.bind(*positional, **keywords).arguments)[: len(positional)] == positional
        )


def test_the_documented_members_and_callbacks_work(project):
    seen = {}

    def keep(event):
        return lambda *arguments: seen.update({event: arguments})

    callbacks = {event: keep(event) for event in ("on_log", "on_score", "on_save")}
    assert lmp.train("my_texts", name="first", settings=TINY, replace=True, **callbacks)["finished"]
    assert seen["on_log"][1].keys() >= {"loss", "lr"}
    assert "bits_per_byte" in seen["on_score"][1]
    assert Path(seen["on_save"][1], "model.safetensors").is_file()
    assert not lmp.train("my_texts", name="b", settings=TINY, on_log=lambda *_: True)["finished"]
    assert {"step", "train/loss"} <= lmp.metrics("first")[0].keys()
    assert lmp.runs("first", group=True)[0]["runs"] == ["first"]

    model = lmp.load("first")
    tokenizer = model.tokenizer
    assert isinstance(model, lmp.Model)
    assert isinstance(tokenizer, lmp.Tokenizer)
    assert tokenizer.tokens("The") == ["T", "h", "e"]
    assert tokenizer.decode(tokenizer.encode("The")) == "The"
    assert model.logits("The").shape == (4, tokenizer.vocab_size)
    assert not model.module.training
    streams = {event: keep(event) for event in ("on_text", "on_result")}
    lmp.generate(model, "The", max_tokens=8, **streams)
    assert seen.keys() >= streams.keys()
    assert "accuracy" in lmp.score(model, "blimp/data", benchmark="blimp")
    inspect.signature(lmp.export).bind(model, format="hf", push="me/first")
    inspect.signature(lmp.train).bind("my_texts", tracker="wandb")

    with pytest.raises(lmp.LmpError) as raised:
        lmp.load("missing")
    assert raised.value.exit_status == 2

"""No task trains on its validation text. Each sentence here has a mark of its own, and the tests
read the marks back from the batches."""

import json
import random
import re
from pathlib import Path

import pytest
import torch

from tests.plugins.conftest import forget  # noqa: F401
from tests.support import after_step, flags, folder, interrupted_at, run, run_json, weight_bytes

PLUGIN = Path(__file__).parents[2] / "examples" / "own_task.py"
TEXT_TASKS = ["causal", "bert", "electra", "example"]
TASKS = [*TEXT_TASKS, "chat", "translate", "classify", "tag", "span"]
SETTINGS = {"model.layers": 1, "model.context": 128, "train.batch_size": 32, "train.steps": 1}


def sentences(count, seed):
    draw = random.Random(seed)
    return [f"Ship q{draw.getrandbits(32):08x}z sails" for _ in range(count)]


def marks(text):
    return set(re.findall(r"q[0-9a-f]{8}z", text))


def documents(count, seed, length=12):
    found = sentences(count * length, seed)
    return [".\n".join(found[at : at + length]) + ".\n" for at in range(0, len(found), length)]


def examples_for(task, count, seed):
    return documents(count, seed) if task in TEXT_TASKS else sentences(count, seed)


def row(task, text, draw):
    """A row with this text. Its label, translation or article is drawn anew for each copy."""
    answers = {"text": ["sails"], "answer_start": [text.index("sails")]}
    return {
        "chat": {"prompt": "Which ship?", "completion": text},
        "translate": {"source": text, "target": f"Es segelt um {draw.randrange(9999)}"},
        "classify": {"text": text, "label": draw.choice(["near", "far"])},
        "tag": {"tokens": text.split(), "tags": ["O", draw.choice(["B-A", "B-B"]), "O"]},
        "span": {"title": draw.random(), "context": text, "question": "How?", "answers": answers},
    }.get(task, {"text": text})


def save(path, texts, task="causal"):
    draw = random.Random(len(texts))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row(task, text, draw)) + "\n" for text in texts))
    return path


def sides(*arguments, task="causal"):
    """Start a run. Return the marks in its training and validation batches, and its notices."""
    found = []

    def marks_in(trainer, examples):
        batch = trainer.task.collate(list(examples))
        rows = next(batch[key] for key in ("source", "inputs", "ids") if key in batch)
        return marks(" ".join(map(trainer.task.tokenizer.decode, torch.atleast_2d(rows).tolist())))

    def look(trainer):
        steps = (trainer.task.examples(step) for step in range(20))
        for batches in (steps, trainer.task.validation.values()):
            found.append(set().union(*(marks_in(trainer, batch) for batch in batches)))

    plugin = ["--plugin", PLUGIN] if task == "example" else []
    settings = flags(SETTINGS | {"task.kind": task, "train.eval_tokens": 0})
    with after_step(1, look):
        result = run("train", *arguments, "--name=run", *plugin, *settings)
    return *found, result.stderr


def assert_apart(trained, scored, texts):
    everything = marks(" ".join(texts))
    assert scored
    assert not trained & scored
    assert len(trained) > 0.6 * len(everything)


@pytest.mark.parametrize("valid", ["held out", "given"])
@pytest.mark.parametrize("task", TASKS)
def test_planted_copies_are_never_on_both_sides(tmp_path, task, valid):
    draw = random.Random(f"{task} {valid}")
    texts = examples_for(task, 40, draw.random())
    planted = [text for text in texts for _ in range(draw.randint(2, 3))]
    draw.shuffle(planted)
    save(tmp_path / "data" / "a.jsonl", planted[:50], task)
    save(tmp_path / "data" / "b.jsonl", planted[50:], task)
    given = save(tmp_path / "given.jsonl", draw.sample(texts, 5), task)
    trained, scored, notices = sides(
        tmp_path / "data", *["--valid", given] * (valid == "given"), task=task
    )
    assert_apart(trained, scored, texts)
    assert re.search("Left out .* cop(y|ies) of validation", notices)


@pytest.mark.parametrize("case", ["twice in a file", "two files", "weights", "prepared", "chat"])
def test_a_copy_of_a_long_text_is_not_trained_on(tmp_path, case):
    (book,) = documents(1, seed=0, length=600)
    (first := tmp_path / "a.txt").write_text(book)
    (second := tmp_path / "b.txt").write_bytes(f"Preface.\n{book}".replace("\n", "\r\n").encode())
    (chapter := tmp_path / "c.txt").write_text(book[3000:4000])
    if case == "twice in a file":
        first.write_text(book * 2)
    if case == "prepared":
        run("prepare", first, "--out", tmp_path / "prepared", "--set=tokenizer.kind=char")
    talks = save(tmp_path / "talks.jsonl", sentences(3, seed=1), "chat")
    arguments = {
        "twice in a file": [first],
        "two files": [second, first],
        "weights": [
            first,
            save(tmp_path / "d.jsonl", [book, book[:5000]]),
            "--set=data.weights=[1,1]",
        ],
        "prepared": [tmp_path / "prepared", "--valid", chapter],
        "chat": [talks, first, "--valid", chapter, "--set=task.text_share=0.9"],
    }[case]
    trained, scored, _ = sides(*arguments, task="chat" if case == "chat" else "causal")
    assert_apart(trained, scored, [book])


def folder_of_splits(place, task):
    parts = {"train": 30, "dev": 4, "test": 5}
    texts = {name: examples_for(task, count, name) for name, count in parts.items()}
    for name in parts:
        save(place / f"{name}.jsonl", texts[name], task)
    return {name: marks(" ".join(found)) for name, found in texts.items()}


@pytest.mark.parametrize("task", ["causal", "chat", "translate", "classify"])
def test_a_folder_of_splits_stays_apart(tmp_path, task):
    wanted = folder_of_splits(tmp_path / "set", task)
    trained, scored, notices = sides(tmp_path / "set", task=task)
    assert trained == wanted["train"]
    assert scored <= wanted["dev"]
    assert len(scored) > 0.8 * len(wanted["dev"])
    assert re.search(r"Validating on \S*dev.jsonl.*\nNot training on \S*test.jsonl", notices)
    scores = (run_json("eval", "run", *data) for data in ([], [tmp_path / "set"]))
    wanted_loss = run_json("eval", "run", tmp_path / "set" / "dev.jsonl")["loss"]
    assert [found["loss"] for found in scores] == [wanted_loss] * 2


def test_aligned_files_are_split_alike(tmp_path):
    texts = {name: sentences(20, name) for name in ("train", "val", "test2016")}
    for name, lines in texts.items():
        for language in ("de", "en"):
            (tmp_path / f"{name}.{language}").write_text("\n".join(lines))
    found = sides(tmp_path / "*.de", tmp_path / "*.en", task="translate")
    assert found[:2] == (marks(" ".join(texts["train"])), marks(" ".join(texts["val"])))


def test_a_validation_file_inside_data_is_not_trained_on(tmp_path):
    texts = {name: documents(8, name) for name in "abc"}
    paths = [save(tmp_path / "data" / f"{name}.jsonl", found) for name, found in texts.items()]
    trained, _, notices = sides(tmp_path / "data", "--valid", paths[1])
    assert trained == marks(" ".join(texts["a"] + texts["c"]))
    assert "b.jsonl, which is validation text" in notices


@pytest.mark.parametrize("task", ["causal", "chat", "translate", "classify"])
def test_data_that_is_all_validation_text_is_refused(tmp_path, task):
    first, copy = (save(tmp_path / f"{n}.jsonl", examples_for(task, 9, 0), task) for n in "ab")
    for valid in (first, copy):
        result = run("train", first, "--valid", valid, *flags(SETTINGS), "--task", task, status=2)
        assert "Nothing is left to train on" in result.stderr


def turns(*texts):
    roles = ("assistant", "user") if len(texts) % 2 else ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "greetings",
    [[("Hello", "Good day!")] * 9 + [("Hi", "Hey!")], [("Good day!",)], [("Hi", "Good day!")]],
)
def test_a_shared_greeting_does_not_decide_what_is_held_out(tmp_path, greetings):
    replies = enumerate(sentences(100, seed=0))
    talks = [turns(*greetings[n % len(greetings)], "Which?", reply) for n, reply in replies]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": t}) for t in talks))
    trained, scored, _ = sides(path, task="chat")
    assert (len(trained), len(scored)) == (95, 5)


def test_branches_of_a_conversation_stay_on_one_side(tmp_path):
    first, later = sentences(40, seed=0), iter(sentences(120, seed=1))
    talks = [turns("Which?", reply, "And?", next(later)) for reply in first * 3]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": t}) for t in talks))
    trained, scored, _ = sides(path, task="chat")
    assert_apart(trained, scored, first)
    assert len(scored) == 2 * (1 + 3)


def test_a_run_that_lacks_the_setting_resumes_on_the_split_that_it_began_with(tmp_path):
    folder_of_splits(data := tmp_path / "set", "causal")
    save(data / "train-2.jsonl", documents(30, "train"))
    old = flags({"data.keep_apart": False})
    run("train", data, "--name=whole", *old)
    with interrupted_at(3):
        run("train", data, "--name=stopped", *old, status=130)
    run("train", "--name=stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")
    run("train", "--branch-from=whole", "--name=branch", "--steps=8")
    assert "keep_apart = false" in (folder("branch") / "config.toml").read_text()
    assert run_json("eval", "branch")["tokens"] == run_json("eval", "whole")["tokens"]


def test_splits_stay_apart_when_the_shell_names_their_files(tmp_path):
    wanted = folder_of_splits(tmp_path / "set", "causal")
    trained, scored, _ = sides(*sorted((tmp_path / "set").iterdir()))
    assert trained == wanted["train"]
    assert scored <= wanted["dev"]

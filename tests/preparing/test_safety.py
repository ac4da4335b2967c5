"""A prepared folder loses nothing to a later job: neither its text nor the user's files."""

import shutil
from pathlib import Path

import pytest

from tests.data.support import prose, write
from tests.preparing.support import STORY, as_first_release, contents, kept, prepare, stories
from tests.support import run

pytestmark = pytest.mark.usefixtures("inline")
CHARACTERS = "--set", "tokenizer.kind=char"


def year(number):
    for name in "abc":
        write(Path(f"{number}/data/{name}.txt"), prose(200, f"{number}{name}"))
    write(Path(f"{number}/data/LICENSE"), STORY)
    return f"{number}/data"


@pytest.mark.parametrize("state", ["whole", "DATA deleted", "work deleted", "first release"])
def test_other_files_of_the_same_names_do_not_replace_a_corpus(state):
    prepare(year(2024), *CHARACTERS)
    if state == "first release":
        as_first_release("out")
    elif state != "whole":
        shutil.rmtree("2024" if state == "DATA deleted" else "out/.lmp-prepare")
    before = contents("out")
    assert "would lose" in run("prepare", year(2025), "--out", "out", status=2).stderr
    assert before.items() <= contents("out").items()


def test_a_copy_of_data_that_differs_in_one_file_is_refused_too():
    prepare(year(2024), *CHARACTERS)
    shutil.copytree("2024", "2025")
    write(Path("2025/data/a.txt"), "Another text.")
    assert "data/a.txt" in run("prepare", "2025/data", "--out", "out", status=2).stderr


def test_data_may_move_and_be_added_to():
    prepare(year(2024), *CHARACTERS)
    Path("2024").rename("old")
    write(Path("old/data/a.txt"), "An edit.")
    assert prepare("old/data")["documents"] == 4
    assert prepare(year(2025), "old/data")["documents"] == 7


@pytest.mark.parametrize("state", ["whole", "work deleted", "first release"])
def test_the_tokenizer_of_a_deleted_file_is_pointed_out(state):
    write(Path(stories("in", range(5)), "diary.txt"), "Жанна " * 50)
    prepare("in", *CHARACTERS)
    if state == "first release":
        as_first_release("out")
    elif state == "work deleted":
        shutil.rmtree("out/.lmp-prepare")
    Path("in/diary.txt").unlink()
    notices = run("prepare", "in", "--out", "out").stderr
    assert "from in/diary.txt. To learn a new tokenizer, delete" in notices
    assert len(kept()) == 5


def test_the_users_files_stay_wherever_they_lie():
    prepare(stories("in", range(5)), *CHARACTERS)
    folders = [Path("out"), *filter(Path.is_dir, Path("out").rglob("*"))]
    names = "notes.json", ".partial-1-notes", "0.chunk", "batch-1/a.txt"
    planted = [write(folder / name, "mine") for folder in folders for name in names]
    next(Path("out").rglob("0000000.chunk")).unlink()
    prepare("in")
    write(Path("in/000.txt"), STORY)
    assert prepare("in", "--set", "tokenizer.kind=whitespace")["documents"] == 5
    assert all(path.read_text() == "mine" for path in planted)


def test_a_manifest_of_the_users_in_an_unfinished_folder_is_refused():
    run("prepare", write(Path("in/a.txt"), " "), "--out", "out", status=2)
    mine = write(Path("out/manifest.json"), "{}")
    assert "other files" in run("prepare", stories("in", [1]), "--out", "out", status=2).stderr
    assert mine.read_text() == "{}"

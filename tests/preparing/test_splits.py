"""The validation text of a prepared folder has no copy in its training text, and stays put."""

from pathlib import Path

import pytest

from tests.data.support import json_lines, prose, write
from tests.preparing.support import kept, prepare, skipped, stories, zipped

pytestmark = pytest.mark.usefixtures("inline")
CHARACTERS = "--set", "tokenizer.kind=char"
TRAIN, VALID, TEST = ([prose(200, at + n) for n in range(30 if at else 3)] for at in (100, 0, 200))


def texts(split):
    return sorted(row["text"] for row in kept(split=split))


@pytest.mark.parametrize("clean", ["light", "none"])
@pytest.mark.parametrize("layout", ["files", "folders", "archive", "archives", "shell glob"])
def test_named_splits_stay_apart(layout, clean):
    near_copies = [VALID[1] + " more"] * (clean == "light")
    splits = {"train": [VALID[0], TEST[0], *near_copies, *TRAIN], "valid": VALID, "test": TEST}
    files = {f"{name}.jsonl": json_lines(rows) for name, rows in splits.items()}
    if layout == "folders":
        files = {f"{name}/{n}.txt": t for name, rows in splits.items() for n, t in enumerate(rows)}
    elif layout == "archive":
        files = {"set.zip": zipped(files | {"README.md": "About this set."})}
    elif layout == "archives":
        files = {f"{name[:-6]}.zip": zipped({"a.jsonl": rows}) for name, rows in files.items()}
    for name, content in files.items():
        write(Path("in", name), content)
    data = sorted(Path("in").iterdir()) if layout == "shell glob" else ["in"]
    prepare(*data, "--clean", clean, *CHARACTERS)
    assert texts("valid") == sorted(VALID)
    assert texts("train") == sorted(TRAIN)
    assert all(
        ("test" in name) == (row["reason"] == "test file") for name, row in skipped().items()
    )
    assert any("test" in name for name in skipped())


@pytest.mark.parametrize("clean", ["light", "none"])
def test_copies_and_added_files_move_no_document_to_the_other_side(clean):
    for folder in ("in/m", "in/n"):
        stories(folder, range(30))
    prepare("in", "--clean", clean, *CHARACTERS)
    train, valid = set(texts("train")), set(texts("valid"))
    assert valid and not train & valid

    stories("in/a", range(60))
    documents = prepare("in", "--clean", clean)["documents"]
    assert documents == (120 if clean == "none" else 60)
    assert train <= set(texts("train")) and valid <= set(texts("valid"))
    assert not set(texts("train")) & set(texts("valid"))

"""The splits of a data set are known by their names, and nothing else is taken for one."""

import pytest

from lmp.data.splits import splits_of

# Each layout has its training, validation and test files.
LAYOUTS = [
    ("train.txt.gz", "valid.txt", "test.txt"),
    ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
    (
        "data/train-00000-of-00002.parquet data/train-00001-of-00002-9a0c3f1b77de.parquet",
        "data/validation-00000-of-00001-5be1aa04c2f3.parquet",
        "data/test-00000-of-00001.parquet",
    ),
    ("train.de train.en", "val.de val.en", "test2016.de test_2016_flickr.en"),
    ("train/a.txt train/pos/test.txt", "dev/a.txt", "test/b.txt test/train.txt"),
    ("eng.train", "eng.testa", "eng.testb"),
    ("train-v1.1.json", "dev-v1.1.json", ""),
    ("en_ewt-ud-train.conllu", "en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu"),
    ("Train_Data.csv more.csv load.py", "", "Test_Data.csv"),
    ("de/train.txt en/train.txt en/test_notes.md", "de/dev.txt en/dev.txt", ""),
    ("train/a.py train/b.py", "valid/c.py", "test/d.py"),
]
NO_SPLITS = [
    ["train.py", "test.py", "test_x.py", "valid.py"],
    ["src/model.py", "train/loop.py", "test/test_loop.py", "dev/setup.sh"],
    ["train/loop.py", "test/test_loop.py", "README.md"],
    ["train.py", "test/notes.txt"],
    ["a.py", "b.py", "c.py", "fixtures/train.txt", "fixtures/dev.txt"],
    ["docs/training.md", "docs/validation.md", "docs/testing.md"],
    ["The Test.txt", "The Train.txt", "the_test.txt", "the_train.txt"],
    ["Train Dreams.txt", "Test of Courage.txt", "Night Train.txt", "Val McDermid.txt"],
    ["train.txt", "contest.txt", "valley.txt", "devil.txt", "README.md"],
    ["valid.jsonl", "test.jsonl"],
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_real_layouts_are_recognised(layout):
    names = zip(("train", "valid", "test"), layout, strict=True)
    wanted = {f"/sets/test/{path}": split for split, paths in names for path in paths.split()}
    assert splits_of(list(wanted)) == list(wanted.values())


def test_notes_beside_splits_belong_to_none():
    found = splits_of(["LICENSE.txt", "README.md", "dev.csv", "train.csv"])
    assert found == ["notes", "notes", "valid", "train"]


@pytest.mark.parametrize("paths", NO_SPLITS)
def test_source_trees_manuals_and_novels_have_no_splits(paths):
    assert set(splits_of(paths)) == {"train"}

"""Tables that are easily misread give their whole text, or a refusal."""

import gzip
import json

import pytest

from lmp.errors import InputError
from tests.data.support import text_dataset
from tests.support import run, run_json, train


def documents(path, **data):
    return list(text_dataset(train=[str(path)], **data).train[0].documents())


def test_sentences_with_a_comma_are_not_taken_for_two_columns(samples):
    with pytest.raises(InputError, match="comma"):
        documents(samples / "csv-one-column-with-a-comma-in-each-line.csv")


def test_joined_tables_may_order_their_columns_differently(tmp_path):
    texts = [f"The ferry number {number} left." for number in range(8)]
    lines = ["text\tregion", *(f"{text}\tnorth" for text in texts[:4])]
    lines += ["region\ttext", *(f"south\t{text}" for text in texts[4:])]
    (path := tmp_path / "a.tsv").write_text("\n".join(lines))
    assert documents(path) == texts


@pytest.mark.usefixtures("exp")
def test_a_named_column_is_not_the_number_of_the_row(samples):
    path, given = samples / "translate-name-at-two-depths.jsonl", "--set=data.pair_field=no"
    said = run("train", path, "--task=translate", "--set=data.field=en", given, "--dry-run").stderr
    assert json.loads(path.read_text().splitlines()[0])["translation"]["no"] in said


@pytest.mark.usefixtures("exp")
def test_prompts_are_read_as_data_is(text, tmp_path):
    train(text, "a")
    lines = "".join(json.dumps({"text": prompt}) + "\n" for prompt in ("The", "A cat"))
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    found = run_json("generate", "a", "--input", path, "--max-tokens=1")
    assert [own["prompt"] for own in found] == ["The", "A cat"]

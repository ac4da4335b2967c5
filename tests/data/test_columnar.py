"""Parquet, Arrow, and what `datasets` saves and loads. The Hub is a folder on this machine."""

import socket
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow
import pytest
from pyarrow import feather, parquet

from lmp.data.readers import ReadStats
from lmp.data.tokens import tokenize
from lmp.errors import InputError
from tests.data.support import TEXTS, corpus_of, json_lines, read, write

COMMIT = "0123456789" * 4
WRITERS = {"parquet": parquet.write_table, "arrow": feather.write_feather}


@pytest.mark.parametrize("suffix", WRITERS)
def test_tables(tmp_path, suffix):
    columns = {"id": range(6), "image": [b"\xff"] * 6, "Content": [None, *TEXTS]}
    path, stats = tmp_path / f"a.{suffix}", ReadStats()
    WRITERS[suffix](pyarrow.table(columns), path)
    assert read(path, stats) == TEXTS
    assert stats.remarks() == ['field "Content"', "1 empty row"]
    with pytest.raises(InputError, match=rf"a\.{suffix} cannot be read"):
        read(write(path, path.read_bytes()[:-20]))


def test_a_saved_data_set_is_read_by_its_index(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path, num_shards=2)
    feather.write_feather(pyarrow.table({"text": ["stale"]}), tmp_path / "cache-1.arrow")
    assert read(tmp_path) == TEXTS


def test_of_saved_splits_only_train_is_read(tmp_path):
    splits = {"test": ["unseen"], "train": TEXTS}
    saved = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path)
    assert read(tmp_path) == TEXTS
    assert read(tmp_path / "test") == ["unseen"]


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    """`datasets` takes a name for a local folder where there is one."""

    def refuse(*args, **kwargs):
        pytest.fail("The network was used.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "org/tales/train.jsonl", json_lines(TEXTS))
    write(tmp_path / "org/tales/test.jsonl", json_lines(["unseen"]))
    return tmp_path / "org/tales"


def test_hub_splits(hub):
    assert read(f"hf:org/tales@{COMMIT}") == TEXTS
    assert read(f"hf:org/tales@{COMMIT}:default:test") == ["unseen"]
    with pytest.raises(InputError, match=r'no split "dev" \(found: train, test\)'):
        read(f"hf:org/tales@{COMMIT}::dev")


def test_the_revision_is_pinned(hub, monkeypatch):
    info = SimpleNamespace(sha=COMMIT)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *args, **kwargs: info)
    assert corpus_of("hf:org/tales::test").specs == [f"hf:org/tales@{COMMIT}::test"]


def test_a_capped_download_is_fetched_once(hub, tokenizers):
    assert corpus_of(f"hf:org/tales@{COMMIT}", max_documents=2).stats.documents == 2
    (hub / "train.jsonl").unlink()
    again, tokenizer = corpus_of(f"hf:org/tales@{COMMIT}", max_documents=2), tokenizers["bpe"]
    assert tokenizer.decode(tokenize(again, tokenizer).ids) == "".join(TEXTS[:2])
    assert again.first_documents(5, 100) == TEXTS[:2]


@pytest.mark.parametrize(
    ("spec", "problem"), [("hf:org/tales", "Could not open"), ("hf:../up", "not of the form")]
)
def test_hub_errors_are_messages(hub, spec, problem):
    with pytest.raises(InputError, match=problem):
        read(spec)

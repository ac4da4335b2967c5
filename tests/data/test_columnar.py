"""Parquet, Arrow, and what `datasets` saves."""

import datasets
import pyarrow
import pytest
from pyarrow import feather, parquet

from lmp.data.readers import ReadStats
from lmp.errors import InputError
from tests.data.support import TEXTS, read, write

WRITERS = {"parquet": parquet.write_table, "arrow": feather.write_feather}


@pytest.mark.parametrize("suffix", WRITERS)
def test_tables(tmp_path, suffix):
    columns = {"id": range(6), "image": [b"\xff"] * 6, "Content": [None, *TEXTS]}
    path, stats = tmp_path / f"a.{suffix}", ReadStats()
    WRITERS[suffix](pyarrow.table(columns), path)
    assert read(path, stats) == TEXTS
    assert stats.remarks() == ['field "Content"', "skipped 1 empty row"]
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

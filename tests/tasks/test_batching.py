"""Batches of examples of many lengths."""

import numpy as np
import pytest

from lmp.errors import InputError
from lmp.tasks.examples import Batches, BatchingSettings, bucket_bounds, padding_share

SOURCES = np.random.default_rng(0).integers(2, 60, 3000)
LENGTHS = np.stack((SOURCES, SOURCES + np.random.default_rng(1).integers(0, 4, 3000)), 1)
WAYS = [
    ("tokens", None, 400),
    ("buckets", None, 400),
    ("buckets", 16, None),
    ("shards", 16, None),
    ("random", 16, None),
]


def batches(method, rows, tokens, seed=0, lengths=LENGTHS):
    task = BatchingSettings(batching=method, buckets=10, bucket_widths="linear")
    return Batches(lengths, task, rows, tokens, seed)


@pytest.mark.parametrize("way", WAYS)
def test_each_epoch_has_every_example_once_and_any_step_stands_alone(way):
    found = batches(*way)
    epochs = [[found[e * found.per_epoch + n] for n in range(found.per_epoch)] for e in range(3)]
    for epoch in epochs:
        assert sorted(np.concatenate(epoch)) == list(range(3000))
    assert epochs[0][0].tolist() not in (epochs[1][0].tolist(), batches(*way, seed=1)[0].tolist())
    assert batches(*way)[2 * found.per_epoch + 5].tolist() == epochs[2][5].tolist()
    padding = np.mean([padding_share(LENGTHS[batch]) for batch in epochs[0]])
    assert padding > 0.4 if way[0] == "random" else padding < 0.12


def test_a_budget_counts_padding_and_is_never_exceeded():
    found = batches("tokens", None, 10, lengths=np.array([[8], [3], [2], [5], [3]]))
    assert sorted(sorted(found[step].tolist()) for step in range(3)) == [[0], [1, 2, 4], [3]]
    found = batches("tokens", None, 400)
    assert max(len(found[n]) * LENGTHS[found[n]].max() for n in range(found.per_epoch)) == 400
    with pytest.raises(InputError, match="has 62 tokens"):
        batches("tokens", None, 50)


@pytest.mark.parametrize(
    ("widths", "bounds"),
    [
        ("constant", [20, 40, 60, 80, 100]),
        ("linear", [8, 22, 42, 68, 100]),
        ("exponential", [14, 30, 49, 72, 100]),
    ],
)
def test_bucket_bounds(widths, bounds):
    assert bucket_bounds(1, 100, 5, widths).tolist() == bounds
    assert bucket_bounds(3, 5, 20, widths).max() == 5

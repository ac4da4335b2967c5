from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmp.data.order import Order
from tests.data.support import quick

seeds = st.integers(0, 2**63 - 1)


def numbers(order, positions):
    return [order[position].number for position in positions]


@quick
@given(st.integers(1, 300), st.integers(0, 10**9), seeds)
def test_an_epoch_visits_each_example_once(size, epoch, seed):
    order = Order([size], [], seed)
    visited = sorted(order[epoch * size + place] for place in range(size))
    assert visited == [(0, epoch, number) for number in range(size)]


@quick
@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.1, 5)), min_size=1, max_size=4), seeds)
def test_sources_come_by_weight_and_each_goes_through_its_own_epochs(sources, seed):
    sizes, weights = zip(*sources, strict=True)
    order = Order(sizes, weights, seed)
    examples = [order[position] for position in range(9900, 10_200)]
    assert len(set(examples)) == len(examples)
    counts = Counter(example.source for example in examples)
    for source, weight in enumerate(weights):
        assert abs(counts[source] - len(examples) * weight / sum(weights)) < 4


def test_the_order_is_shuffled_anew_for_each_seed_and_epoch():
    orders = [
        numbers(Order([1000], [], seed), range(start, start + 1000))
        for seed, start in [(0, 0), (0, 1000), (1, 0)]
    ]
    correlations = np.corrcoef([range(1000), *orders, np.roll(orders[0], 1)])
    assert abs(correlations - np.eye(5)).max() < 0.12


def test_the_order_never_changes():
    """Runs that were started with an earlier release rely on it to resume."""
    assert numbers(Order([10**12], [], 0), [0, 1, 10**15]) == [
        867449889326,
        859186837436,
        648172978173,
    ]

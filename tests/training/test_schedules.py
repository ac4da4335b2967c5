import pytest

from lmp.config import overrides
from lmp.config.catalog import draft
from lmp.errors import InputError
from lmp.planning.autoconfig import resolve
from lmp.tasks.sizing import DataStats
from lmp.training.optim import learning_rate

STEPS = (0, 4, 9, 10, 40, 55, 80, 99)
WARMUP = (0.090909, 0.454545, 0.909091, 1)


def rates(steps=STEPS, **schedule):
    if not any(key.startswith("warmup") for key in schedule):
        schedule["warmup_steps"] = 10
    given = {"train.steps": 100, "optim.lr": 2.0, "train.batch_size": 10, "model.context": 10}
    settings = resolve(
        draft(given | overrides.flatten(schedule, "schedule.")), DataStats(2000, 100, 300)
    )
    return [learning_rate(settings, step) / 2 for step in steps]


# Published rates of NeMo, GNMT and nanochat over the peak, for 100 steps with 10 of warmup.
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"kind": "constant"}, (*WARMUP, 1, 1, 1, 1)),
        ({"kind": "square", "min_lr": 0.02}, (*WARMUP, 0.444444, 0.25, 0.049383, 0.01)),
        ({"kind": "cosine"}, (*WARMUP, 0.75, 0.5, 0.116978, 0.000305)),
        ({"kind": "cosine", "min_lr": 0.2}, (*WARMUP, 0.775, 0.55, 0.205280, 0.100274)),
        ({"kind": "inverse-sqrt"}, (*WARMUP, 0.517970, 0.443203, 0.368514, 0.331662)),
        ({"kind": "linear"}, (*WARMUP, 0.666667, 0.5, 0.222222, 0.011111)),
        ({"kind": "multistep"}, (0.015849, 0.1, 1, 1, 1, 1, 0.25, 0.0625)),
        ({"kind": "wsd", "min_lr": 0.1}, (*WARMUP, 0.926923, 0.707692, 0.342308, 0.064615)),
    ],
)
def test_reference_values(schedule, expected):
    assert rates(**schedule) == pytest.approx(expected, abs=1e-6)


def test_multistep_halves_where_gnmt_does():
    every = rates(range(100), kind="multistep")
    assert [s for s in range(11, 100) if every[s] == every[s - 1] / 2] == [65, 73, 81, 89]


@pytest.mark.parametrize("warmup", [{"warmup_ratio": 0.1}, {"warmup_epochs": 0.5}])
def test_warmup_by_ratio_or_epochs(warmup):
    assert rates(kind="cosine", **warmup) == rates(kind="cosine")


def test_warmup_rises_from_the_starting_rate():
    assert rates((0, 10), start_lr=0.9) == pytest.approx([0.5, 1])


@pytest.mark.parametrize("schedule", [{"warmup_steps": 100}, {"min_lr": 3.0}, {"start_lr": 3.0}])
def test_impossible_schedules_are_refused(schedule):
    with pytest.raises(InputError, match=next(iter(schedule))):
        rates(**schedule)

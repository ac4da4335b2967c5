"""With weight stashing, any number of stages apply the gradient of one update ago."""

from unittest import mock

import pytest
import torch

from lmp.training.trainer import Trainer
from tests.distributed.support import LAYOUTS, assert_close, signalled, train_in
from tests.support import run, train, values, weight_bytes, weights
from tests.tasks.support import train_case

pytestmark = pytest.mark.usefixtures("exp")
STASHING = {"train.weight_stashing": True}
UNEVEN = {"model.layers": 3, "train.batch_size": 7, "train.micro_batch_size": 2, "train.steps": 6}
UNEVEN |= {"optim.kind": "sgd", "optim.lr": 0.1, "optim.clip": 0.5, "train.eval_every": 2}


def delayed():
    """Have one process take each gradient at a copy of the weights before the last update."""
    history, compute = [], Trainer._forward_backward

    def at_earlier_weights(trainer, *arguments):
        history.append({name: value.detach().clone() for name, value in trainer.weights.items()})
        load(trainer, history[-2:][0])
        sums = compute(trainer, *arguments)
        load(trainer, history[-1])
        return sums

    def load(trainer, version):
        for name, value in trainer.weights.items():
            value.data.copy_(version[name])

    return mock.patch.object(Trainer, "_forward_backward", at_earlier_weights)


@pytest.mark.parametrize(
    ("case", "layout", "more"),
    [
        ("chat", "pipeline-2", {"model.tied": True, "train.recompute": True}),
        ("chat", "pipeline-3", {"model.tied": False}),
        ("chat", "pipeline-2x2", {"optim.kind": "muon", "optim.lr": 0.01}),
        ("bert", "pipeline-3", {}),
        ("translate", "pipeline-2", {}),
        ("gnmt", "pipeline-2", {}),
    ],
)
def test_the_stages_equal_one_process_with_a_delayed_gradient(data, case, layout, more):
    with delayed():
        train_case(data, case, "one", UNEVEN | more)
    train_case(
        data, case, "many", UNEVEN | more | STASHING, command=("train-ddp", *LAYOUTS[layout])
    )
    tolerance = 1e-3 if "optim.kind" in more else 1e-5
    assert_close("many", "one", tolerance)
    torch.testing.assert_close(weights("many"), weights("one"), atol=tolerance, rtol=0)
    train_case(data, case, "flushed", UNEVEN | more)
    assert values("flushed", "train/loss")[1] != pytest.approx(values("one", "train/loss")[1], 1e-5)


def test_twenty_stops_end_in_the_same_weights(text):
    settings = STASHING | {"model.layers": 2, "model.dropout": 0.1, "train.steps": 22}
    settings |= {"train.average_ratio": 0.5, "train.eval_every": 5}
    train_in("pipeline-2", text, "whole", settings)
    for step in range(1, 21):
        with signalled(step % 2, step):
            train_in("pipeline-2", text, "broken", settings, status=143)
    train_in("pipeline-2", text, "broken", settings)
    assert weight_bytes("broken") == weight_bytes("whole")


def test_it_needs_a_pipeline_to_begin_and_goes_on_without_one(text):
    assert "--strategy pipeline" in train(text, "a", STASHING, status=2).stderr
    train_in("pipeline-2", text, "whole", UNEVEN | STASHING)
    with signalled(0, 3):
        train_in("pipeline-2", text, "moved", UNEVEN | STASHING, status=143)
    run("train", "--name", "moved")
    assert_close("moved", "whole", 1e-5)

import pytest
import torch

from tests.distributed.support import LAYOUTS, TAGS, assert_close, signalled, train_in
from tests.support import folder, interrupted_at, kept_steps, metrics, train, weight_bytes, weights

pytestmark = pytest.mark.usefixtures("exp")

RUN = {"model.layers": 3, "train.batch_size": 7, "train.steps": 10, "train.average_ratio": 0.5}


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("ddp-3", {"train.micro_batch_size": 2}),
        ("fsdp-3", {"train.precision": "bf16"}),
        ("pipeline-3", {"train.kernels": False, "train.recompute": True}),
        ("pipeline-2x2", {"model.tied": True}),
    ],
)
def test_a_signal_to_one_rank_stops_all_and_the_same_layout_resumes_exactly(text, layout, settings):
    settings = RUN | {"model.dropout": 0.2, "train.eval_every": 4} | settings
    train_in(layout, text, "whole", settings)
    with signalled(rank=1, step=7):
        result = train_in(layout, text, "broken", settings, status=143)
    assert f"To go on: lmp train-ddp --nproc {LAYOUTS[layout][1]} " in result.stderr
    assert kept_steps("broken")[-1] == 7
    train_in(layout, text, "broken", settings)
    assert "have changed" not in (folder("broken") / "logs/rank-0.log").read_text()
    assert weight_bytes("broken") == weight_bytes("whole")
    averages = (weights(name, part="average") for name in ("broken", "whole"))
    torch.testing.assert_close(*averages, rtol=0, atol=0)
    for tag in TAGS:
        assert metrics("broken", tag) == metrics("whole", tag) != []


def test_a_run_goes_on_under_any_other_layout(text):
    settings = RUN | {"train.steps": 20, "model.tied": True}
    train(text, "whole", settings)
    with interrupted_at(4):
        train(text, "moved", settings, status=130)
    for layout, step in (("ddp-3", 8), ("fsdp-2", 12), ("pipeline-2", 16)):
        with signalled(rank=0, step=step):
            train_in(layout, text, "moved", settings, status=143)
        assert kept_steps("moved")[-1] == step
    assert 'strategy: "pipeline of 2 stages" -> "single"' in train(text, "moved", settings).stderr
    assert_close("moved", "whole", 1e-4)
    for part in ("model", "average"):
        found, wanted = weights("moved", part=part), weights("whole", part=part)
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-3)

"""More processes change how long a run takes, and nothing else."""

import pytest
import torch

from lmp.api import training
from lmp.distributed.pipeline import cut
from tests.distributed import ragged
from tests.distributed.support import EACH_STRATEGY, LAYOUTS, assert_close, train_in
from tests.support import folder, kept_steps, metrics, run, run_json, train, values, weights

pytestmark = pytest.mark.usefixtures("exp")

# Seven rows divide by no number of processes or micro-batches here.
UNEVEN = {"model.layers": 3, "train.batch_size": 7, "train.micro_batch_size": 2}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layout", ["ddp-2", "ddp-3", "fsdp-3", "pipeline-3", "pipeline-2x2"])
def test_twenty_steps_equal_one_process_and_are_used_without_the_others(text, layout, tied):
    settings = UNEVEN | {"model.tied": tied, "train.steps": 20, "train.eval_tokens": 0}
    settings |= {"train.recompute": tied, "train.average_ratio": 0.2, "optim.clip": 0.5}
    train(text, "one", settings)
    train_in(layout, text, "many", settings)
    assert_close("many", "one", 1e-4)
    for part in ("model", "optimizer", "average"):
        found, wanted = weights("many", part=part), weights("one", part=part)
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-3)
    assert ("head" in weights("many")) != tied
    loss = values("many", "valid/loss")[-1]
    assert run_json("eval", "many")["loss"] == pytest.approx(loss, rel=1e-6)
    assert run_json("generate", "many", "The", "--max-tokens", 3)[0]["prompt"] == "The"
    assert len(list((folder("many") / "logs").iterdir())) == LAYOUTS[layout][1]
    assert len(list((folder("many") / "tensorboard").iterdir())) == 1


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_rows_of_uneven_length_weigh_the_same_however_they_are_split(text, layout, monkeypatch):
    settings = {"train.batch_size": 8, "train.kernels": False, "optim.kind": "adamw"}
    with ragged.rows():
        train(text, "one", settings | {"train.micro_batch_size": 8})
    monkeypatch.setattr(training, "_work", ragged.work)
    train_in(layout, text, "many", settings | {"train.micro_batch_size": 2})
    assert_close("many", "one", 1e-5)
    assert run_json("train-ddp", *LAYOUTS[layout], "--name", "many")["tokens"] < 6 * 8 * 16


@pytest.mark.parametrize("layout", ["ddp-3", "fsdp-3", "pipeline-2x2"])
def test_more_processes_than_examples_score_each_once(tmp_path, layout):
    (tmp_path / "seven.txt").write_text(("abcdefghijklm" * 9)[: 7 * 16 - 1])
    (tmp_path / "one.txt").write_text("abcdefghi")
    arguments = {"train.batch_size": 1, "train.steps": 8}, "--valid", tmp_path / "one.txt"
    train(tmp_path / "seven.txt", "one", *arguments)
    train_in(layout, tmp_path / "seven.txt", "many", *arguments)
    assert values("many", "valid/tokens") == [10]
    assert_close("many", "one", 1e-4)


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_fp16_and_early_stopping_decide_alike_on_every_rank(tmp_path, text, layout):
    (tmp_path / "other.txt").write_text("the moon " * 10)
    settings = {"train.steps": 200, "train.eval_every": 3, "train.patience": 1}
    arguments = settings | {"train.precision": "fp16"}, "--valid", text
    train(tmp_path / "other.txt", "one", *arguments)
    train_in(layout, tmp_path / "other.txt", "many", *arguments)
    assert kept_steps("many") == kept_steps("one")
    assert kept_steps("many")[-1] < 200
    assert_close("many", "one", 0.05)


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_a_run_starts_from_another(text, layout):
    train(text, "parent", {"train.save_every": 3})
    for start in ("--init-from", "--branch-from"):
        one, many = f"one{start}", f"many{start}"
        train(text, one, None, start, "parent:3")
        train_in(layout, text, many, None, start, "parent:3")
        assert_close(many, one, 1e-4)


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_a_time_budget_becomes_one_plan_for_all(text, layout):
    train_in(layout, text, "run", {"train.steps": None, "train.log_every": None}, "--time", "3s")
    assert metrics("run", "valid/loss")[-1][0] == kept_steps("run")[-1]
    assert "finished" in run("train", "--name", "run").stderr


@pytest.mark.parametrize(
    ("blocks", "head", "stages", "counts"),
    [(4, 0, 2, [2, 2]), (4, 2, 2, [3, 1]), (3, 99, 3, [1, 1, 1]), (12, 4, 4, [4, 4, 3, 1])],
)
def test_stages_have_a_block_each_and_similar_work(blocks, head, stages, counts):
    layers = [[torch.empty(size)] for size in (50, *[1] * blocks, head)]
    spans = cut(layers, stages)
    assert [layer for span in spans for layer in span] == list(range(blocks + 2))
    assert [sum(1 <= layer <= blocks for layer in span) for span in spans] == counts

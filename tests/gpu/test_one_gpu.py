import json
import math

import pytest

from lmp.tasks.samples import write_sample
from tests.distributed.support import TAGS, assert_close
from tests.support import (
    checkpoints,
    interrupted_at,
    metrics,
    run,
    run_json,
    train,
    values,
    weight_bytes,
)
from tests.tasks.support import CASES, train_case

CUDA = {"train.device": "cuda", "train.steps": 20, "train.compile": False, "train.eval_tokens": 0}


def test_fp32_follows_the_cpu_and_is_scored_alike_there(text):
    train(text, "cpu", CUDA | {"train.device": "cpu"})
    train(text, "gpu", CUDA)
    assert_close("gpu", "cpu", 1e-3)
    loss = run_json("eval", "gpu", "--device", "cpu")["loss"]
    assert loss == pytest.approx(values("gpu", "valid/loss")[-1], rel=1e-4)
    assert run_json("generate", "gpu", "The", "--device", "cuda")[0]["prompt"] == "The"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.precision": "auto", "model.tied": True, "train.recompute": True},
        {"train.precision": "fp16", "optim.kind": "adamw"},
        {"train.precision": "auto", "train.compile": True},
    ],
)
def test_resuming_is_exact(text, settings):
    settings = CUDA | {"model.dropout": 0.2} | settings
    train(text, "whole", settings)
    with interrupted_at(7):
        train(text, "broken", settings, status=130)
    train(text, "broken", settings)
    assert weight_bytes("broken") == weight_bytes("whole")
    for tag in TAGS:
        assert metrics("broken", tag) == metrics("whole", tag) != []


def test_fp16_scales_the_loss_and_follows_fp32(text):
    train(text, "fp32", CUDA)
    train(text, "fp16", CUDA | {"train.precision": "fp16"})
    state = json.loads((checkpoints("fp16")[-1] / "state.json").read_text())
    assert 1 <= state["progress"]["loss_scale"] < math.inf
    assert values("fp16", "train/loss") == pytest.approx(values("fp32", "train/loss"), rel=0.05)


def test_compiled_follows_eager(text):
    train(text, "eager", CUDA)
    assert "compiled" in train(text, "compiled", CUDA | {"train.compile": True}).stderr
    assert_close("compiled", "eager", 1e-3)


@pytest.mark.parametrize("case", CASES)
def test_every_task_follows_the_cpu_and_resumes_exactly(data, case):
    settings = CUDA | {"train.steps": 6, "optim.kind": "sgd", "optim.lr": 0.05}
    train_case(data, case, "cpu", settings | {"train.device": "cpu"})
    train_case(data, case, "gpu", settings)
    assert_close("gpu", "cpu", 5e-3)
    settings |= {"train.precision": "auto", "model.dropout": 0.1}
    train_case(data, case, "whole", settings)
    with interrupted_at(3):
        train_case(data, case, "broken", settings, status=130)
    train_case(data, case, "broken", settings)
    assert weight_bytes("broken") == weight_bytes("whole")


@pytest.mark.parametrize("more", [{"train.compile": False}, {"train.compile": True}])
@pytest.mark.parametrize("task", ["causal", "preference"])
def test_lora_resumes_exactly(text, tmp_path, task, more):
    train(text, "base", CUDA | {"model.context": 128})
    data = write_sample(task, tmp_path)
    given = (f"--set={key}={json.dumps(value)}" for key, value in (CUDA | more).items())
    command = "train", data, f"--task={task}", "--init-from=base", "--set=lora.rank=4", *given
    run(*command, "--name=whole")
    with interrupted_at(7):
        run(*command, "--name=broken", status=130)
    run("train", "--name=broken")
    assert weight_bytes("broken") == weight_bytes("whole")

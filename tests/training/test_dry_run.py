import os
import tomllib

import pytest

from lmp.training.trainer import Trainer
from tests.support import flags, folder, interrupted_at, run, run_json, train, values

pytestmark = pytest.mark.usefixtures("exp")

H100 = ("--dry-run", "--assume", "gpu=h100", "gpus=8", "corpus=100G")


def test_the_flops_and_the_disk_are_those_of_the_run(text):
    settings = {"train.steps": 12, "train.save_every": 1, "model.width": 128}
    planned = run_json("train", text, *flags(settings), "--dry-run")
    train(text, "run", settings)
    tokens, flops = (values("run", f"train/{key}_per_second")[-1] for key in ("tokens", "flops"))
    assert planned["flops"] == pytest.approx(12 * 4 * 16 * flops / tokens)
    used = sum(path.stat().st_size for path in folder("run").rglob("*.*"))
    assert used < planned["disk_bytes"] < 2 * used
    assert planned["seconds"] == planned["seconds_left"] > 0


def test_a_stopped_run_costs_only_what_is_left(text):
    whole = run_json("train", text, *flags(), "--dry-run")
    with interrupted_at(2):
        train(text, "run", status=130)
    assert run_json("train", "--name", "run", "--dry-run")["flops"] == whole["flops"] * 4 / 6
    train(text, "run")
    assert run_json("train", "--name", "run", "--dry-run")["flops"] == 0


def test_a_plan_for_other_gpus_fills_the_time_and_trains_anywhere(text, tmp_path, exp):
    planned = run_json("train", text, "--time", "4h", *H100)
    assert planned["assumed"] == {"gpu": "h100", "gpus": 8, "corpus": 10**11}
    assert planned["seconds"] == pytest.approx(4 * 3600, rel=0.05)
    assert 0.3 < planned["flops"] / (8 * 989e12 * 4 * 3600) < 0.45
    assert 40e9 < planned["peak_memory_bytes"] < 80e9
    assert planned["vocab_size"] == 32768

    printed = run("train", text, "--time", "4h", *H100).stdout
    assert "# This is an estimate for 8 × h100 and 100 GB of text." in printed
    assert os.fspath(text.parent) not in printed
    config = tomllib.loads(printed)
    assert not config["train"].keys() & {"device", "precision", "kernels", "micro_batch_size"}
    assert not exp.exists()

    (tmp_path / "plan.toml").write_text(run("train", text, "--steps", 3, *H100).stdout)
    assert run_json("train", text, "--config", tmp_path / "plan.toml")["step"] == 3


def test_train_ddp_plans_for_its_own_layout_and_starts_nothing(text):
    large = ["--set=model.layers=32", "--set=model.width=4096", "--tokens=1B", "--dry-run"]
    assert "fsdp" in run("train", text, *large, "--assume=gpu=A100,gpus=8", status=2).stderr
    result = run("train-ddp", "--nproc=8", "--strategy=fsdp", text, *large, "--assume=gpu=a100")
    assert "cuda, bf16, compiled; fsdp on 8 processes" in result.stderr


def test_a_long_budget_times_no_long_step(text, monkeypatch):
    monkeypatch.setattr(Trainer, "update", lambda _: pytest.fail("A step was timed."))
    planned = run_json("train", text, "--time", "300d", "--dry-run", "--assume", "corpus=1T")
    assert planned["seconds"] == pytest.approx(300 * 86400, rel=0.05)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--assume gpu=h100", "Add --dry-run"),
        ("--dry-run --assume gpu=h1000", "h100, h200"),
        ("--dry-run --assume gpus=8", "needs gpu="),
        ("--dry-run --assume gpu=t4 gpus=0", "from 1"),
        ("--dry-run --assume gpu=t4 cards=2", '"cards"'),
        ("--dry-run --assume corpus=lots", "such as 500M"),
        ("--dry-run --assume corpus=100", "with its unit"),
        ("--dry-run --assume h100", '"h100"'),
    ],
)
def test_a_bad_assumption_is_named(text, words, named):
    assert named in run("train", text, *words.split(), status=2).stderr

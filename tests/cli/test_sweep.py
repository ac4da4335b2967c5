import json
import statistics
import tomllib

import psutil
import pytest

from lmp.config import grid
from tests.distributed.support import is_gone, wait_until
from tests.support import flags, folder, run, run_json, snapshot, spawn, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")


def command(text, *more, settings=None, name="s"):
    return "sweep", text, "--name", name, *flags(settings), *more


def config(name):
    tables = tomllib.loads((folder(name) / "config.toml").read_text())
    return {f"{table}.{key}": value for table, own in tables.items() for key, value in own.items()}


def differing(*names):
    first, *others = map(config, names)
    return {key for own in others for key in own | first if own.get(key) != first.get(key)}


def test_a_sweep_averages_ordinary_runs_and_a_diverged_one_is_a_result(text, tmp_path):
    sweep = command(text, "--vary=optim.lr=1e30,0.01", "--seeds=2", "--seed=5")
    wild, good = rows = run_json(*sweep)
    assert (wild["settings"], wild["mean"], wild["diverged"]) == ({"optim.lr": 1e30}, None, 2)
    assert good["runs"] == ["s-lr0.01-seed5", "s-lr0.01-seed6"]
    scores = [run_json("eval", name)["loss"] for name in good["runs"]]
    assert (good["mean"], good["std"]) == (statistics.mean(scores), statistics.stdev(scores))
    assert differing(*wild["runs"], *good["runs"]) == {"optim.lr", "train.seed"}
    run("verify", good["runs"][0])
    assert [own["state"] for own in run_json("runs", "s")] == ["diverged"] * 2 + ["finished"] * 2

    before = [snapshot(folder(name)) for name in wild["runs"] + good["runs"]]
    assert run_json("sweep", "--name=s") == rows
    assert [snapshot(folder(name)) for name in wild["runs"] + good["runs"]] == before
    assert "train.steps: 6 -> 7" in run(*sweep, "--set=train.steps=7", status=2).stderr
    table = run(*sweep, "--set=train.steps=7", "--replace", "--seeds=1").stdout
    assert "0/1 (1 diverged)" in table
    assert [own["steps"] for own in run_json("runs")] == [7, 7]


def test_only_what_follows_from_the_shape_is_chosen_anew(text):
    free = dict.fromkeys(["model.layers", "model.dropout", "model.width"]) | {"train.steps": 2}
    varied = "--vary=model.width=32,64", "--vary=optim.kind=muon,adamw", "--vary=optim.lr=0.01,2"
    result = run(*command(text, *varied, settings=free), "--json")
    names = [row["runs"][0] for row in json.loads(result.stdout)]
    assert names[0] == "s-width32-muon-lr0.01-seed0"
    assert differing(*names[0:2]) == differing(*names[2:4]) == {"optim.lr"}
    shape = {"model.width", "model.heads", "model.kv_heads", "model.ffn_width"}
    assert differing(names[0], names[4]) == shape
    assert {key.partition(".")[0] for key in differing(names[0], names[2])} == {"optim"}
    assert "model.heads: 1, 2" in result.stderr


def test_a_killed_sweep_leaves_no_process_and_ends_with_the_same_table(text):
    more = "--vary=model.kind=lstm,transformer", "--seeds=2", "--jobs=2"
    settings = {"train.steps": 60, "train.save_every": 5}
    whole = run(*command(text, *more, settings=settings, name="whole")).stdout
    with spawn(*command(text, *more, settings=settings)) as process:
        wait_until(lambda: any(folder("s-lstm-seed1").glob("checkpoints/step-*")))
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(is_gone, family)))
    assert not folder("s-transformer-seed1").joinpath("checkpoints/step-00000060").exists()
    assert run(*command(text, *more, settings=settings)).stdout == whole
    assert weight_bytes("s-lstm-seed1") == weight_bytes("whole-lstm-seed1")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "Say what to compare"),
        (["--vary=optim.lr"], "KEY=V1,V2"),
        (["--vary=optim.rl=1,2"], "Did you mean optim.lr"),
        (["--vary=optim.lr=0.1,-1"], "cannot be -1"),
        (["--vary=train.seed=1,2"], "--seeds"),
        (["--vary=model.kind=lstm,mlp"], "cannot be 'mlp'"),
        (["--vary=schedule.warmup_steps=1,99"], "must be shorter"),
        (["--seeds=999999999"], "the limit is 10,000"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run_starts(text, exp, more, message):
    assert message in run(*command(text, *more), status=2).stderr
    assert not [*exp.glob("[!.]*")]


def test_values_are_read_as_people_type_them_and_give_distinct_names():
    typed = ["optim.betas=[0.9,0.95], [0.8,0.9]", "Optim.LR=1e-2, .01,3e-3,", "data.train=a/b,a_b"]
    varied = grid.parse(typed)
    assert varied == {
        "optim.betas": [[0.9, 0.95], [0.8, 0.9]],
        "optim.lr": [0.01, 0.003],
        "data.train": [["a/b"], ["a_b"]],
    }
    names = {grid.run_name("s", own, 0) for own in grid.combinations(varied, 1)}
    assert len(names) == 8
    assert not any("/" in name for name in names)


def test_a_sweep_never_takes_over_a_run_of_the_same_name(text):
    run("train", text, "--name=s-seed0", *flags({"optim.lr": 0.02}))
    before = snapshot(folder("s-seed0"))
    for more in ((), ("--replace",)):
        assert "not part of this sweep" in run(*command(text, "--seeds=2", *more), status=2).stderr
    assert snapshot(folder("s-seed0")) == before

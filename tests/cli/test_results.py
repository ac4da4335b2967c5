"""Tables and plots over seeds."""

import csv
import io
import os
import statistics

import pytest
from markdown_it import MarkdownIt

from lmp.experiment import comparison, history, plot
from tests.support import run, run_json, train, values

ODD = "=a|b_&%$x^$ [*c*](d)<i>`--{#~"
SEEDS = ["low-seed0", "low-seed1", "low-seed2"]


@pytest.fixture(scope="module", autouse=True)
def runs(text, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMP_EXP_DIR", os.fspath(tmp_path_factory.mktemp("exp")))
        for seed, name in enumerate(SEEDS):
            train(text, name, {"optim.lr": 0.01, "train.seed": seed})
        train(text, ODD, {"optim.lr": 0.02})
        train(text, "huge", {"optim.lr": 30, "optim.weight_decay": 0})
        train(text, "nan", {"optim.lr": 1e30}, status=1)
        yield


def names(*arguments):
    return [row["name"] for row in run_json("runs", *arguments)]


def test_seeds_are_grouped_into_a_mean_and_a_spread():
    groups = {row["name"]: row for row in run_json("runs", "--group")}
    assert groups.keys() == {ODD, "huge", "low", "nan"}
    low, scores = groups["low"], [run_json("eval", name)["loss"] for name in SEEDS]
    assert (low["mean"], low["std"]) == (statistics.mean(scores), statistics.stdev(scores))
    assert (low["runs"], low["settings"]["optim.lr"]) == (SEEDS, 0.01)
    assert low["parameters"] == run_json("train", "--name", SEEDS[0])["parameters"]
    assert (groups["nan"]["diverged"], groups["nan"]["mean"], groups[ODD]["std"]) == (1, None, None)
    assert f"{low['mean']:.4f} ± {low['std']:.4f}" in run("runs", "--group").stdout


def test_runs_are_chosen_by_pattern_and_sorted():
    assert names("low-*[02]", ODD) == ["low-seed0", "low-seed2", ODD]
    assert "matches" in run("runs", "high-*", status=2).stderr
    assert names("--group", "--sort=-optim.lr") == ["nan", "huge", ODD, "low"]
    assert names("--sort=best_loss")[-2:] == ["huge", "nan"]
    assert "best_loss" in run("runs", "--sort=los", status=2).stderr


def test_names_stay_text_in_every_format():
    def table(format):
        return run("runs", ODD, "low-*", "--group", "--format", format).stdout

    odd, low = csv.DictReader(io.StringIO(table("csv")))
    assert (odd["name"], odd["optim.lr"]) == ("'" + ODD, "0.02")
    assert float(low["mean"]) == run_json("runs", "low-*", "--group")[0]["mean"]
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table("markdown"))
    cells = [[(part.type, part.content) for part in own.children] for own in tokens if own.children]
    assert [("text", ODD)] in cells
    assert table("latex").splitlines()[4].split(" & ")[0] == (
        r"=a\textbar{}b\_\&\%\$x\textasciicircum{}\$ {[}{*}c{*}](d)\textless{}i\textgreater{}"
        r"\textasciigrave{}-{}-\{\#\textasciitilde{}"
    )


@pytest.mark.parametrize("log_axes", ["", "xy"])
def test_a_plot_has_bands_and_is_not_flattened_by_a_diverged_run(tmp_path, log_axes):
    def axes(*patterns):
        groups = comparison.by_seed(history.histories(patterns))
        return plot._figure(groups, "steps", log_axes).axes[0]

    alone, together = axes("low-*"), axes("low-*", "huge", "nan")
    assert max(values("huge", "train/loss")) > 100
    assert together.get_ylim() == alone.get_ylim()
    assert together.get_yscale() == together.get_xscale() == ("log" if log_axes else "linear")
    last = [values(name, "train/loss")[-1] for name in SEEDS]
    mean, std = statistics.mean(last), statistics.stdev(last)
    (band,) = together.collections
    edges = [y for x, y in band.get_paths()[0].vertices if x == 6]
    assert (min(edges), max(edges)) == pytest.approx((mean - std, mean + std))
    run("runs", "--group", "--plot", path := tmp_path / "a.svg", *["--log=xy"] * bool(log_axes))
    assert "nan (diverged)" in path.read_text()
    assert "mathdefault" not in path.read_text()


def test_a_repeated_seed_does_not_shrink_the_spread(text, exp):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(text, name, {"train.seed": seed})
    assert [row["runs"] for row in run_json("runs", "--group")] == [["a", "c"], ["b"]]

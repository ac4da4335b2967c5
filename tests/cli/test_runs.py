import json
import sys
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from lmp.experiment.folder import Experiment
from lmp.experiment.history import History
from tests.support import folder, interrupted_at, run, run_json, train, values

pytestmark = pytest.mark.usefixtures("exp")

ODD = "_$x^$ [red]<b>"


@pytest.fixture
def two_runs(text):
    train(text, "whole", {"optim.lr": 0.02, "train.eval_every": 2})
    with interrupted_at(3):
        train(text, ODD, {"optim.lr": 0.01, "train.eval_every": 2}, status=130)


def test_the_table_has_progress_scores_and_only_the_settings_that_differ(two_runs):
    odd, whole = run_json("runs")
    assert (odd["state"], odd["step"], odd["steps"], odd["tokens"]) == ("stopped", 3, 6, 192)
    assert (whole["state"], whole["step"], whole["tokens"]) == ("finished", 6, 384)
    assert whole["best_loss"] == run_json("eval", "whole")["loss"]
    assert whole["best_bits_per_byte"] == run_json("eval", "whole")["bits_per_byte"]
    assert (odd["settings"], whole["settings"]) == ({"optim.lr": 0.01}, {"optim.lr": 0.02})
    lines = run("runs").stdout.splitlines()
    assert lines[1].startswith(f"{ODD}  stopped     3/6")
    assert lines[-1].split() == ["optim.lr", "0.01", "0.02"]
    assert [one["settings"] for one in run_json("runs", "whole")] == [{}]


def test_a_live_run_is_shown_as_far_as_it_has_logged(two_runs):
    with (folder(ODD) / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 4, "train/tokens_per_second": 32}) + '\n{"step": 5, "tr')
    [stopped] = run_json("runs", ODD)
    with Experiment(ODD).locked():
        [live] = run_json("runs", ODD)
    assert (stopped["step"], live["step"], live["state"]) == (3, 4, "running")
    assert live["seconds"] == pytest.approx(stopped["seconds"] + 64 / 32)


def test_a_damaged_run_does_not_hide_the_others(two_runs):
    (folder(ODD) / "manifest.json").write_text("{")
    result = run("runs", "--json")
    assert [one["name"] for one in json.loads(result.stdout)] == ["whole"]
    assert "damaged" in result.stderr
    assert "damaged" in run("runs", ODD, status=2).stderr


def test_no_runs_is_no_error(exp):
    assert run_json("runs") == []
    assert "no runs" in run("runs").stderr
    assert not exp.exists()


def test_curves_follow_steps_tokens_or_time(two_runs):
    history, losses = History.read(Experiment("whole")), values("whole", "valid/loss")
    assert history.curve("valid/loss", "steps") == ([2, 4, 6], losses)
    assert history.curve("valid/loss", "tokens") == ([128, 256, 384], losses)
    each = [64 / speed for speed in values("whole", "train/tokens_per_second")]
    assert history.curve("valid/loss", "time")[0] == pytest.approx(
        [sum(each[:n]) for n in (2, 4, 6)]
    )


def test_a_plot_shows_names_as_text_and_replaces_only_its_like(two_runs, tmp_path):
    run("runs", "--plot", picture := tmp_path / "curves.svg")
    run("runs", "--plot", picture, "--against=tokens")
    texts = {element.text for element in ElementTree.parse(picture).iterfind(".//{*}text")}
    assert {ODD, "whole", "Tokens"} <= texts
    run("runs", "--plot", picture := tmp_path / "curves.png", "--against=time")
    assert picture.read_bytes().startswith(b"\x89PNG")
    picture.write_bytes(b"a photo")
    assert "not an earlier plot" in run("runs", "--plot", picture, status=2).stderr
    assert picture.read_bytes() == b"a photo"


def test_plotting_names_what_it_needs(two_runs, tmp_path, monkeypatch):
    assert ".png, .svg or .pdf" in run("runs", "--plot", tmp_path / "a.txt", status=2).stderr
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in run("runs", "--plot", tmp_path / "a.png", status=2).stderr


def test_tensorboards_hparams_tab_has_settings_and_final_scores(two_runs, exp):
    run("train", "--name", ODD)
    events = EventMultiplexer().AddRunsFromDirectory(str(exp))
    events.Reload()
    context = TBContext(data_provider=MultiplexerDataProvider(events, str(exp)))
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=[api_pb2.STATUS_UNKNOWN], slice_size=10
    )
    handler = list_session_groups.Handler(
        RequestContext(), backend_context.Context(context), "", request
    )
    groups = {group.name: group for group in handler.run().session_groups}
    for name, lr in ((ODD, 0.01), ("whole", 0.02)):
        assert groups[name].hparams["optim.lr"].number_value == lr
        scores = {value.name.tag: value.value for value in groups[name].metric_values}
        assert scores["valid/loss"] == pytest.approx(values(name, "valid/loss")[-1])

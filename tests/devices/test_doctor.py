import json

import pytest
import torch

from lmp.tasks import TASKS, samples
from lmp.tools import doctor
from lmp.training.trainer import Trainer
from tests.support import run


def test_every_built_in_task_has_a_sample():
    assert {task for task, spec in TASKS.items() if str(spec).startswith("lmp.")} == {*samples.ROWS}


def test_a_fault_is_reported_and_stops_no_other_check(monkeypatch, exp):
    monkeypatch.setenv("LMP_CACHE_DIR", "restored afterwards")
    monkeypatch.setattr(doctor, "ROWS", ["tag"])
    monkeypatch.setattr(doctor, "_CONTINUED", {})
    monkeypatch.setattr(doctor, "_fits_with_subwords", lambda _: (True, "It is left out."))
    monkeypatch.setattr(doctor, "_TIMED", dict.fromkeys(doctor._TIMED, (1, 32, 16, 2)))
    monkeypatch.setattr(doctor, "_TIMED_SECONDS", 0.01)
    assert "FAILED" not in run("doctor").stdout

    monkeypatch.setattr(Trainer, "evaluate", lambda _: 1 / 0)
    monkeypatch.setattr(doctor.memory, "peak_bytes", lambda *_: 1000)
    report = json.loads(run("doctor", "--json", status=1).stdout)
    failed = {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}
    assert [*failed] == ["tag trains", "tag meets its memory estimate"]
    assert "ZeroDivisionError" in failed["tag trains"]
    assert report["checks"][-1]["name"] == "speed"
    assert not exp.exists()


@pytest.mark.parametrize("task", [*samples.ROWS, *doctor._CONTINUED])
def test_every_task_passes_the_check_that_it_trains(monkeypatch, tmp_path, task):
    monkeypatch.setattr(doctor, "ROWS", samples.ROWS.keys() & {task})
    monkeypatch.setattr(doctor, "_FOR_EACH_TASK", {"trains": doctor._trains})
    found = doctor.examine(torch.device("cpu"), tmp_path)
    check = next(check for check in found if check["name"] == f"{task} trains")
    assert check["ok"], check["detail"]

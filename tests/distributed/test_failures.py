import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from lmp.distributed.workers import main as worker_main
from tests.distributed.support import (
    EACH_STRATEGY,
    in_rank,
    is_gone,
    signalled,
    train_in,
    wait_until,
    workers,
)
from tests.support import flags, folder, kept_steps, run, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")

SAVING = {"train.save_every": 2}


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_a_dead_worker_is_named_and_leaves_no_process(text, layout):
    with signalled(rank=1, step=3, number=signal.SIGKILL):
        result = train_in(layout, text, "run", SAVING, status=1)
    assert "Rank 1 was killed by SIGKILL" in result.stderr
    assert workers() == []
    assert kept_steps("run") == [2]
    run("eval", "run")


def test_a_suspended_worker_ends_the_job(text):
    with signalled(rank=1, step=3, number=signal.SIGSTOP):
        result = train_in("ddp-2", text, "run", None, "--timeout", "1s", status=1)
    assert "Rank 1 has been suspended" in result.stderr
    assert workers() == []


def start_child_and_crash(note, _):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    note.write_text(str(child.pid))
    raise ZeroDivisionError


def test_what_a_worker_has_started_ends_with_it(text, tmp_path):
    with in_rank(1, 1, partial(start_child_and_crash, tmp_path / "pid")):
        train_in("ddp-2", text, "run", status=1)
    with suppress(psutil.NoSuchProcess):
        wait_until(partial(is_gone, psutil.Process(int((tmp_path / "pid").read_text()))))


def crash_once(marker, _):
    if not marker.exists():
        marker.touch()
        raise ZeroDivisionError("a bug")


def test_a_restart_goes_on_from_the_last_checkpoint(text, tmp_path):
    train_in("ddp-2", text, "whole", SAVING)
    with in_rank(0, 3, partial(crash_once, tmp_path / "crashed")):
        result = train_in("ddp-2", text, "run", SAVING, "--restarts", 1)
    assert "Rank 0 crashed" in result.stderr
    assert "ZeroDivisionError: a bug" in result.stderr
    assert "Resuming at step 2" in (folder("run") / "logs/rank-0.log").read_text()
    assert weight_bytes("run") == weight_bytes("whole")


def test_restarts_run_out(text):
    with signalled(rank=1, step=1, number=signal.SIGKILL):
        result = train_in("ddp-2", text, "run", None, "--restarts", 1, status=1)
    assert result.stderr.count("was killed") == 2


@torch.no_grad()
def poison(trainer):
    trainer.weights["final_norm"][0] = torch.inf


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_divergence_on_one_rank_stops_all_and_is_not_retried(text, layout):
    with in_rank(1, 3, poison):
        result = train_in(layout, text, "run", SAVING, "--restarts", 3, status=1)
    assert "diverged at step 4" in result.stderr
    assert "Restart" not in result.stderr
    assert kept_steps("run") == [2]


def test_workers_that_cannot_be_started_are_an_error_and_no_abort(text):
    with mock.patch("torch.multiprocessing.start_processes", side_effect=EOFError("EOF")):
        assert "could not be started" in train_in("ddp-2", text, "run", status=1).stderr


def fill_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))


@pytest.mark.parametrize("layout", EACH_STRATEGY)
def test_a_full_disk_in_a_save_frees_the_ranks_that_wait_for_it(text, layout):
    with in_rank(0, 3, fill_disk):
        result = train_in(layout, text, "run", SAVING, "--restarts", 1, status=1)
    assert str(folder("run") / "checkpoints") in result.stderr
    assert "Restart" not in result.stderr
    assert kept_steps("run") == [2]
    assert workers() == []


def test_a_port_in_use_is_named(text):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = train_in("ddp-2", text, "run", None, "--rendezvous", f"127.0.0.1:{port}", status=1)
    assert f"Port {port} on 127.0.0.1 is in use" in result.stderr


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("", "--nproc 2"),
        ("--nproc 0", "--nproc"),
        ("--nproc 2 --strategy zero", "--strategy"),
        ("--nproc 2 --stages 2", "--strategy pipeline"),
        ("--nproc 3 --strategy pipeline --stages 2", "must divide"),
        ("--nproc 3 --strategy pipeline", "needs as many layers"),
        ("--nproc 1 --nnodes 2", "--rendezvous HOST:PORT"),
        ("--nproc 1 --node-rank 1", "below --nnodes"),
        ("--nproc 1 --nnodes 2 --rendezvous localhost", "HOST:PORT"),
        ("--nproc 1 --nnodes 2 --rendezvous localhost:65536", "HOST:PORT"),
        ("--nproc 1 --timeout soon", "--timeout takes"),
        ("--nproc 2 --valid missing.txt", "missing.txt"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(text, options, named):
    result = run("train-ddp", text, "--name", "run", *flags(), *options.split(), status=2)
    assert named in result.stderr
    assert not folder("run").exists()


def start_after_ctrl_c(*arguments):
    time.sleep(0.5)
    os.kill(multiprocessing.parent_process().pid, signal.SIGINT)
    time.sleep(0.5)
    return worker_main(*arguments)


def test_ctrl_c_is_not_lost_while_the_workers_start(text):
    with mock.patch("lmp.distributed.workers.main", start_after_ctrl_c):
        train_in("ddp-1", text, "run", status=130)
    assert not folder("run").exists()


def test_one_host_listens_on_loopback_and_ctrl_c_saves(text, tmp_path):
    (tmp_path / "tokenize.py").write_text("raise SystemExit('the working folder is imported')")
    command = [Path(sys.executable).with_name("lmp"), "train-ddp", "--nproc=2", text, "--name=run"]
    command += flags({"train.steps": 10**6})
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as launcher:
        try:
            metrics = folder("run") / "metrics.jsonl"
            wait_until(lambda: launcher.poll() or (metrics.exists() and metrics.stat().st_size))
            assert launcher.poll() is None, launcher.communicate()[1]
            family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(True)]
            sockets = [found for process in family for found in process.net_connections("tcp")]
            os.killpg(launcher.pid, signal.SIGINT)
            errors = launcher.communicate()[1]
        finally:
            launcher.kill()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert launcher.returncode == 130
    assert errors.count("Device: cpu") == 1
    assert "FutureWarning" not in errors
    assert errors.splitlines()[-1].startswith(
        f"Stopped and saved at step {kept_steps('run')[-1]:,}"
    )
    wait_until(lambda: all(map(is_gone, family)))

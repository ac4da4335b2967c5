"""Two launchers on loopback, each with folders of its own."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from lmp import api
from lmp.distributed import group
from lmp.distributed.job import Address, Job, Outcome
from lmp.distributed.launch import launch
from lmp.distributed.layout import Method
from lmp.distributed.rendezvous import Rendezvous
from lmp.errors import InputError, RunError
from tests.distributed.support import assert_close, free_port, train_in
from tests.support import TINY, flags, kept_steps, run, train, weight_bytes

pytestmark = pytest.mark.usefixtures("exp")


def on_host(place, arguments, method=None, version=None):
    """A worker's part, as if its machine had nothing but the folder `place`."""
    if place:
        os.environ.update(LMP_EXP_DIR=str(place / "exp"), LMP_CACHE_DIR=str(place / "cache"))
    arguments = dict.fromkeys(["recipe", "config", "time", "profile"]) | arguments
    with mock.patch.object(group, "version", (lambda _: version) if version else group.version):
        return api.train_in_parallel(
            None, method or Method(), valid=(), name="run", dry_run=False, **arguments
        )


def two_hosts(first, second, processes=(1, 1), hosts=(2, 2)):
    """What each launcher returns or raises."""
    address = Address("127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(launch, Job(processes[n], hosts[n], n, address), work, "lmp.running.run")
            for n, work in enumerate((first, second))
        ]
    return [future.exception() or future.result() for future in futures]


PLAIN = TINY | {"train.kernels": False}


def test_the_first_host_rules_and_the_other_needs_only_the_text(text, tmp_path):
    copy = shutil.copy(text, tmp_path / "copy.txt")
    first = partial(on_host, None, {"data": text, "settings": PLAIN}, Method("fsdp"))
    other = PLAIN | {"model.width": 64, "train.seed": 9}
    second = partial(on_host, tmp_path / "second", {"data": copy, "settings": other})
    results = two_hosts(first, second, processes=(1, 2))
    assert not any(isinstance(result, Exception) for result in results)
    train(text, "one", PLAIN)
    assert_close("run", "one", 1e-4)
    written = (tmp_path / "second/exp").rglob("*.*")
    assert sorted(path.name for path in written) == ["rank-1.log", "rank-2.log"]
    assert len(list((tmp_path / "second/cache/tokens").glob("*/train.bin"))) == 1


@pytest.mark.parametrize(
    ("content", "version", "named"),
    [
        ("Other text.\n" * 99, None, "The text on host 1 ("),
        (None, None, "On host 1 ("),
        ("", "0.0.1", "The software on host 1 ("),
    ],
    ids=["other text", "no text", "other version"],
)
def test_a_host_that_differs_is_refused_by_name(text, tmp_path, content, version, named):
    if content is not None:
        (tmp_path / "other.txt").write_text(content)
    first = partial(on_host, None, {"data": text, "settings": PLAIN})
    arguments = {"data": tmp_path / "other.txt", "settings": PLAIN}
    for error in two_hosts(first, partial(on_host, tmp_path, arguments, version=version)):
        assert isinstance(error, InputError)
        assert named in str(error)


def test_a_host_that_is_done_succeeds_though_the_first_has_left(monkeypatch):
    outcome = Rendezvous.outcome

    def lost_at_the_end(rendezvous):
        found = outcome(rendezvous)
        return Outcome.by_accident("Lost host 0") if found and rendezvous.rank else found

    monkeypatch.setattr(Rendezvous, "outcome", lost_at_the_end)
    rank = partial(os.getenv, "RANK")
    assert two_hosts(rank, rank) == ["0", None]


def test_hosts_must_agree_on_how_many_they_are():
    for error in two_hosts(print, print, hosts=(2, 3)):
        assert isinstance(error, InputError)
        assert "--nnodes is 3 on host 1" in str(error)


@pytest.mark.parametrize(
    ("host", "named"), [(0, "no host came with --node-rank 1"), (1, "Found no first host")]
)
def test_a_missing_host_is_named(host, named):
    with pytest.raises(RunError, match=named):
        launch(Job(1, 2, host, Address("127.0.0.1", free_port()), 0.5), print, "lmp.running.run")


def test_the_script_kills_one_of_two_hosts_and_resumes():
    script = Path(__file__).parents[2] / "scripts/two_hosts.py"
    result = subprocess.run([sys.executable, script, "--loopback"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Lost host 1" in result.stdout
    assert "same weights" in result.stdout


def test_torchrun_starts_the_same_run(text):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, "-m", "lmp", "train", text, "--name", "run", *flags(), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["step"] == kept_steps("run")[-1]
    assert result.stderr.count("ddp on 2 processes") == 1
    train_in("ddp-2", text, "own")
    assert weight_bytes("run") == weight_bytes("own")


def test_under_torchrun_there_is_nothing_to_launch(text, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
        monkeypatch.setenv(name, "1")
    assert "Leave out --nproc" in run("train-ddp", "--nproc", 2, text, status=2).stderr

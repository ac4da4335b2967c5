"""A run with --time plans again as it goes, and its settings alone repeat it. The clock is fake."""

import gzip
import json
import random
import sys
import time
import tomllib
from unittest import mock

import pytest

from lmp.data.readers import sampling
from lmp.hardware import contention, host
from lmp.planning.speed import Speed
from lmp.training.trainer import Trainer
from tests.data.support import text_dataset
from tests.distributed.support import train_in
from tests.support import (
    after_step,
    flags,
    folder,
    interrupted_at,
    run,
    train,
    values,
    weight_bytes,
)

pytestmark = pytest.mark.usefixtures("exp")
TIMED = {"train.steps": None, "train.save_every": 20, "train.average_ratio": 0.2}


class Clock:
    """Time passes only in the steps, each of which takes `pace(step)` seconds."""

    def __init__(self, monkeypatch, pace):
        self.now, update = 0.0, Trainer.update

        def timed_update(trainer):
            self.now += pace(trainer.state.step)
            return update(trainer)

        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr("lmp.api.training.monotonic", lambda: self.now)
        monkeypatch.setattr(Trainer, "update", timed_update)


def stored(name):
    return tomllib.loads((folder(name) / "config.toml").read_text())["train"]


@pytest.mark.parametrize("schedule", ["wsd", "cosine"])
@pytest.mark.parametrize(("before", "after"), [(0.5, 0.5), (0.3, 1.2), (1.0, 0.3)])
def test_it_ends_on_time_with_its_rate_decayed(text, monkeypatch, before, after, schedule):
    clock = Clock(monkeypatch, lambda step: before if step < 40 else after)
    train(text, "a", TIMED | {"schedule.kind": schedule}, "--time=100s")
    assert clock.now == pytest.approx(100, rel=0.025)
    rates = values("a", "train/lr")
    assert len(rates) == stored("a")["steps"]
    assert rates[-1] < 0.05 * max(rates)
    falling = rates[rates.index(max(rates)) :]
    assert falling == sorted(falling, reverse=True)


def test_twenty_kills_end_in_the_weights_of_its_config(text, monkeypatch):
    class Killed(BaseException):
        pass

    draw = random.Random(0)
    Clock(monkeypatch, lambda step: draw.choice([0.2, 0.9]) * (1 + step // 30 % 2))
    settings, kills = TIMED | {"train.save_every": 3}, 0
    for step in range(5, 105, 5):
        with after_step(step, mock.Mock(side_effect=Killed)), pytest.raises(Killed):
            train(text, "a", settings, "--time=150s")
        kills += 1
    train(text, "a", settings, "--time=150s")
    assert kills == 20
    assert len(stored("a")["earlier_plans"]) > 3

    run("verify", "a", "--all")
    run("train", "--config", folder("a") / "config.toml", "--name", "again")
    assert weight_bytes("again") == weight_bytes("a")
    run("train", "--config", folder("a") / "config.toml", "--name", "short", "--steps=300")
    assert not stored("short")["earlier_plans"]


def test_a_resumed_run_has_the_time_that_was_left_and_sleep_does_not_count(text, monkeypatch):
    clock = Clock(monkeypatch, lambda step: 3600 if step == 71 else 0.5)
    with interrupted_at(50):
        train(text, "a", TIMED, "--time=60s", status=130)
    clock.now += 5000
    run("train", "--name", "a")
    assert stored("a")["steps"] == pytest.approx(120, abs=4)


def test_a_sleep_during_a_validation_does_not_count(text, monkeypatch):
    clock, evaluate = Clock(monkeypatch, lambda step: 0.5), Trainer.evaluate

    def sleepy(trainer):
        clock.now += 3600
        return evaluate(trainer)

    monkeypatch.setattr(Trainer, "evaluate", sleepy)
    train(text, "a", TIMED | {"train.eval_every": 30}, "--time=60s")
    assert stored("a")["steps"] == pytest.approx(120, abs=4)


def test_a_stall_near_the_end_leaves_the_rate_time_to_decay(text, monkeypatch):
    clock = Clock(monkeypatch, lambda step: 9 if step == 85 else 0.2)
    train(text, "a", TIMED, "--time=30s")
    assert clock.now == pytest.approx(30, rel=0.04)
    rates = values("a", "train/lr")
    assert rates[-1] < 0.05 * max(rates)


@pytest.mark.parametrize("has_parent", [False, True])
def test_chat_ends_after_four_epochs_only_from_a_trained_model(
    text, tmp_path, monkeypatch, has_parent
):
    turns = ({"prompt": f"What is {n}?", "completion": f"It is {n}."} for n in range(100))
    (talks := tmp_path / "talks.jsonl").write_text("\n".join(map(json.dumps, turns)))
    train(text, "parent", {"train.steps": 2})
    clock = Clock(monkeypatch, lambda step: 0.5)
    start = ["--init-from=parent"] if has_parent else []
    done = run("train", talks, "--task=chat", "--name=a", "--time=100s", *start)
    assert ("More than 4 epochs would not help" in done.stderr) == has_parent
    assert (clock.now > 95) != has_parent


def test_a_branch_needs_a_few_steps_of_its_own(text, monkeypatch):
    train(text, "a", {"train.steps": 20})
    Clock(monkeypatch, lambda step: 4.0)
    refused = run("train", "--branch-from=a", "--name=b", "--time=15s", status=1)
    assert "too short to train in" in refused.stderr


def test_a_sweep_whose_time_allows_only_a_few_steps_is_refused(text, monkeypatch):
    monkeypatch.setattr(Speed, "step_seconds", lambda *_, **__: 20.0)
    given = "sweep", text, "--name=s", "--time=60s", "--seeds=2", *flags(TIMED)
    assert "too short to train in" in run(*given, status=2).stderr


def test_a_run_that_plans_again_at_the_same_step_keeps_its_first_plan(text, monkeypatch):
    pace = [0.5]
    Clock(monkeypatch, lambda step: pace[0])
    with after_step(10, lambda _: sys.exit(1)):
        train(text, "a", TIMED, "--time=60s", status=1)
    first = stored("a")["earlier_plans"][0]
    pace[0] = 1.0
    run("train", "--name", "a")
    assert stored("a")["earlier_plans"][0] == first
    run("verify", "a")


def test_a_budget_too_short_for_a_few_steps_is_no_success(text, monkeypatch):
    Clock(monkeypatch, lambda step: 4.0)
    assert "too short to train in" in train(text, "a", TIMED, "--time=15s", status=1).stderr
    assert "finished" not in run("runs").stdout


def test_a_budget_that_the_start_uses_up_is_refused(text):
    assert "too short to train in" in train(text, "a", TIMED, "--time=0.5s", status=2).stderr
    assert not folder("a").exists()


def test_all_ranks_take_one_plan(text):
    train_in("ddp-2", text, "a", TIMED, "--time=12s")
    assert stored("a")["earlier_plans"]
    run("verify", "a")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "many"])
def test_a_sample_comes_from_all_over_the_text(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(sampling, "_WHOLE_FILE_BYTES", 5000)
    lines = [f"{n} naïve {random.Random(n).getrandbits(64):x}\n" for n in range(10_000)]
    path, rows = tmp_path / name, [json.dumps({"text": line}) + "\n" for line in lines]
    if name == "many":
        path.mkdir()
        for at in range(0, len(lines), 50):
            (path / f"{at:05}.txt").write_text("".join(lines[at : at + 50]))
    else:
        data = "".join(rows if "jsonl" in name else lines).encode()
        path.write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    corpus = text_dataset(train=[str(path)], sample_bytes=40_000).train[0]
    found = "".join(corpus.documents()).splitlines(keepends=True)
    assert {*found} <= {*lines}
    assert 500 < len(found) < 2000
    assert {int(line.split()[0]) // 1000 for line in found} == {*range(10)}


def test_a_sample_of_many_large_files_has_its_size_and_not_just_their_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(sampling, "_WHOLE_FILE_BYTES", 2000)
    for file in range(300):
        lines = (f"{file:03} {line:03} text\n" for line in range(300))
        (tmp_path / f"{file:03}.txt").write_text("".join(lines))
    corpus = text_dataset(train=[str(tmp_path)], sample_bytes=25_000).train[0]
    assert corpus.stats.bytes == pytest.approx(25_000, rel=0.1)
    found = [line.split() for text in corpus.documents() for line in text.splitlines()]
    assert {int(file) // 100 for file, *_ in found} == {0, 1, 2}
    assert {int(line) // 50 for _, line, _ in found} == {*range(6)}


def test_a_sample_of_one_long_line_is_not_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(sampling, "_WHOLE_FILE_BYTES", 2000)
    (path := tmp_path / "a.txt").write_text("naïve " * 5000, encoding="cp1252")
    corpus = text_dataset(train=[str(path)], encoding="cp1252", sample_bytes=3000).train[0]
    assert {*"".join(corpus.documents()).split()} == {"naïve"}


def test_mixed_sources_share_a_sample_by_their_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(sampling, "_WHOLE_FILE_BYTES", 2000)
    paths = [tmp_path / name for name in ("a.txt", "b.txt")]
    for path in paths:
        path.write_text("".join(f"Line {n} of {path.name}\n" for n in range(20_000)))
    dataset = text_dataset(train=[*map(str, paths)], weights=[3, 1], sample_bytes=40_000)
    assert [one.stats.bytes for one in dataset.train] == pytest.approx([30_000, 10_000], rel=0.1)


def test_a_sample_holds_no_part_of_a_key_and_counts_no_binary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 3000)
    monkeypatch.setattr(sampling, "_WHOLE_FILE_BYTES", 5000)
    key = "-----BEGIN PRIVATE KEY-----\n" + f"{'Qk9' * 21}\n" * 25 + "-----END PRIVATE KEY-----\n"
    (tmp_path / "a.txt").write_text("".join(f"Line {n} is text.\n" * 9 + key for n in range(200)))
    (tmp_path / "b.dat").write_bytes(random.Random(0).randbytes(10**7))
    corpus = text_dataset(train=[str(tmp_path)], sample_bytes=100_000).train[0]
    found = "".join(corpus.documents())
    assert "Qk9" not in found
    assert 200 < found.count("Line") < 900


def test_a_timed_run_reads_a_sample_and_resumes_on_it(tmp_path, text, monkeypatch):
    monkeypatch.setattr("lmp.planning.time_budget._LEAST_SAMPLE_BYTES", 20_000)
    monkeypatch.setattr("lmp.planning.time_budget._SAMPLED_BYTES_PER_TOKEN", 1e-6)
    (large := tmp_path / "large").mkdir()
    for number in range(100):
        (large / f"{number}.txt").write_text(f"{random.Random(number).getrandbits(4000):x}")
    Clock(monkeypatch, lambda step: 1.0)
    given = "train", large, "--valid", text, "--name=a", "--time=20s", *flags(TIMED)
    with interrupted_at(5):
        assert "21 documents" in run(*given, status=130).stderr
    assert "21 documents" in run(*given).stderr


@pytest.mark.parametrize(("quota", "most"), [("100000 100000", 1), ("max 100000", None)])
def test_the_cores_follow_a_containers_quota(tmp_path, monkeypatch, quota, most):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text(quota)
    assert host.cores() == (most or 64)


@pytest.mark.parametrize(("cores", "threads"), [(2, 2), (8, 4), (8, 8), (64, 2), (16, 5)])
def test_the_sleeping_threads_just_outnumber_the_cores(monkeypatch, cores, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    counted_by_openmp = threads + contention._teams_to_outnumber_the_cores() * (threads - 1)
    assert cores < counted_by_openmp < cores + threads

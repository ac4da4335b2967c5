"""These tests register a device, so test_stand_in.py runs them in a process of their own."""

from unittest import mock

import pytest

from lmp.training.trainer import Trainer
from tests.devices import stand_in
from tests.distributed.support import assert_close
from tests.support import interrupted_at, train, weight_bytes
from tests.tasks.support import CASES, train_case

BRIEF = {"train.steps": 3, "train.kernels": False, "train.workers": 0, "train.eval_tokens": 64}
MPS = BRIEF | {"train.device": "mps"}
# On any other device than a CPU, torch's GRU and LSTM call fused cells, which the stand-in lacks.
FUSED = ("gru", "lstm", "gnmt")


@pytest.mark.parametrize("case", ["causal", *(case for case in CASES if case not in FUSED)])
def test_every_task_follows_the_cpu_and_a_step_never_waits(data, case):
    def run(name, settings):
        settings = settings | {"optim.kind": "sgd", "optim.lr": 0.05}
        if case in CASES:
            train_case(data, case, name, settings)
        else:
            train(data / "prose.txt", name, settings)

    update, seen = Trainer._update, []

    def counting(trainer, batch):
        stand_in.traffic.clear()
        result = update(trainer, batch)
        seen.append((stand_in.traffic.copy(), sum(map(len, batch.micro_batches))))
        return result

    run("cpu", BRIEF)
    with stand_in.as_mps(), mock.patch.object(Trainer, "_update", counting):
        run("device", MPS)
    assert_close("device", "cpu", 1e-4)
    assert len(seen) == 3
    for traffic, tensors in seen:
        assert dict(traffic) == {"uploads": tensors, "waits": 0}


def test_recomputing_draws_the_same_masks_and_a_run_resumes_exactly(text):
    settings = MPS | {"model.dropout": 0.3}
    with stand_in.as_mps():
        train(text, "kept", settings)
        with interrupted_at(1):
            train(text, "recomputed", settings | {"train.recompute": True}, status=130)
        train(text, "recomputed", settings | {"train.recompute": True})
    assert weight_bytes("recomputed") == weight_bytes("kept")

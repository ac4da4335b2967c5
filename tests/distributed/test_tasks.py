"""Every task gives the same run on several processes as on one."""

import pytest

from tests.distributed.support import LAYOUTS, assert_close, signalled
from tests.support import flags, folder, metrics, run, values, weight_bytes
from tests.tasks.support import CASES, pairs, train_case, write_pairs

pytestmark = pytest.mark.usefixtures("exp")

UNEVEN = {"train.batch_size": 7, "train.micro_batch_size": 2, "train.average_ratio": 0.5}
BY_TOKENS = {"train.batch_size": None, "train.batch_tokens": 64, "train.micro_batch_size": None}
EVERY_WAY = ["ddp-2", "fsdp-2", "pipeline-2"]
WAYS = dict.fromkeys(CASES, EVERY_WAY[:1]) | dict.fromkeys(["electra", "span"], EVERY_WAY[:2])
WAYS |= dict.fromkeys(["lstm", "sampled", "chat", "bert", "translate", "gnmt"], EVERY_WAY)


def train_in(layout, *arguments, **options):
    return train_case(*arguments, command=("train-ddp", *LAYOUTS[layout]), **options)


@pytest.mark.parametrize("case", CASES)
def test_rows_of_uneven_length_give_the_same_losses_and_scores(data, case):
    settings = UNEVEN | {"optim.kind": "sgd", "optim.lr": 0.05, "train.steps": 4}
    settings |= BY_TOKENS if case in ("chat", "translate") else {}
    train_case(data, case, "one", settings)
    for layout in WAYS[case]:
        train_in(layout, data, case, layout, settings)
        assert_close(layout, "one", 1e-5)
        for score in ("average/loss", "rtd_auc", "mlm_accuracy", "f1", "accuracy", "chrf"):
            wanted = pytest.approx(values("one", f"valid/{score}"), rel=1e-4)
            assert values(layout, f"valid/{score}") == wanted, (layout, score)


@pytest.mark.parametrize("layout", ["ddp-3", "fsdp-3", "pipeline-2x2"])
def test_seven_pairs_and_one_to_validate_are_each_used_once(tmp_path, layout):
    train, valid = write_pairs(tmp_path, pairs(7)), write_pairs(tmp_path, pairs(1, 1), "valid")
    arguments = [*train, "--valid", valid[0], "--valid", valid[1]]
    arguments += flags(CASES["translate"] | {"train.batch_size": 2, "train.steps": 4})
    run("train", *arguments, "--name", "one")
    run("train-ddp", *LAYOUTS[layout], *arguments, "--name", "many")
    assert values("many", "valid/examples") == [1]
    assert metrics("many", "valid/tokens") == metrics("one", "valid/tokens")
    assert_close("many", "one", 1e-4)


@pytest.mark.parametrize(
    ("case", "layout"), [("electra", "fsdp-2"), ("sampled", "fsdp-2"), ("translate", "pipeline-2")]
)
def test_a_stopped_job_resumes_exactly(data, case, layout):
    settings = {"model.dropout": 0.1} | (BY_TOKENS if case == "translate" else {})
    train_in(layout, data, case, "whole", settings)
    with signalled(1, 3):
        train_in(layout, data, case, "broken", settings, status=143)
    train_in(layout, data, case, "broken", settings)
    assert weight_bytes("broken") == weight_bytes("whole")


@pytest.mark.parametrize(
    ("case", "layout", "message"),
    [("electra", "pipeline-2", "cannot run as a pipeline"), ("gnmt", "pipeline-3", "--stages 2")],
)
def test_a_strategy_that_a_task_cannot_use_is_refused_at_the_start(data, case, layout, message):
    result = train_in(layout, data, case, "run", status=2)
    assert message in result.stderr
    assert "Read " not in result.stderr
    assert not folder("run").exists()

from functools import partial

import pytest

from lmp.config import overrides
from lmp.config.catalog import draft
from lmp.distributed.layout import Method
from lmp.planning.assumptions import Assumptions
from lmp.planning.autoconfig import resolve
from lmp.planning.memory import state_bytes
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import outline
from tests.distributed.support import assert_close, in_rank, train_in
from tests.support import TINY, train


def resolved(given, layout):
    given = overrides.normalise(TINY | {"train.kernels": False} | given)
    return resolve(draft(given), DataStats(10_000, 1000, 64), layout)


def test_the_estimate_does_not_divide_a_pipelines_16_bit_copies():
    settings = resolved({}, layout := Method("pipeline").layout(2, 2))
    wide = state_bytes(settings, 64, layout)
    settings.train.precision = "bf16"
    copies = 2 * outline(settings, 64).parameter_count()
    assert state_bytes(settings, 64, layout) - wide == pytest.approx(copies, abs=4)


def test_seven_billion_parameters_need_little_of_each_of_many_gpus():
    layout = Assumptions("h100", 512).layout(Method("fsdp"))
    settings = resolved({"model.layers": 32, "model.width": 4096}, layout)
    assert outline(settings, 32768).parameter_count() > 6e9
    assert state_bytes(settings, 32768, layout) < 10e9


def watch_the_blocks(note, trainer):
    seen = {"weights": set(), "whole gradients": 0}

    def look(block, _):
        seen["weights"].add(str(block.attention.qkv.weight.dtype))
        for other in trainer.model.blocks:
            for own in other._get_fsdp_state()._fsdp_param_group.fsdp_params:
                whole = own.unsharded_accumulated_grad, own.unsharded_param.grad
                seen["whole gradients"] += any(gradient is not None for gradient in whole)
        note.write_text(repr(seen))

    trainer.model.blocks[0].register_forward_pre_hook(look)


def test_fsdp_gathers_16_bits_and_keeps_no_whole_gradient(exp, text, tmp_path):
    settings = {"train.precision": "bf16", "train.kernels": False, "train.micro_batch_size": 1}
    train(text, "one", settings)
    with in_rank(1, 1, partial(watch_the_blocks, tmp_path / "seen")):
        train_in("fsdp-2", text, "many", settings)
    seen = {"weights": {"torch.bfloat16"}, "whole gradients": 0}
    assert (tmp_path / "seen").read_text() == repr(seen)
    assert_close("many", "one", 0.03)

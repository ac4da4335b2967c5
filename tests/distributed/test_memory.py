import pytest

from lmp.config import overrides
from lmp.config.catalog import draft
from lmp.distributed.layout import Method
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import outline
from lmp.training.autoconfig import resolve, state_bytes
from tests.support import TINY


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
def test_the_estimate_does_not_divide_the_16_bit_copies(strategy):
    layout = Method(strategy).layout(2, 2)
    given = overrides.normalise(TINY | {"train.kernels": False})
    settings = resolve(draft(given), DataStats(10_000, 1000, 64), layout)
    wide = state_bytes(settings, 64, layout)
    settings.train.precision = "bf16"
    copies = 2 * outline(settings, 64).parameter_count()
    assert state_bytes(settings, 64, layout) - wide == pytest.approx(copies, abs=4)

import pytest

from lmp.config import layers
from lmp.distributed.layout import Method
from lmp.models import outline
from lmp.training import memory
from lmp.training.resolution import resolve
from lmp.training.sizing import Facts
from tests.support import TINY


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
def test_the_estimate_does_not_divide_the_16_bit_copies(strategy):
    layout = Method(strategy).layout(2, 2)
    given = layers.normalise(TINY | {"train.kernels": False})
    settings = resolve(given, Facts(10_000, 1000, 64, layout))
    wide = memory.state_bytes(settings, 64, layout)
    settings.train.precision = "bf16"
    copies = 2 * outline(settings, 64).weight_count()
    assert memory.state_bytes(settings, 64, layout) - wide == pytest.approx(copies, abs=4)

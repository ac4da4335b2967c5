"""This module holds GNMT's settings and sizing."""

import math
from typing import Any

from lmp.errors import InputError
from lmp.models.spec import Lazy, ModelSpec, TyingSettings
from lmp.settings import Draft


class GnmtSpec(ModelSpec[TyingSettings]):
    settings = TyingSettings
    network = Lazy("lmp.models.gnmt.model:Gnmt")
    ladder = (
        *[(2, 64), (2, 96), (2, 128), (2, 192), (2, 256)],
        *[(3, 384), (4, 512), (4, 768), (4, 1024)],
    )
    layer_size = 24

    def set_defaults(self, draft: Draft[Any, TyingSettings]) -> None:
        draft.task.fill(beam=5, length_penalty=0.6, coverage_penalty=0.1)

    def fill_shape(self, model: TyingSettings) -> None:
        if model.layers < 2:
            raise InputError("GNMT needs at least 2 model.layers: the first only feeds attention.")

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        narrowness = math.sqrt(min(1, 256 / width))
        return 0.02 * narrowness, 0.05 * narrowness, 0.02 * narrowness, 0.02 * narrowness

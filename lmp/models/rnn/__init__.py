"""This module holds the settings and sizing of the recurrent language models."""

from lmp.errors import InputError
from lmp.models.spec import EmbeddingSettings, Lazy, ModelSpec, TyingSettings, power_of_two
from lmp.settings import Positive


class RnnSettings(TyingSettings, EmbeddingSettings):
    residual: bool = False
    """Each recurrent layer adds its input to its output."""


class BlockLstmSettings(RnnSettings):
    cells: Positive = 1
    """This many cells form a block, and share its gates."""

    def width_multiple(self) -> int:
        return 2 * self.cells

    def check(self) -> None:
        if self.width and self.width % self.cells:
            raise InputError(f"model.cells ({self.cells}) must divide model.width ({self.width}).")


class RnnSpec(ModelSpec[RnnSettings]):
    settings = RnnSettings
    network = Lazy("lmp.models.rnn.model:RecurrentModel")
    ladder = (
        *[(1, 64), (1, 96), (1, 128), (1, 192), (1, 256), (2, 256), (2, 384), (2, 512), (3, 768)],
        *[(3, 1024), (3, 1536), (4, 2048)],
    )
    layer_size = 8
    tokens_per_parameter = 10

    def context(self, model: RnnSettings, tokens: float) -> int:
        return power_of_two(64 * (tokens / 1e7) ** 0.25, 32, 256)

    def fill_shape(self, model: RnnSettings) -> None:
        model.fill(embedding_width=model.width)

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        return 0.02, 0.05, 0.02, 0.008


class BlockLstmSpec(RnnSpec):
    settings = BlockLstmSettings

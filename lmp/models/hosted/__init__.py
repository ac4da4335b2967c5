"""A published model of a family that lmp has no code for runs as transformers' own class."""

from typing import Any, ClassVar

from lmp.errors import InputError
from lmp.models.spec import Lazy, ModelSpec
from lmp.settings import Draft, ModelSettings, Positive, automatic

KIND = "hf"

MULTI_LABEL = "multi_label_classification"


class HostedSettings(ModelSettings):
    family: ClassVar[str] = KIND

    config: str = automatic()
    """This is the config.json of the published model, from which transformers builds it."""
    positions: Positive | None = automatic()
    """The model can read this many tokens."""
    chat_template: str | None = None
    """This Jinja template lays out a conversation."""

    def width_multiple(self) -> int:
        return 1

    def check(self) -> None:
        if self.context and self.positions and self.context > self.positions:
            raise InputError(
                f"model.context ({self.context}) is more than the {self.positions} positions that "
                "the model has. Lower it."
            )


class HostedSpec(ModelSpec[HostedSettings]):
    settings = HostedSettings
    network = Lazy("lmp.models.hosted.decoder:HostedDecoder")
    format = Lazy("lmp.interop.hosted:HostedFormat")
    takes_adapters = True
    needs_parent = True

    def longest_context(self, model: HostedSettings) -> int:
        return min(model.positions or 4096, 4096)


class HostedEncoderSpec(HostedSpec):
    imported_context = 128

    def warmup_steps(self, optimizer: str, steps: int) -> int:
        return min(steps // 10, 10_000)


class HostedBertSpec(HostedEncoderSpec):
    network = Lazy("lmp.models.hosted.encoder:HostedBert")

    def set_defaults(self, draft: Draft[Any, HostedSettings]) -> None:
        draft.task.fill(pairs="none")
        if draft.task.pairs != "none":
            raise InputError("This model has no head for sentence pairs. Leave out task.pairs.")


class HostedClassifierSpec(HostedEncoderSpec):
    network = Lazy("lmp.models.hosted.encoder:HostedClassifier")


class HostedTaggerSpec(HostedEncoderSpec):
    network = Lazy("lmp.models.hosted.encoder:HostedTagger")


class HostedSpanFinderSpec(HostedEncoderSpec):
    network = Lazy("lmp.models.hosted.encoder:HostedSpanFinder")


class HostedEmbedderSpec(HostedEncoderSpec):
    network = Lazy("lmp.models.hosted.encoder:HostedEmbedder")

"""By DPO (Rafailov et al., 2023), a chat model learns which of two replies is the better."""

from typing import Any

from lmp.models.spec import Lazy
from lmp.settings import AboveZero, AtLeastZero, Draft, automatic, setting
from lmp.tasks.chat import ChatSizing, ChatSpec
from lmp.tasks.examples import BatchingSettings
from lmp.tasks.spec import ACCURACY, LOSS

_OF_THE_RUN: dict[str, Any] = {"on_branch": "kept", "on_init_from": "reset"}


class PreferenceSettings(BatchingSettings):
    beta: AboveZero = 0.1
    """This is DPO's β. The larger it is, the nearer the model stays to its reference."""
    anchor: AtLeastZero = setting(1.0)
    """This weighs a penalty on chosen replies that become less likely than the reference finds
    them. 0 gives plain DPO."""
    reference: str | None = automatic(**_OF_THE_RUN)
    """The run began with this model."""
    reference_sha256: str | None = automatic(**_OF_THE_RUN)
    """This identifies its weights, if the run does not hold them beneath its adapters."""


class PreferenceSizing(ChatSizing):
    scoring_cost = 1 / 2
    lr_share = 0.04

    def max_epochs(self) -> float:
        return 3

    def recitals(self, epochs: float) -> float:
        return 0

    def batch_tokens(self, tokens: float) -> int:
        """A pair gives one bit to learn from, however long it is."""
        return max(super().batch_tokens(tokens), round(8 * self.sequence_tokens()))


class PreferenceSpec(ChatSpec):
    settings, sizing = PreferenceSettings, PreferenceSizing  # type: ignore[assignment]
    task = Lazy("lmp.tasks.preference.task:PreferenceTask")
    dataset = Lazy("lmp.tasks.preference.data:PairDataset")
    opt_in = ("data.field", "data.pair_field")  # type: ignore[assignment]
    metrics = {"loss": LOSS, "accuracy": ACCURACY, "chosen_loss": LOSS}
    summary = ("accuracy", "margin", "chosen_loss")
    max_stages = 1
    has_reference = True

    def set_defaults(self, draft: Draft[Any, Any]) -> None:
        draft.model.fill(context=256, dropout=0.0)

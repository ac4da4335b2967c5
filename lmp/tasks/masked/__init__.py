"""BERT and ELECTRA pretrain an encoder on text in which some tokens are masked."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from lmp.errors import InputError
from lmp.models.encoder import EncoderSettings, EncoderSpec, Family
from lmp.models.spec import Lazy
from lmp.settings import (
    NUMBER,
    AboveZero,
    AtLeastZero,
    Draft,
    Fraction,
    Positive,
    TaskSettings,
    automatic,
    setting,
)
from lmp.tasks.rates import rounded
from lmp.tasks.sizing import LARGE_VOCABULARY, Sizing
from lmp.tasks.spec import ACCURACY, LOSS, TEXT_SETTINGS, TaskSpec


class MaskedSettings(TaskSettings):
    mask_ratio: Annotated[float, Field(gt=0, lt=1), NUMBER] = 0.15
    """This share of a sequence's tokens is chosen to be predicted, and at least one token."""
    max_predictions: Positive = automatic(on_init_from="reset")
    """At most this many tokens of a sequence are chosen: by default 20 at a context of 128."""
    whole_words: bool = True
    """All the tokens of a word are chosen together. A word that exceeds the share is skipped."""
    short_ratio: Fraction = 0.1
    """A training sequence gets a random shorter length with this probability."""

    def pair_task(self) -> str:
        return "none"


class BertSettings(MaskedSettings):
    pairs: Literal["next", "order", "none"] = setting("next", on_branch="kept")
    """Half the time, `next` takes a sequence's second segment from elsewhere, and `order` swaps
    the two. The model learns to notice that. With `none`, a sequence is one segment."""

    def pair_task(self) -> str:
        return self.pairs


class ElectraSettings(MaskedSettings):
    generator_weight: AtLeastZero = 1.0
    """The generator's masked-token loss has this weight."""
    discriminator_weight: AtLeastZero = 50.0
    """The discriminator's replaced-token loss has this weight."""
    temperature: AboveZero = 1.0
    """The generator samples its replacements at this temperature."""

    def check(self) -> None:
        if self.generator_weight == self.discriminator_weight == 0:
            raise InputError(
                "task.generator_weight and task.discriminator_weight are both 0, so nothing "
                "would be learned."
            )


class ElectraModelSettings(EncoderSettings):
    family: Family = setting("electra", on_init_from="reset")
    generator_ratio: Annotated[float, Field(gt=0, le=1), NUMBER] = automatic()
    """The generator has this share of the width, the heads and the feed-forward width, by default
    about a quarter."""

    def check(self) -> None:
        super().check()
        if self.family != "electra":
            raise InputError("--task electra trains the family electra. Leave out model.family.")


def text_room(context: int, pairs: str) -> int:
    """Return how many tokens of a sequence are left for text, after [CLS] and each [SEP]."""
    return context - (2 if pairs == "none" else 3)


def sequence_counts(lengths: np.ndarray, room: int) -> np.ndarray:
    """Return how many sequences each document gives in an epoch."""
    return -(-lengths.ravel() // room)


class MaskedSizing(Sizing):
    draft: Draft[MaskedSettings, EncoderSettings]

    def max_vocab_size(self, tokens: float) -> int:
        """Size the vocabulary for fewer tokens, since only masked ones are predicted.

        It still has at least 4096 entries, since the head also runs only at the masked positions.
        """
        return max(4096, super().max_vocab_size(tokens / 5))

    def fill_model(self, tokens: float) -> None:
        super().fill_model(tokens)
        task, model = self.draft.task, self.draft.model
        if model.family == "electra" and task.pair_task() != "none":
            raise InputError("ELECTRA has no head for sentence pairs. Use --set task.pairs=none.")
        # The published recipes, which use Adam, keep their random start.
        small = model.width <= 320 and self.stats.vocab_size >= LARGE_VOCABULARY
        self.draft.train.fill(start_from_counts=small and self.is_fresh_muon_run)
        # The factor 31 / 30 gives BERT's 20 at a context of 128, and its 80 at 512.
        task.fill(max_predictions=math.ceil(task.mask_ratio * model.context * 31 / 30))

    def sequence_tokens(self) -> float:
        """Return the mean length of a sequence, given that short documents make short ones."""
        context = round(super().sequence_tokens())
        if (lengths := self.stats.lengths) is None:
            return context
        room = max(1, text_room(context, self.draft.task.pair_task()))
        return self.stats.train_tokens / max(1, int(sequence_counts(lengths, room).sum()))

    def dropout(self, epochs: float) -> float:
        """Use less dropout, since new masks in every epoch make the text harder to memorise."""
        return super().dropout(epochs / 4)

    def weight_decay(self, lr: float, steps: int, epochs: float) -> float:
        """Keep the decay weak, or it erases the heads' initial attention to neighbours too soon."""
        return rounded(super().weight_decay(lr, steps, epochs / 4) / 10)


class BertModelSpec(EncoderSpec):
    network = Lazy("lmp.models.encoder.heads:Bert")
    format = Lazy("lmp.interop.encoder:BertFormat")


class ElectraModelSpec(EncoderSpec[ElectraModelSettings]):
    settings = ElectraModelSettings
    network = Lazy("lmp.models.encoder.heads:Electra")
    format = Lazy("lmp.interop.encoder:ElectraFormat")

    def fill_shape(self, model: ElectraModelSettings) -> None:
        super().fill_shape(model)
        model.fill(generator_ratio=min(1.0, max(32, model.width // 128 * 32) / model.width))


class MaskedSpec(TaskSpec[Any]):
    dataset = Lazy("lmp.data.dataset:TextDataset")
    architecture, sizing = "encoder", MaskedSizing
    opt_in = (*TEXT_SETTINGS, "train.start_from_counts")
    running_text = True

    def example_prompt(self, task: MaskedSettings) -> str:
        return '"The [MASK] was open."'


class BertSpec(MaskedSpec):
    settings = BertSettings
    task = Lazy("lmp.tasks.masked.bert:BertTask")
    models = {
        "transformer": "lmp.tasks.masked:BertModelSpec",
        "hf": "lmp.models.hosted:HostedBertSpec",
    }
    metrics = {"loss": LOSS, "mlm_loss": LOSS, "mlm_accuracy": ACCURACY}
    summary = ("mlm_accuracy", "mlm_baseline", "nsp_accuracy")
    max_stages = math.inf

    def set_defaults(self, draft: Draft[BertSettings, EncoderSettings]) -> None:
        if draft.model.family == "electra":
            draft.task.fill(pairs="none")


class ElectraSpec(MaskedSpec):
    settings = ElectraSettings
    task = Lazy("lmp.tasks.masked.electra:ElectraTask")
    models = {"transformer": "lmp.tasks.masked:ElectraModelSpec"}
    # A better generator raises the discriminator's loss, so their sum does not show progress.
    metrics = {"mlm_loss": LOSS, "loss": LOSS} | dict.fromkeys(
        ("mlm_accuracy", "rtd_accuracy", "rtd_auc"), ACCURACY
    )
    summary = ("rtd_auc", "mlm_accuracy", "mlm_baseline")

    def set_defaults(self, draft: Draft[ElectraSettings, Any]) -> None:
        draft.task.fill(whole_words=False, short_ratio=0.05)

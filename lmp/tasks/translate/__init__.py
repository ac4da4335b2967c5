"""In translation, a model predicts each next token of a target, given its source."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from lmp.errors import InputError
from lmp.models import ENCODER_DECODERS
from lmp.models.spec import Lazy, power_of_two
from lmp.settings import NUMBER, BelowOne, Draft, Positive, automatic, setting
from lmp.tasks.examples import BatchingSettings, ExampleSizing
from lmp.tasks.sizing import LARGE_VOCABULARY
from lmp.tasks.spec import ERROR_RATE, LOSS, PERCENT, TaskSpec

Penalty = Annotated[float, Field(ge=0, le=10), NUMBER]
# The small gain from a start from counts is measured only up to this budget and this width.
_MOST_TOKENS_FROM_COUNTS, _MOST_WIDTH_FROM_COUNTS = 1e6, 128


class TranslateSettings(BatchingSettings):
    label_smoothing: BelowOne = 0.1
    """The training loss has this label smoothing, as in torch. Validation losses have none."""
    min_length: Positive = setting(1, on_branch="kept")
    """A training pair is dropped if a side has fewer tokens than this, or more than fit
    the context."""
    split_length: Positive = automatic(on_init_from="reset")
    """A source of more tokens is translated sentence by sentence. By default, 99.9% of the training
    sources are within it."""
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] = automatic()
    """BLEU uses this tokenizer of sacrebleu: by default `13a`, or `char` for targets
    without spaces."""
    bleu_lowercase: bool = automatic()
    """BLEU, chrF and the word error rate ignore case. By default this follows
    `tokenizer.lowercase`."""
    beam: Annotated[int, Field(ge=1, le=4096)] = 4
    """Beam search keeps this many hypotheses."""
    length_penalty: Penalty = 1.0
    """A hypothesis's log-probability is divided by ((5 + length) / 6) to this power, so a higher
    value favours longer translations."""
    coverage_penalty: Penalty = 0.0
    """Beam search penalises source tokens that get little attention, with this weight."""


class TranslateSizing(ExampleSizing):
    """A budget counts the tokens of the targets."""

    usual_batching = "tokens"
    scoring_cost = 3.0  # Most of it is the beam search.

    def vocabulary_factor(self) -> int:
        """A word that is split into several tokens is much harder to translate than to predict."""
        return 2

    def fill_model(self, tokens: float) -> None:
        super().fill_model(tokens)
        draft, train = self.draft, self.draft.train
        suits = self.model_spec.can_start_from_counts(draft.model) and not draft.tokenizer.separate
        small = tokens <= _MOST_TOKENS_FROM_COUNTS and draft.model.width <= _MOST_WIDTH_FROM_COUNTS
        pays = small and self.stats.vocab_size >= LARGE_VOCABULARY
        train.fill(start_from_counts=suits and pays and self.is_fresh_muon_run)
        if train.start_from_counts and not suits:
            raise InputError(
                "For translation, train.start_from_counts needs a Transformer with model.tied=true "
                "and tokenizer.separate=false. Use --set train.start_from_counts=false."
            )

    def parameters(self, tokens: float) -> float:
        """Allow many more parameters per token, since parallel text is scarce and informative."""
        return 2.2e6 * (tokens / 4e6) ** 0.65

    def batch_tokens(self, tokens: float) -> int:
        return power_of_two(2048 * (self.useful_tokens(tokens) / 4e6) ** 0.5, 512, 2**17)

    def fill_batch(self, tokens: float) -> None:
        super().fill_batch(tokens)
        lengths = self.stats.lengths
        usual = self.draft.model.context if lengths is None else np.quantile(lengths[:, 0], 0.999)
        self.draft.task.fill(split_length=int(usual))

    def dropout(self, epochs: float) -> float:
        return round(min(0.3, max(0.0, 0.08 * math.log2(epochs / 3))), 2)


class TranslateSpec(TaskSpec[TranslateSettings]):
    settings, sizing = TranslateSettings, TranslateSizing
    task = Lazy("lmp.tasks.translate.task:TranslateTask")
    dataset = Lazy("lmp.tasks.translate.data:PairDataset")
    models, architecture = ENCODER_DECODERS, "encoder-decoder"
    opt_in = ("data.field", "data.pair_field", "tokenizer.separate", "train.start_from_counts")
    metrics = {"bleu": PERCENT, "chrf": PERCENT, "wer": ERROR_RATE}
    metrics |= {"loss": LOSS, "perplexity": LOSS}
    summary = ("bleu", "chrf", "average/bleu")
    # The model is cut between its encoder and its decoder.
    max_stages = 2

    def set_defaults(self, draft: Draft[TranslateSettings, Any]) -> None:
        draft.model.fill(context=128)

    def example_prompt(self, task: TranslateSettings) -> str:
        return "--input source.txt"

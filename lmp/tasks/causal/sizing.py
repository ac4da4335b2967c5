"""Size a causal model, and choose the methods that make a large vocabulary cheap.

Those are a sampled softmax, sparse updates of the tables, and a start from counts. They pay while
the head costs about as much as the blocks, or more. docs/performance.md says what the constants
were fitted to.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lmp.errors import InputError
from lmp.models.spec import ModelSpec, multiple, power_of_two
from lmp.settings import Draft
from lmp.tasks.rates import rounded
from lmp.tasks.sizing import BYTES_PER_TOKEN, LARGE_VOCABULARY, BatchShape, DataStats, Sizing

# Each of these maps a number of training tokens to the best value for it. The values for a billion
# tokens or more follow nanochat.
_TOKENS_PER_PARAMETER = {2e7: 45, 3e8: 16}
_BATCH_TOKENS = {1e5: 1024, 2.5e6: 4096, 2e7: 8192, 1.3e9: 2**19, 2e10: 1.5e6}
# Blocks are wider and fewer once the head costs little.
_SMALL_MODELS = ((1, 64), (2, 64), (2, 96), (3, 96), (3, 128), (4, 128), (4, 192))
_MAX_NARROW_WIDTH = 128
# This maps the tokens of a text to the useful tokens that a parameter needs, however often the text
# is repeated. A smaller text gets a larger model for them.
_FEWEST_TOKENS_PER_PARAMETER = {4e5: 6, 1e6: 16}
# Large tables memorise a text of so many tokens after so many epochs, and then no longer pay.
_MEMORISING_EPOCHS = {2.5e5: 12, 1.6e7: 100}


class CausalSizing(Sizing):
    def __init__(self, draft: Draft, stats: DataStats, model_spec: ModelSpec) -> None:
        super().__init__(draft, stats, model_spec)
        self._may_use_all_methods = (
            self.is_fresh_muon_run
            and draft.train.candidates != 0
            and model_spec.can_start_from_counts(draft.model)
        )
        # The shapes and batches above are fitted to such runs.
        self._is_fitted = self._may_use_all_methods and stats.vocab_size >= LARGE_VOCABULARY

    def recitals(self, epochs: float) -> float:
        return epochs

    def fill(self) -> BatchShape:
        shape, train = super().fill(), self.draft.train
        if (train.candidates or 0) >= self.stats.vocab_size:
            raise InputError(
                f"train.candidates ({train.candidates}) must be fewer than the "
                f"{self.stats.vocab_size:,} tokens of the vocabulary. 0 gives the full softmax."
            )
        if train.start_from_counts and not self.model_spec.can_start_from_counts(self.draft.model):
            raise InputError(
                "train.start_from_counts needs a Transformer with model.tied=false. "
                "Use --set train.start_from_counts=false."
            )
        return shape

    def vocabulary_factor(self) -> int:
        tokens, usual, corpus = self.given_tokens(), self.stats.vocab_size, self.stats.train_tokens
        # The characters of a large alphabet may already outnumber what the factor would give.
        is_mostly_alphabet = usual > 4 * max(512, math.sqrt(BYTES_PER_TOKEN * corpus))
        if is_mostly_alphabet or (tokens or 0) > _between(_MEMORISING_EPOCHS, corpus) * corpus:
            return 1
        factor = min(4, max(1, round(self.max_vocab_size(tokens or 10**12) / usual)))
        return factor if self._may_use_all_methods and self._head_is_costly(factor * usual) else 1

    def max_vocab_size(self, tokens: float) -> int:
        if not self._may_use_all_methods:
            return super().max_vocab_size(tokens)
        return power_of_two(tokens / 150, 4096, 32768)  # A larger one takes longer to prepare.

    def ladder(self) -> Sequence[tuple[int, int]]:
        if not self._is_fitted:
            return super().ladder()
        return [*_SMALL_MODELS, *(size for size in super().ladder() if size[1] >= 256)]

    def parameters(self, tokens: float) -> float:
        if not self._is_fitted:
            return super().parameters(tokens)
        # On repeated text, time is better spent on a larger model than on more epochs.
        repeats = max(1, tokens / self.stats.train_tokens)
        fewest = _between(_FEWEST_TOKENS_PER_PARAMETER, self.stats.train_tokens)
        return tokens / max(fewest, _between(_TOKENS_PER_PARAMETER, tokens) / repeats)

    def batch_tokens(self, tokens: float) -> int:
        useful = self.useful_tokens(tokens)
        if not self._is_fitted and useful < 2e7:
            return super().batch_tokens(tokens)
        return power_of_two(_between(_BATCH_TOKENS, useful), 512, 2**21)

    def fill_shape(self) -> None:
        model, vocab_size = self.draft.model, self.stats.vocab_size
        pays = self.is_fresh_muon_run and vocab_size >= LARGE_VOCABULARY
        pays = pays and self._head_is_costly(vocab_size)
        self.draft.train.fill(
            candidates=multiple(min(512, 4 * model.width), 64) if pays else 0,
            start_from_counts=pays and self._may_use_all_methods,
        )
        if pays and self._is_narrow(model.width):
            self.model_spec.narrow_feed_forward(model)
        super().fill_shape()

    def fill_optimizer(self, epochs: float) -> None:
        optim = self.draft.optim
        optim.fill(sparse_tables=self._may_use_all_methods and bool(self.draft.train.candidates))
        if optim.sparse_tables and optim.kind == "muon":
            optim.fill(betas=[0.8, 0.995])
        super().fill_optimizer(epochs)

    def weight_decay(self, lr: float, steps: int, epochs: float) -> float:
        """Large tables memorise a repeated text sooner, so they forget within half an epoch."""
        if self.draft.optim.sparse_tables:
            return rounded(min(1, max(1, epochs / 0.5) / (lr * steps)))
        return super().weight_decay(lr, steps, epochs)

    def _is_narrow(self, width: int) -> bool:
        return self._may_use_all_methods and width <= _MAX_NARROW_WIDTH

    def _head_is_costly(self, vocab_size: int) -> bool:
        """Compare the head with the blocks. A size that is still open counts as the smallest."""
        layers, width = self.draft.model.layers or 1, self.draft.model.width or 1
        # Narrow blocks get a smaller feed-forward layer, and gain from the other two methods too.
        share = 0.5 if self._is_narrow(width) else 1
        return vocab_size * width >= share * self.model_spec.layer_size * layers * width**2


def _between(points: Mapping[float, float], tokens: float) -> float:
    """Interpolate between the points on logarithmic axes. Beyond the ends, it is constant."""
    return math.exp(np.interp(math.log(tokens), np.log([*points]), np.log([*points.values()])))

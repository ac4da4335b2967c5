"""BERT: an encoder that guesses hidden tokens, and whether two segments belong together."""

from torch import Tensor

from lmp.config.schema import Settings
from lmp.models.encoder import MaskedHead, MaskedModel
from lmp.models.layers import Linear
from lmp.models.parameters import normal


class Bert(MaskedModel):
    guess_bias = "masked.bias"

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        width = self.shape.width
        self.masked = MaskedHead(width, settings.model, vocab_size)
        if settings.task.pairs != "none":
            # At a head's rate its tanh would saturate, and pairs would stay at chance.
            self.pooler = Linear(width, width)
            self.pair = Linear(width, 2, normal(0.02), "head")

    def token_logits(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.masked(hidden, positions, self.embeddings.tokens, self.primitives())

    def pair_logits(self, hidden: Tensor) -> Tensor:
        ops = self.primitives()
        return self.pair(self.pooler(hidden[:, 0], ops).tanh(), ops).float()

    def guess(self, ids: Tensor, segments: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
        return self.token_logits(self(ids, segments, lengths), positions)

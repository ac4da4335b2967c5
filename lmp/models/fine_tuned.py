"""Encoders with a head that labels a text, labels its words, or finds an answer in it."""

import torch
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.models.encoder import Encoder
from lmp.models.layers import Linear
from lmp.models.parameters import normal
from lmp.models.primitives import within

# Its outputs mean one task's labels, so no other task starts from it.
OWN_HEAD = "output"


class FineTuned(Encoder):
    def __init__(self, settings: Settings, vocab_size: int, outputs: int | None = None) -> None:
        super().__init__(settings, vocab_size)
        outputs = outputs or len(chosen(settings.task.labels))
        self.output = Linear(self.shape.width, outputs, normal(0.02), "head")

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.primitives()
        return self.output(ops.dropout(hidden, self.dropout), ops).float()


class Classifier(FineTuned):
    """Its logits are [rows, labels]."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.pooler = Linear(self.shape.width, self.shape.width)
        self._family = settings.model.family

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.primitives()
        pooled = self.pooler(hidden[:, 0], ops)
        return super().logits(
            pooled.tanh() if self._family == "bert" else ops.gelu(pooled), lengths
        )


class Tagger(FineTuned):
    """Its logits are [rows, tokens, labels]."""


class SpanFinder(FineTuned):
    """Its logits are [rows, tokens, 2]: of being an answer's first token, and its last."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size, outputs=2)

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        # Padding must not compete, or the loss would depend on a row's neighbours.
        real = within(lengths, hidden.shape[1])[..., None]
        return self.output(hidden, self.primitives()).float().masked_fill(~real, -torch.inf)

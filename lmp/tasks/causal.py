"""Predicting each next token."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.data.datasets.text import Streams
from lmp.data.order import Order
from lmp.data.tokenizers import Tokenizer
from lmp.inference import windows
from lmp.inference.continuation import Continuation
from lmp.inference.generation import extend
from lmp.inference.sampling import Sampler
from lmp.inference.windows import Window
from lmp.models.base import IGNORED
from lmp.models.network import LanguageModel
from lmp.seeding import derive_seed
from lmp.tasks.base import Sums, Task, total
from lmp.tasks.objective import Batch, LayeredObjective

_SAMPLE_TOKENS = 64


def unscored_id(tokenizer: Tokenizer) -> int | None:
    """A start token of its own always follows the end token, so guessing it earns nothing."""
    return None if tokenizer.start_id == tokenizer.end_id else tokenizer.start_id


class NextToken(LayeredObjective):
    ragged = False

    def embed(self, batch: Batch) -> Tensor:
        return self.backbone.embed(batch["inputs"])

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        hidden, targets = self.backbone.finish(hidden), batch["targets"]
        return {"loss": self.backbone.loss(hidden, targets), "tokens": (targets != IGNORED).sum()}


class CausalTask(Task[Window]):
    """Each stream is a ring, cut into whole windows at another offset in every epoch."""

    data: Streams

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: Streams, backbone: LanguageModel
    ) -> None:
        super().__init__(settings, tokenizer, data, backbone)
        self.module = NextToken(backbone)
        self._rings = [stream.ids[1:] for stream in data.train]
        sizes = [math.ceil(len(ring) / self.context) for ring in self._rings]
        self._order = Order(sizes, settings.data.weights, settings.train.seed)

    def examples(self, step: int) -> list[Window]:
        size = chosen(self.settings.train.batch_size)
        return [self._window(position) for position in range(step * size, (step + 1) * size)]

    def _window(self, position: int) -> Window:
        source, epoch, number = self._order[position]
        ring = self._rings[source]
        offset = derive_seed(self.settings.train.seed, "offset", source, epoch)
        start = (offset + number * self.context) % len(ring)
        return Window(ring, start, start + self.context, self.context)

    def counts(self, examples: Sequence[Window]) -> dict[str, int]:
        return {"loss": self.tokens(examples)}

    def tokens(self, examples: Sequence[Window]) -> int:
        return sum(window.scored for window in examples)

    def collate(self, examples: Sequence[Window | None]) -> Batch:
        inputs, targets = windows.pack(examples, self.context, unscored_id(self.tokenizer))
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def validation(self) -> dict[str, list[Window]]:
        return self._validation

    @cached_property
    def _validation(self) -> dict[str, list[Window]]:
        context, valid = self.context, self.data.valid
        most = math.ceil(chosen(self.settings.train.eval_tokens) / context)
        return {
            name: list(windows.covering(stream.ids, context, context, most))
            for name, stream in valid.items()
        }

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        loss, tokens = total(sums, "loss"), total(sums, "tokens")
        return windows.scores(loss, round(tokens), sum(map(self._scored_bytes, sums)))

    def _scored_bytes(self, name: str) -> int:
        stream, scored = self.data.valid[name], self._validation[name]
        if self.tokens(scored) == stream.tokens:
            return stream.bytes
        lengths = np.array([len(piece) for piece in self.tokenizer.token_bytes])
        return sum(int(lengths[w.ids[w.start + 1 : w.end + 1]].sum()) for w in scored)

    def sample(self, model: LanguageModel | None) -> str | None:
        if model is None:
            return None
        row = Continuation(self.tokenizer, "", _SAMPLE_TOKENS, (), self.settings.train.seed)
        extend(model, self.tokenizer, [row], Sampler(temperature=0.8))
        return row.text

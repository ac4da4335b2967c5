"""Compute DPO's loss, and how often a model prefers the chosen reply."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch
from lmp.kernels.plain import IGNORED
from lmp.models import lora
from lmp.settings import Settings
from lmp.tasks.base import Objective, Sums, as_batch, total
from lmp.tasks.causal import scoring
from lmp.tasks.chat.task import ChatTask
from lmp.tasks.preference.reference import Pair, log_probs


class Preferring(Objective):
    """A batch has the chosen and the rejected sequence of each pair in turn."""

    beta: float
    has_adapters: bool

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs, targets, reference = batch["inputs"], batch["targets"], batch["reference"]
        if self.has_adapters:
            with torch.no_grad(), lora.turned_off(self.model):
                reference = log_probs(self.model, inputs, targets)
        own = log_probs(self.model, inputs, targets)
        chosen, rejected = (self.beta * (own - reference)).view(-1, 2).unbind(1)
        is_pair, margins = (targets[::2] != IGNORED).any(1), chosen - rejected
        return {
            "loss": -(F.logsigmoid(margins) * is_pair).sum(),
            # DPO is content to make both replies less likely (Pal et al., 2024).
            "anchor": F.relu(-chosen).sum(),
            "chosen_loss": -own[::2].sum(),
            "margin": margins.sum(),
            "accuracy": (margins > 0).sum(),
        }


class PreferenceTask(ChatTask):
    objective_class: Any = Preferring

    def __init__(
        self, settings: Settings[Any], tokenizer: Tokenizer, data: Any, model: Any
    ) -> None:
        super().__init__(settings, tokenizer, data, model)
        objective: Any = self.objective
        objective.beta, objective.has_adapters = settings.task.beta, bool(settings.lora.rank)
        self._anchor = settings.task.anchor

    def examples(self, step: int) -> list[Any]:
        return [self.data.train[number] for number in self.batches[step]]

    def loss_weights(self) -> Mapping[str, float]:
        return {"anchor": self._anchor, "chosen_loss": 0, "margin": 0, "accuracy": 0}

    def counts(self, examples: Sequence[Any]) -> dict[str, int]:
        counts = dict.fromkeys(("loss", *self.loss_weights()), len(examples))
        return counts | {"chosen_loss": sum(len(pair.chosen.targets()) for pair in examples)}

    def tokens(self, examples: Sequence[Any]) -> int:
        return sum(pair.tokens for pair in examples)

    def collate(self, examples: Sequence[Any]) -> Batch:
        windows = [side for pair in examples for side in (pair[:2] if pair else (None, None))]
        longest = max(pair.longest if pair else 1 for pair in examples)
        inputs, targets = scoring.pack(windows, self.padded_length(longest))
        known = np.array([pair.reference if pair else (0, 0) for pair in examples], np.float32)
        return as_batch({"inputs": inputs, "targets": targets, "reference": known.flatten()})

    @cached_property
    def validation(self) -> dict[str, list[Any]]:
        def sample(pairs: list[Pair]) -> list[Pair]:
            numbers = self.scored_numbers(len(pairs), self.tokens(pairs))
            return sorted((pairs[number] for number in numbers), key=lambda pair: pair.longest)

        return {name: sample(pairs) for name, pairs in self.data.valid.items()}

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        counts = self.counts([pair for name in sums for pair in self.validation[name]])
        names = "loss", "accuracy", "margin", "chosen_loss"
        means = {name: total(sums, name) / counts[name] for name in names}
        return means | {"examples": counts["loss"]}

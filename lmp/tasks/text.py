"""A plug-in's task extends this one, to train a causal model on its own inputs and losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.distributed.strategy import Batch
from lmp.errors import InputError
from lmp.kernels.plain import IGNORED
from lmp.models import DECODERS
from lmp.models.spec import Lazy
from lmp.seeding import derive_seed
from lmp.tasks.base import EvalRequest, Objective, Sums, Task, total
from lmp.tasks.causal.scoring import Window
from lmp.tasks.causal.task import CausalTask
from lmp.tasks.spec import TEXT_SETTINGS, TaskSpec


class _OwnLosses(Objective):
    ragged = False
    losses: Any

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        hidden, targets = self.model(batch["inputs"]), batch["targets"]
        wanted = targets.flatten()
        terms = self.losses(self.model.logits(hidden).flatten(0, 1), wanted.clamp_min(0))
        if "loss" not in terms or any(own.shape != wanted.shape for own in terms.values()):
            raise InputError(
                'losses must return a dict with "loss" in it, and a value for each target in each '
                'tensor. Give torch\'s loss functions reduction="none".'
            )
        scored = wanted != IGNORED
        sums = {name: torch.where(scored, own.float(), 0).sum() for name, own in terms.items()}
        return sums | {"tokens": scored.sum()} | self.model.extra_loss_sums(hidden, targets)


class TextTask(CausalTask):
    """A task on running text. Override `example`, `losses` and `loss_weights` as needed."""

    objective_class = _OwnLosses  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.objective.losses = self.losses  # type: ignore[assignment]

    def example(self, ids: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Turn up to `model.context` + 1 ids into inputs, and as many targets.

        A target of -100 is not scored. Draw random numbers only from `generator`.
        """
        return ids[:-1], ids[1:]

    def losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return "loss" and any other terms for each of `targets`, given [targets, vocabulary]."""
        return {"loss": F.cross_entropy(logits, targets, reduction="none")}

    def counts(self, examples: Sequence[Window]) -> dict[str, int]:
        count = int((self.collate(examples)["targets"] != IGNORED).sum())
        return dict.fromkeys(("loss", *self.loss_weights()), count)

    def collate(self, examples: Sequence[Window | None]) -> Batch:
        inputs = torch.zeros(len(examples), self.context, dtype=torch.long)
        targets = torch.full_like(inputs, IGNORED)
        for row, window in enumerate(examples):
            if window is not None:
                own, wanted = self._example(window)
                inputs[row, : len(own)], targets[row, : len(own)] = own, wanted
        return {"inputs": inputs, "targets": targets}

    def _example(self, window: Window) -> tuple[Tensor, Tensor]:
        ids = window.ids[np.r_[window.start : window.end + 1] % len(window.ids)].astype(np.int64)
        # Runs with different seeds are scored on the same examples.
        seed = self.settings.train.seed if self.objective.training else 0
        seed = derive_seed(seed, "example", int(window.position), int(window.start))
        inputs, targets = self.example(torch.from_numpy(ids), torch.Generator().manual_seed(seed))
        if not len(inputs) == len(targets) <= self.context:
            raise InputError(
                f"example must return as many targets as inputs, and at most {self.context}. "
                f"It returned {len(inputs)} inputs and {len(targets)} targets."
            )
        return inputs, targets

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        tokens, terms = total(sums, "tokens"), next(iter(sums.values()))
        return {term: total(sums, term) / max(1, tokens) for term in terms} | {"tokens": tokens}

    def score(self, request: EvalRequest) -> dict[str, Any]:  # type: ignore[override]
        return Task.score(self, request)


class TextTaskSpec(TaskSpec):
    """This describes a task on running text. Give it a `task`, and any `settings` and `metrics`."""

    dataset = Lazy("lmp.data.dataset:TextDataset")
    models, architecture, opt_in = DECODERS, "decoder", TEXT_SETTINGS
    running_text = continues_prompts = True

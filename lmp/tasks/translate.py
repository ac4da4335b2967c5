"""Predicting each next token of a target, given its source."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.config.schema import Settings, chosen
from lmp.data.datasets.pairs import Pair, PairSets
from lmp.data.tokenizers import Tokenizer
from lmp.inference import metrics, translating
from lmp.models.base import IGNORED
from lmp.models.primitives import within
from lmp.models.translation import Translator
from lmp.tasks.base import Sums, total
from lmp.tasks.examples import ExampleTask
from lmp.tasks.objective import Batch, LayeredObjective

_SAMPLES = 8
_FILLER: Pair = np.empty(0, int), np.empty(0, int)


class NextTargetToken(LayeredObjective):
    """`embed` is the whole encoder and `finish` the whole decoder, so a pipeline cuts there."""

    backbone: Translator

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return ()

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        return self.backbone.halves()

    def embed(self, batch: Batch) -> Tensor:
        return self.backbone.encode(batch["source"], batch["lengths"])

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Label smoothing adds α × (the target's logit − the mean logit) to the cross-entropy.

        The head is linear, so that term needs no logits but those two.
        """
        model, targets = self.backbone, batch["targets"]
        hidden = model.decode(hidden, batch["lengths"], batch["inputs"])
        table, real = model.output_table, targets != IGNORED
        rows = F.embedding(targets * real, table) - table[: model.vocab_size].mean(0)
        smoothing = ((hidden * rows).sum(-1) * real).sum()
        return {"cross_entropy": model.loss(hidden, targets), "smoothing": smoothing}


class TranslateTask(ExampleTask[Pair]):
    data: PairSets
    writes = True

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: PairSets, backbone: Translator
    ) -> None:
        super().__init__(settings, tokenizer, data, backbone)
        self.module = NextTargetToken(backbone)
        self.weights = {"smoothing": chosen(settings.task.label_smoothing)}
        self._samples: dict[str, str] = {}

    def counts(self, examples: Sequence[Pair]) -> dict[str, int]:
        return dict.fromkeys(("cross_entropy", "smoothing"), self.tokens(examples))

    def tokens(self, examples: Sequence[Pair]) -> int:
        return sum(len(target) + 1 for _, target in examples)

    def collate(self, examples: Sequence[Pair | None]) -> Batch:
        tokenizer, pairs = self.tokenizer, [pair or _FILLER for pair in examples]
        source, lengths = self._padded([pair[0] for pair in pairs], tokenizer.source_side)
        targets, target_lengths = self._padded([pair[1] for pair in pairs], tokenizer)
        inputs = F.pad(targets[:, :-1], (1, 0), value=tokenizer.start_id)
        target_lengths *= torch.tensor([pair is not None for pair in examples])
        targets = targets.where(within(target_lengths, targets.shape[1]), IGNORED)
        return {"source": source, "lengths": lengths, "inputs": inputs, "targets": targets}

    def _padded(self, texts: list[np.ndarray], side: Tokenizer) -> tuple[Tensor, Tensor]:
        return translating.pad(texts, self.room(1 + max(map(len, texts))), side.end_id)

    def validation(self) -> dict[str, list[Pair]]:
        """None is dropped, but the loss is of what fits the context."""
        room = self.context - 1
        return {
            name: [(s[:room], t[:room]) for s, t in map(self.data.valid[name].__getitem__, numbers)]
            for name, numbers in self._scored.items()
        }

    @cached_property
    def _scored(self) -> dict[str, list[int]]:
        """Pairs of like lengths come together."""
        sets = {}
        for name, pairs in self.data.valid.items():
            numbers = self.scored_numbers(len(pairs), int(pairs.lengths[:, 1].sum()))
            sets[name] = numbers[pairs.lengths[numbers].sum(1).argsort(kind="stable")].tolist()
        return sets

    def write(self, model: Translator) -> dict[str, Sums]:
        tokenizer, written = self.tokenizer, {}
        for name, numbers in self._scored.items():
            pairs = self.data.valid[name]
            sources = [pairs[number][0] for number in numbers]
            found = translating.translate(model, tokenizer, sources, self.settings.task)
            lines = [translating.as_line(tokenizer, parts) for parts in found]
            wanted = [pairs.references[number] for number in numbers]
            written[name] = {"translations": lines, "references": wanted}
            self._samples[name] = "\n\n".join(
                f"Source:      {tokenizer.source_side.decode(sources[i])}\n"
                f"Translation: {lines[i]}\nReference:   {wanted[i]}"
                for i in range(0, len(lines), math.ceil(len(lines) / _SAMPLES))
            )
        return dict(written)

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, Any]:
        """The loss is without smoothing."""
        validation = self.validation()
        tokens = sum(self.tokens(validation[name]) for name in sums)
        loss, found = total(sums, "cross_entropy") / tokens, total(sums, "translations")
        how = self.settings.task.bleu_tokenizer, bool(self.settings.task.bleu_lowercase)
        scores, signature = metrics.translation(found, total(sums, "references"), *how)
        counts = {"examples": len(found), "tokens": tokens, "signature": signature}
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), **scores, **counts}

    def sample(self, model: Translator | None) -> str | None:
        """From the last `write`."""
        return "\n\n".join(self._samples.values())

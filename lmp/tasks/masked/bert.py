"""BERT predicts masked tokens, and whether a sequence's second segment follows its first."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch
from lmp.errors import InputError
from lmp.kernels.plain import IGNORED
from lmp.models.encoder.heads import Bert
from lmp.settings import Settings
from lmp.tasks.base import EncoderObjective, Sums, share, total
from lmp.tasks.masked import BertSettings
from lmp.tasks.masked.task import Instance, MaskedTask, mlm_sums

# In a single document, a random second segment has to come from at least two sequences away.
_MIN_SEQUENCES = 5


class MaskedAndPaired(EncoderObjective):
    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        model, positions = self.model, batch["positions"]
        # A frozen table is in 16 bits, and would have to be widened to hold the bias.
        if self.training and type(model) is Bert and model.tables()[0].requires_grad:
            sums = {"mlm_loss": model.token_loss(hidden, positions, batch["targets"])}
        else:
            sums = mlm_sums(model.token_logits(hidden, positions), batch, scoring=not self.training)
        if "follows" in batch:
            logits = model.pair_logits(hidden)
            sums["nsp_loss"] = F.cross_entropy(logits, batch["follows"], reduction="sum")
            sums["pair_hits"] = (logits.argmax(-1) == batch["follows"]).sum()
        return sums


class BertTask(MaskedTask):
    objective_class, shares = MaskedAndPaired, (0.8, 0.1)

    def __init__(
        self, settings: Settings[BertSettings], tokenizer: Tokenizer, data: Any, model: Bert
    ) -> None:
        super().__init__(settings, tokenizer, data, model)
        self._paired, fewest = settings.task.pairs != "none", _MIN_SEQUENCES * self.context
        streams = data.train if data and settings.task.pairs == "next" else ()
        for source, stream in zip(settings.data.train, streams, strict=False):
            if len(stream.documents) < 2 and stream.tokens < fewest:
                raise InputError(
                    f"{source} is too small for sentence pairs: it is one document of "
                    f"{stream.tokens:,} tokens, and they need two documents or {fewest:,} tokens. "
                    "Give more text, divide it with --set data.document=paragraph, or do without "
                    "by --set task.pairs=none."
                )

    def counts(self, examples: Sequence[Instance]) -> dict[str, int]:
        pairs = sum(example.pair_label is not None for example in examples)
        return super().counts(examples) | ({"nsp_loss": pairs} if self._paired else {})

    def collate(self, examples: Sequence[Instance | None]) -> Batch:
        batch = super().collate(examples)
        if self._paired:
            labels = (example and example.pair_label for example in examples)
            batch["follows"] = torch.tensor([IGNORED if x is None else x for x in labels])
        return batch

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        examples = self.scored(sums)
        scores = self.mlm_scores(examples, total(sums, "mlm_loss"), total(sums, "hits"))
        if self._paired:
            pairs = self.counts(examples)["nsp_loss"]
            scores["nsp_loss"] = share(total(sums, "nsp_loss"), pairs)
            scores["nsp_accuracy"] = share(total(sums, "pair_hits"), pairs)
        loss = scores["mlm_loss"] + scores.get("nsp_loss", 0.0)
        return {"loss": loss, **scores, "tokens": self.tokens(examples)}

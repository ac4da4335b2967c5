"""Guessing hidden tokens, and whether a row's second segment follows its first."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.config.schema import Settings
from lmp.data.datasets.text import Streams
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.inference.metrics import share
from lmp.models.base import IGNORED
from lmp.models.bert import Bert
from lmp.tasks.base import Sums, total
from lmp.tasks.masked import Instance, MaskedTask, guess_sums
from lmp.tasks.objective import Batch, EncoderObjective

# In a single document, a stranger has to come from at least two rows away.
_FEWEST_ROWS = 5


class MaskedAndPaired(EncoderObjective):
    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = self.backbone.token_logits(hidden, batch["positions"])
        sums = guess_sums(logits, batch, scoring=not self.training)
        if "follows" in batch:
            logits = self.backbone.pair_logits(hidden)
            sums["nsp_loss"] = F.cross_entropy(logits, batch["follows"], reduction="sum")
            sums["pair_hits"] = (logits.argmax(-1) == batch["follows"]).sum()
        return sums


class BertTask(MaskedTask):
    shares = 0.8, 0.1

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: Streams, backbone: Bert
    ) -> None:
        super().__init__(settings, tokenizer, data, backbone)
        self.module = MaskedAndPaired(backbone)
        self._paired = settings.task.pairs != "none"
        for number, stream in enumerate(data.train if settings.task.pairs == "next" else ()):
            if len(stream.documents) < 2 and stream.tokens < _FEWEST_ROWS * self.context:
                raise InputError(
                    f"{settings.data.train[number]} is too small for sentence pairs: it is one "
                    f"document of {stream.tokens:,} tokens, and they need two documents or "
                    f"{_FEWEST_ROWS * self.context:,} tokens. Give more text, divide it with --set "
                    "data.document=paragraph, or do without by --set task.pairs=none."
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
        scores = self.guess_scores(examples, total(sums, "mlm_loss"), total(sums, "hits"))
        if self._paired:
            pairs = self.counts(examples)["nsp_loss"]
            scores["nsp_loss"] = share(total(sums, "nsp_loss"), pairs)
            scores["nsp_accuracy"] = share(total(sums, "pair_hits"), pairs)
        loss = scores["mlm_loss"] + scores.get("nsp_loss", 0.0)
        return {"loss": loss, **scores, "tokens": self.tokens(examples)}

"""BERT predicts masked tokens, and whether a sequence's second segment follows its first."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch
from lmp.errors import InputError
from lmp.interop.hf_files import Part
from lmp.kernels.plain import IGNORED
from lmp.models.encoder import EncoderSettings
from lmp.models.encoder.format import EncoderFormat
from lmp.models.layers import Linear
from lmp.models.parameters import normal
from lmp.settings import Settings
from lmp.tasks.base import EncoderObjective, Sums, share, total
from lmp.tasks.masked import BertSettings
from lmp.tasks.masked.model import MaskedHead, MaskedModel
from lmp.tasks.masked.task import Instance, MaskedTask, mlm_sums

# In a single document, a random second segment has to come from at least two sequences away.
_MIN_SEQUENCES = 5


class Bert(MaskedModel):
    mlm_bias = "masked.bias"

    def __init__(self, settings: Settings[BertSettings, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        width = self.shape.width
        self.masked = MaskedHead(width, settings.model, vocab_size)
        if settings.task.pairs != "none":
            # At a head's learning rate, the pooler's tanh would saturate and NSP stay at chance.
            self.pooler = Linear(width, width)
            self.pair = Linear(width, 2, normal(0.02), "head")

    def token_logits(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.masked(hidden, positions, self.embeddings.tokens, self.ops())

    def pair_logits(self, hidden: Tensor) -> Tensor:
        ops = self.ops()
        return self.pair(self.pooler(hidden[:, 0], ops).tanh(), ops).float()

    def mlm_logits(self, ids: Tensor, segments: Tensor, lengths: Tensor, at: Tensor) -> Tensor:
        return self.token_logits(self(ids, segments, lengths), at)


class MaskedAndPaired(EncoderObjective):
    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = self.model.token_logits(hidden, batch["positions"])
        sums = mlm_sums(logits, batch, scoring=not self.training)
        if "follows" in batch:
            logits = self.model.pair_logits(hidden)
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


class BertFormat(EncoderFormat):
    settings: Settings[BertSettings, EncoderSettings]
    network: Any = Bert
    pipeline, purpose, example = "fill-mask", "fills masks", '"The [MASK] was open."'
    fills_masks = True
    head_names = {
        "bert": {
            "masked.dense": "cls.predictions.transform.dense",
            "masked.norm": "cls.predictions.transform.LayerNorm",
            "masked.bias": "cls.predictions.bias",
            "pooler": "bert.pooler.dense",
            "pair": "cls.seq_relationship",
        },
        "electra": {
            "masked.dense": "generator_predictions.dense",
            "masked.norm": "generator_predictions.LayerNorm",
            "masked.bias": "generator_lm_head.bias",
            "detector": "discriminator_predictions.dense",
            "verdict": "discriminator_predictions.dense_prediction",
        },
    }

    def stock_class(self) -> str:
        head = "MaskedLM" if self.settings.task.pairs == "none" else "PreTraining"
        return f"{self.family().capitalize()}For{head}"

    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        tokens = model.token_logits(hidden, torch.arange(hidden.shape[1])[None])
        return [tokens, model.pair_logits(hidden)] if hasattr(model, "pair") else [tokens]

    def fill_settings(self, names: Collection[str]) -> None:
        def has(start: str) -> bool:
            return any(name.startswith(start) for name in names)

        paired = has("bert.pooler.dense") and (has("cls.seq") or not has("cls."))
        self.settings.task.pairs = "next" if paired else "none"
        self.settings.task.fill(max_predictions=80)
        self.settings.model.fill(context=self.settings.model.positions)

    def readable_parts(self) -> Iterator[Part]:
        """Also import a published ELECTRA's discriminator head, so that pretraining can go on."""
        width = self.settings.model.width
        heads: dict[str, Any] = {"detector.weight": (width, width), "detector.bias": (width,)}
        heads |= {"verdict.weight": (1, width), "verdict.bias": (1,)}
        return self.parts(self.shapes() | (heads if self.family() == "electra" else {}))

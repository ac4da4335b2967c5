"""Telling which tokens of a row a small generator has replaced."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.data.datasets.text import Streams
from lmp.data.tokenizers import Tokenizer
from lmp.inference import metrics
from lmp.models.base import IGNORED
from lmp.models.electra import Electra
from lmp.models.primitives import within
from lmp.seeding import derive_seed
from lmp.tasks.base import Sums, total
from lmp.tasks.masked import Instance, MaskedTask, guess_sums
from lmp.tasks.objective import Batch, Objective

_GROUP = 64


def noise_size(vocab_size: int) -> int:
    return -(-vocab_size // _GROUP) + _GROUP


def draw_tokens(logits: Tensor, noise: Tensor) -> Tensor:
    """A draw from each softmax, by Gumbel noise: first of a group of tokens, then of one in it.

    That needs far less noise than a value for every token, so each row can bring its own.
    """
    grouped = F.pad(logits, (0, -logits.shape[-1] % _GROUP), value=-torch.inf)
    grouped = grouped.unflatten(-1, (-1, _GROUP))
    group = (grouped.logsumexp(-1) + noise[..., _GROUP:]).argmax(-1)
    members = grouped.take_along_dim(group[..., None, None], -2).squeeze(-2)
    return group * _GROUP + (members + noise[..., :_GROUP]).argmax(-1)


class ReplacedTokens(Objective):
    """Its labels come from its generator, so a pipeline cannot cut it."""

    def __init__(self, backbone: Electra, temperature: float) -> None:
        super().__init__(backbone)
        self.temperature = temperature

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        ids, segments, lengths = batch["inputs"], batch["segments"], batch["lengths"]
        positions, targets = batch["positions"], batch["targets"]
        logits = self.backbone.guess(ids, segments, lengths, positions)
        sums = guess_sums(logits, batch, scoring=not self.training)

        real = targets != IGNORED
        drawn = draw_tokens(logits.detach() / self.temperature, batch["noise"])
        # Unused places all point at [CLS], which they leave as it is.
        corrupted = ids.scatter(1, positions, drawn.where(real, ids[:, :1]))
        replaced = torch.zeros_like(ids).scatter(1, positions, (real & (drawn != targets)).long())

        verdicts = self.backbone.detect(corrupted, segments, lengths)
        losses = F.binary_cross_entropy_with_logits(verdicts, replaced.float(), reduction="none")
        judged = within(lengths, ids.shape[1]) & (lengths > 1)[:, None]
        sums["rtd_loss"] = (losses * judged).sum()
        return sums if self.training else sums | {"verdicts": verdicts, "replaced": replaced.bool()}

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        """The whole model, last, adds the discriminator's head."""
        model = self.backbone
        parts = model.embeddings, model.generator, model.generator_head, model.encoder, model
        return [list(part.parameters()) for part in parts]


class ElectraTask(MaskedTask):
    shares = 0.85, 0.0

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: Streams, backbone: Electra
    ) -> None:
        super().__init__(settings, tokenizer, data, backbone)
        task = settings.task
        self.module = ReplacedTokens(backbone, chosen(task.temperature))
        self.weights = {
            "mlm_loss": chosen(task.generator_weight),
            "rtd_loss": chosen(task.discriminator_weight),
        }

    def counts(self, examples: Sequence[Instance]) -> dict[str, int]:
        return super().counts(examples) | {"rtd_loss": self.tokens(examples)}

    def collate(self, examples: Sequence[Instance | None]) -> Batch:
        batch = super().collate(examples)
        size = noise_size(self.tokenizer.vocab_size)
        noise = np.zeros((*batch["positions"].shape, size), np.float32)
        for own, example in zip(noise, examples, strict=True):
            if example is not None:
                draw = np.random.default_rng(derive_seed(example.seed, "noise"))
                count = len(example.row.positions)
                own[:count] = draw.gumbel(size=(count, size))
        return batch | {"noise": torch.from_numpy(noise)}

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        examples = self.scored(sums)
        verdicts, replaced = (
            np.concatenate(
                [own[: len(x.row.ids)] for own, x in zip(total(sums, key), examples, strict=True)]
            )
            for key in ("verdicts", "replaced")
        )
        scores = self.guess_scores(examples, total(sums, "mlm_loss"), total(sums, "hits"))
        guessed = self.counts(examples)["mlm_loss"]
        scores["corrupted_mlm_accuracy"] = metrics.share(guessed - replaced.sum(), guessed)
        scores["rtd_loss"] = total(sums, "rtd_loss") / len(verdicts)
        scores |= {f"rtd_{k}": v for k, v in metrics.detection(verdicts, replaced).items()}
        loss = sum(scores[term] * weight for term, weight in self.weights.items())
        return {"loss": loss, **scores, "tokens": len(verdicts)}

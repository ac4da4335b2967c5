"""Train vectors against the other texts of the global batch, and compute them for any texts."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.data import encoder_inputs
from lmp.data.encoder_inputs import EncoderInput
from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch, Collate, Strategy
from lmp.errors import InputError
from lmp.seeding import derive_seed
from lmp.settings import Settings
from lmp.tasks.base import ExampleTask, Objective, Sums, as_batch, total
from lmp.tasks.embed import EmbedSettings
from lmp.tasks.embed.data import EmbedData, Prompted, encode, prompted
from lmp.tasks.embed.reading import Row
from lmp.tasks.embed.scoring import Correlation, Search

_QUERY, _MATCH, _NEGATIVE, _FILLER = range(4)
_FACTS = ("roles", "groups", "scores")
# Texts run in parts of like length. A part has at least this many tokens, and this share are real.
_PART_TOKENS, _REAL_SHARE = 256, 0.85
_EMBEDDED_TOKENS = 2048


class Example(NamedTuple):
    texts: list[EncoderInput]
    groups: Sequence[int] = (0,)
    """Texts of one group are known to match, and so are no negatives of each other."""
    score: float = 0.0


class Contrasting(Objective):
    task: EmbedSettings
    runs_in_parts = False

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        vectors = F.normalize(self._vectors(batch["inputs"], batch["lengths"]))
        if not torch.is_grad_enabled():
            return {"vectors": vectors}
        if "gradient" not in batch:
            return {"loss": self.loss(vectors, *(batch[name] for name in _FACTS))}
        return {"loss": batch["loss"] + ((vectors - vectors.detach()) * batch["gradient"]).sum()}

    def _vectors(self, ids: Tensor, lengths: Tensor) -> Tensor:
        if not self.runs_in_parts:
            return self.model.vectors(ids, lengths)
        order, parts = lengths.argsort(descending=True, stable=True), []
        left = order
        while len(left):
            longest, real = int(lengths[left[0]]), lengths[left].cumsum(0)
            padded = longest * torch.arange(1, len(left) + 1)
            count = max(1, int(((real >= _REAL_SHARE * padded) | (padded <= _PART_TOKENS)).sum()))
            parts.append(self.model.vectors(ids[left[:count], :longest], lengths[left[:count]]))
            left = left[count:]
        return torch.cat(parts)[order.argsort()]

    def loss(self, vectors: Tensor, roles: Tensor, groups: Tensor, scores: Tensor) -> Tensor:
        """Return InfoNCE, or for scores CoSENT (Su, 2022), summed over the examples."""
        is_query, is_match = roles == _QUERY, roles == _MATCH
        with torch.autocast(vectors.device.type, enabled=False):
            queries = self.task.scale * vectors[is_query]
            if self.task.learns_from == "scores":
                logits, given = (queries * vectors[is_match]).sum(1), scores[is_query]
                inverted = (logits[:, None] - logits)[given[:, None] < given]
                return len(logits) * F.pad(inverted, (0, 1)).logsumexp(0)
            others = torch.cat([own.nonzero()[:, 0] for own in (is_match, roles == _NEGATIVE)])
            logits, own = (
                queries @ vectors[others].T,
                torch.arange(len(queries), device=roles.device),
            )
            is_known = (groups[is_query, None] == groups[others]).fill_diagonal_(False)
            return F.cross_entropy(logits.masked_fill(is_known, -torch.inf), own, reduction="sum")


class EmbedTask(ExampleTask[Example]):
    settings: Settings[EmbedSettings, Any]
    data: EmbedData
    objective: Contrasting
    objective_class = Contrasting

    def __init__(
        self, settings: Settings[Any], tokenizer: Tokenizer, data: Any, model: Any
    ) -> None:
        super().__init__(settings, tokenizer, data, model)
        self.objective.task = settings.task
        self._scorers: dict[tuple[str, ...], Search | Correlation] = {}

    def examples(self, step: int) -> list[Example]:
        draw = np.random.default_rng(derive_seed(self.settings.train.seed, "partners", step))
        return [self._example(self.data.train[number], draw) for number in self.batches[step]]

    def _example(self, row: Row, draw: np.random.Generator) -> Example:
        if row.kind == "labels":
            alike = self.data.by_label[row.label]
            first, second = draw.choice(len(alike), 2, replace=len(alike) < 2)
            partner = alike[first] if alike[first] != row.texts[0] else alike[second]
            row = row._replace(texts=(row.texts[0], partner))
        texts = [self.data.inputs[text] for text in prompted(row)]
        groups = [self.data.groups[text] for text in row.texts]
        return Example(texts, groups, row.label if isinstance(row.label, float) else 0.0)

    def batch_metrics(self, step: int) -> dict[str, float]:
        return {}

    def counts(self, examples: Sequence[Example]) -> dict[str, int]:
        return {"loss": len(examples)}

    def tokens(self, examples: Sequence[Example]) -> int:
        return sum(len(text.ids) for example in examples for text in example.texts)

    def collate(self, examples: Sequence[Example | None]) -> Batch:
        rows: list[tuple[EncoderInput | None, int, int, float]] = []
        for own in examples:
            if own is None:
                rows.append((None, _FILLER, 0, 0.0))
                continue
            for number, (text, group) in enumerate(zip(own.texts, own.groups, strict=True)):
                rows.append((text, min(number, _NEGATIVE), group, own.score))
        texts, roles, groups, scores = zip(*rows, strict=True)
        packed = encoder_inputs.pack(texts, self.padded_length(encoder_inputs.longest(texts)))
        facts = np.array(roles), np.array(groups), np.array(scores, np.float32)
        return as_batch(packed | dict(zip(_FACTS, facts, strict=True)))

    def coupled(
        self, micro_batches: Sequence[Batch], forward: Callable[[Batch], Batch], strategy: Strategy
    ) -> Sequence[Batch]:
        """Give each micro-batch its vectors' gradient, as GradCache does (Gao et al., 2021)."""
        self._choose_parts(strategy)
        if len(micro_batches) * strategy.processes == 1:
            return micro_batches
        with torch.no_grad():
            own = [batch | {"vectors": forward(batch)["vectors"].cpu()} for batch in micro_batches]
        shared = [[batch[name] for name in ("vectors", *_FACTS)] for batch in own]
        everyone = [batch for found in strategy.all_gather(shared) for batch in found]
        vectors, *facts = (torch.cat(column) for column in zip(*everyone, strict=True))
        loss = self.objective.loss(vectors.requires_grad_(), *facts)
        (gradient,) = torch.autograd.grad(loss, vectors)
        gradients = gradient.split([len(batch[0]) for batch in everyone])[
            strategy.rank * len(own) :
        ]
        share = loss.detach() / len(everyone)
        pairs = zip(micro_batches, gradients, strict=False)
        return [batch | {"gradient": part, "loss": share} for batch, part in pairs]

    def _choose_parts(self, strategy: Strategy) -> None:
        """Shards must be gathered equally often by every rank, and a GPU prefers one large call."""
        is_free = strategy.holds_whole_model and not self.settings.train.compile
        self.objective.runs_in_parts = is_free and strategy.device.type == "cpu"

    @cached_property
    def _scored_rows(self) -> dict[str, list[Row]]:
        def sample(rows: list[Row]) -> list[Row]:
            if rows[0].kind == "labels":  # A sample might hold no two of a label.
                return rows
            return [
                rows[n] for n in self.scored_numbers(len(rows), sum(map(self.data.tokens, rows)))
            ]

        return {name: sample(rows) for name, rows in self.data.valid.items()}

    def _scored_texts(self, name: str) -> list[Prompted]:
        texts = dict.fromkeys(text for row in self._scored_rows[name] for text in prompted(row))
        return sorted(texts, key=lambda text: len(self.data.inputs[text].ids))

    @cached_property
    def validation(self) -> dict[str, list[Example]]:
        texts = {name: self._scored_texts(name) for name in self._scored_rows}
        return {name: [Example([self.data.inputs[t]]) for t in own] for name, own in texts.items()}

    def validation_sums(
        self, strategy: Strategy, collate: Collate, generated: Mapping[str, Sums]
    ) -> dict[str, Sums]:
        self._choose_parts(strategy)
        return super().validation_sums(strategy, collate, generated)

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        if (names := (*sums,)) not in self._scorers:
            rows = [row for name in names for row in self._scored_rows[name]]
            self._scorers[names] = (Correlation if rows[0].kind == "scores" else Search)(rows)
        texts = [text for name in names for text in self._scored_texts(name)]
        vectors = dict(zip(texts, total(sums, "vectors"), strict=True))
        return self._scorers[names].scores(vectors, self.settings.task.scale)

    def embed(self, texts: Sequence[str], role: str | None = None) -> tuple[np.ndarray, int]:
        """Return the vectors, and how many of the texts were cut short."""
        inputs = encode([(role, text) for text in texts], self.tokenizer, self.settings)

        def compute(_: Any, ids: Tensor, segments: Tensor, lengths: Tensor) -> np.ndarray:
            return self.model.vectors(ids, lengths).cpu().numpy().copy()

        vectors = self.model.map_batches(compute, inputs, _EMBEDDED_TOKENS)
        return np.array(vectors), sum(one.cut for one in inputs)

    def generate(self, prompts: list[str]) -> list[dict[str, Any]]:
        raise InputError("This model gives vectors, and no text. Use lmp embed.")

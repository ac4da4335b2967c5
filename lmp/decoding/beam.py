"""Run beam search over a batch of inputs, with any model that generates tokens."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Hypotheses(Protocol):
    """These are the sequences that a search extends. At first there is one for each input."""

    logits: Tensor
    """These are the logits of each hypothesis's next token."""
    attention: Tensor | None
    """These are each hypothesis's attention weights over its source at that step, with 1 at any
    padding."""

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Keep the hypotheses at the indices `parents`, and append one of `tokens` to each."""


@dataclass(frozen=True)
class Beam:
    width: int
    length_penalty: float
    coverage_penalty: float = 0.0

    def score(self, log_probability: Tensor, length: int, coverage: Tensor | None) -> Tensor:
        """Return GNMT's score, which penalises short length and poor coverage of the source.

        `length` counts the end token, and `coverage` is the sum of the attention weights so far.
        """
        score = log_probability / ((5 + length) / 6) ** self.length_penalty
        if coverage is None or not self.coverage_penalty:
            return score
        return score + self.coverage_penalty * coverage.clamp(1e-20, 1).log().sum(-1)

    def search(
        self, texts: Hypotheses, limits: list[int], end_ids: int | list[int], suppressed: list[int]
    ) -> list[list[int]]:
        """Return the best continuation of each input.

        It has at most `limits[input]` tokens, counting the end token. Hypotheses compete for a slot
        in the beam by their probability. One that has ended keeps its slot until a likelier one
        takes it, but the model no longer reads it.
        """
        device, count = texts.logits.device, len(limits)
        limit = torch.tensor(limits, device=device)[:, None]
        ends = torch.tensor(end_ids, device=device)
        totals = torch.full((count, self.width), -torch.inf, device=device)
        totals[:, 0] = 0
        live, best = totals == 0, [(-torch.inf, list[int]())] * count
        ids, coverage = torch.empty(count, 0, dtype=torch.long, device=device), None
        while True:
            if texts.attention is not None and self.coverage_penalty:
                coverage = texts.attention + (0 if coverage is None else coverage)
            totals, grown, parents, tokens = self._grow(texts.logits, totals, live, suppressed)
            length = ids.shape[1] + 1
            ended = grown & (torch.isin(tokens, ends) | (length >= limit))
            if ended.any():
                origins = parents[ended]
                scores = self.score(
                    totals[ended], length, None if coverage is None else coverage[origins]
                )
                whole = torch.cat((ids[origins], tokens[ended][:, None]), 1).tolist()
                for owner, score, text in zip(
                    ended.nonzero()[:, 0].tolist(), scores.tolist(), whole, strict=True
                ):
                    if score > best[owner][0]:
                        best[owner] = score, text[:-1] if text[-1] in ends else text
            if not (live := grown & ~ended).any():
                return [text for _, text in best]
            parents, tokens = parents[live], tokens[live]
            ids = torch.cat((ids[parents], tokens[:, None]), 1)
            coverage = None if coverage is None else coverage[parents]
            texts.advance(parents, tokens)

    def _grow(
        self, logits: Tensor, totals: Tensor, live: Tensor, suppressed: list[int]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Extend the beam by one token, and keep its likeliest hypotheses.

        Return for each slot its total log-probability, whether it was extended, the index of its
        parent among the live hypotheses, and its new token. `logits` is [live hypotheses,
        vocabulary]. All other tensors are [inputs, width].
        """
        log_probabilities = logits.log_softmax(-1)
        log_probabilities[:, suppressed] = -torch.inf
        choices = min(self.width, logits.shape[-1])
        top, tokens = log_probabilities.topk(choices)
        candidates = totals.new_full((*totals.shape, choices), -torch.inf)
        candidates[..., 0] = totals
        candidates[live] = totals[live][:, None] + top
        totals, picks = candidates.flatten(1).topk(self.width)
        slots = picks // choices
        parents = (live.flatten().cumsum(0) - 1).clamp_min(0).view_as(live).gather(1, slots)
        grown = live.gather(1, slots) & (totals > -torch.inf)
        return totals, grown, parents, tokens[parents, picks % choices]

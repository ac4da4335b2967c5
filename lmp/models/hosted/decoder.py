"""A causal model that runs as transformers' own class, with that class's cache."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.errors import InputError
from lmp.kernels.plain import IGNORED, Ops, Sampled
from lmp.models.base import LanguageModel, Prefixes
from lmp.models.hosted.network import Hosted

# transformers has had both names for it.
_CACHE_NAMES = ("cache", "past_key_values")


@dataclass
class Past:
    padding: Tensor
    capacity: int
    length: int = 0
    cache: Any = None

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.padding.device)
        self.padding = self.padding[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)


class HostedDecoder(Hosted, LanguageModel):
    auto_class = "ForCausalLM"

    @property
    def output_weight(self) -> Tensor:
        return self.head_layer.weight

    def takes_head(self, head: nn.Linear) -> bool:
        return head.bias is None

    def embed(self, ids: Tensor) -> Tensor:
        return self.before_head(input_ids=ids, use_cache=False)

    def finish(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor, ops: Ops | None = None) -> Tensor:
        return super().logits(hidden, ops) if self._has_plain_head else hidden.float()

    def loss(self, hidden: Tensor, targets: Tensor, sampled: Sampled | None = None) -> Tensor:
        if self._has_plain_head:
            return super().loss(hidden.contiguous(), targets, sampled)
        if sampled:
            raise InputError("This model transforms its logits, so leave out train.candidates.")
        return -self.log_probs(hidden, targets).sum()

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if self._has_plain_head:
            return super().log_probs(hidden, targets)
        logits = self.logits(hidden).flatten(0, -2)
        losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        return -losses.view(targets.shape)

    def start(self, padding: Tensor, capacity: int) -> Any:
        if self._takes.keys().isdisjoint(_CACHE_NAMES):
            return super().start(padding, capacity)
        return Past(padding.to(self.device), capacity)

    @torch.no_grad()
    def step(self, ids: Tensor, state: Any) -> Tensor:
        if isinstance(state, Prefixes):
            return super().step(ids, state)
        state.length += ids.shape[1]
        positions = torch.arange(state.length, device=self.device) - state.padding[:, None]
        output = self.whole_logits(
            input_ids=ids,
            attention_mask=(positions >= 0).long(),
            position_ids=positions[:, -ids.shape[1] :].clamp_min(0),
            use_cache=True,
            logits_to_keep=1,
            **dict.fromkeys(_CACHE_NAMES, state.cache),
        )
        state.cache = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits[:, -1].float()

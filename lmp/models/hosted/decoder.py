"""A causal model that runs as transformers' own class, with that class's cache."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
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
    masks_past: bool = True
    """Attention takes the mask of all the tokens so far, and a recurrent layer the new ones'."""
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
        if self._masks_past is None:
            return super().start(padding, capacity)
        return Past(padding.to(self.device), capacity, masks_past=self._masks_past)

    @cached_property
    def _masks_past(self) -> bool | None:
        """Find the way in which the cache gives the logits of a whole pass, if there is one."""
        if self._takes.keys().isdisjoint(_CACHE_NAMES):
            return None
        ids = torch.arange(4, 9, device=self.device)[None]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            expected = self.logits(self(ids[:, 1:])[:, -1])
            for masks_past in (True, False):
                state = Past(torch.ones(1, dtype=torch.long, device=self.device), 5, 0, masks_past)
                with suppress(RuntimeError, StopIteration, AttributeError):
                    self.step(ids[:, :4], state)
                    state.reorder(torch.zeros(1, dtype=torch.long))
                    if (self.step(ids[:, 4:], state) - expected).std() < 0.01 * expected.std():
                        return masks_past
        return None

    @torch.no_grad()
    def step(self, ids: Tensor, state: Any) -> Tensor:
        if isinstance(state, Prefixes):
            return super().step(ids, state)
        state.length += ids.shape[1]
        positions = torch.arange(state.length, device=self.device) - state.padding[:, None]
        new = positions[:, -ids.shape[1] :]
        output = self.whole_logits(
            input_ids=ids,
            attention_mask=(positions if state.masks_past else new).ge(0).long(),
            position_ids=new.clamp_min(0),
            use_cache=True,
            logits_to_keep=1,
            **dict.fromkeys(_CACHE_NAMES, state.cache),
        )
        state.cache = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits[:, -1].float()

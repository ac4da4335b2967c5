"""Cross-entropy over a vocabulary, without holding every logit at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.models.base import IGNORED

Gradients = tuple[Tensor, Tensor]
Scorer = Callable[[Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Gradients | None]]

# A CPU is fastest when a chunk stays in its cache; an accelerator needs much more work per call.
CPU_CHUNK_LOGITS = 2**21
ACCELERATOR_CHUNK_LOGITS = 2**27
MIN_CHUNK_ROWS = 128


def compute_dtype(like: Tensor) -> torch.dtype:
    """The type in which matrices are multiplied here and now."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def chunk_rows(table: Tensor) -> int:
    logits = CPU_CHUNK_LOGITS if table.is_cpu else ACCELERATOR_CHUNK_LOGITS
    return max(MIN_CHUNK_ROWS, logits // len(table))


def cross_entropy(hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """The summed loss of `hidden[tokens, width]` against the first `vocab_size` rows of `table`."""
    if len(hidden) <= chunk_rows(table):
        logits = F.linear(hidden, table)[:, :vocab_size].float()
        return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    return eager_gradients(score_in_chunks, hidden, table, targets, vocab_size)


def score_in_chunks(
    hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int, differentiate: bool
) -> tuple[Tensor, Gradients | None]:
    dtype, rows = compute_dtype(table), chunk_rows(table)
    weights = table.to(dtype)
    total = hidden.new_zeros((), dtype=torch.float32)
    d_hidden = []
    d_table = torch.zeros_like(table, dtype=torch.float32) if differentiate else None
    for inputs, wanted in zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True):
        logits = inputs @ weights.T
        logits[:, vocab_size:] = -torch.inf
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        total += F.nll_loss(log_probs, wanted, ignore_index=IGNORED, reduction="sum")
        if d_table is not None:
            scored = (wanted != IGNORED)[:, None]
            errors = log_probs.exp_().scatter_add_(1, wanted[:, None] * scored, -scored.float())
            errors = errors.to(dtype).mul_(scored)
            d_hidden.append(errors @ weights)
            # In fp16 a sum over the chunk's rows can overflow, and no loss scale would cure it.
            shrink = len(inputs) if dtype == torch.float16 else 1
            d_table.add_(errors.T @ (inputs / shrink), alpha=shrink)
    return total, None if d_table is None else (torch.cat(d_hidden), d_table)


def eager_gradients(
    score: Scorer, hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int
) -> Tensor:
    """A loss whose gradients `score` finds on the way forward, so that no logit is kept."""
    if torch.is_grad_enabled() and (hidden.requires_grad or table.requires_grad):
        return _Scored.apply(hidden, table, targets, vocab_size, score)
    return score(hidden, table, targets, vocab_size, False)[0]


class _Scored(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int, score: Scorer
    ) -> Tensor:
        total, gradients = score(hidden, table, targets, vocab_size, True)
        assert gradients is not None
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_table = ctx.saved_tensors
        return d_hidden.float() * scale, d_table * scale, None, None, None

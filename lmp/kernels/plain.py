"""Implement the kernels' operations in plain torch. These define what the kernels compute.

The cross-entropy works in chunks, so that the logits of a whole batch are never in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
"""A target of this value adds nothing to the loss."""

Gradients = tuple[Tensor, Tensor]
Scorer = Callable[[Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Gradients | None]]

# A CPU is fastest when a chunk stays in its cache; an accelerator needs much more work per call.
CPU_CHUNK_LOGITS = 2**21
ACCELERATOR_CHUNK_LOGITS = 2**27
MIN_CHUNK_ROWS = 128


class Sampled(NamedTuple):
    """A sampled softmax scores each target against some candidates, not the whole vocabulary."""

    candidates: Tensor
    """Each sequence has its own, as [batch, count]."""
    offsets: Tensor
    """These are added to the logits of a sequence's candidates and then of its targets, as
    [batch, count + time]. Each is minus the log of its token's chance to be a candidate."""


class Ops:
    """These are the operations that all models share. With `train.kernels`, a CPU runs `KernelOps`
    in their place, so an edit here needs that setting off."""

    def embed(self, ids: Tensor, embedding: Tensor, dropout: float) -> Tensor:
        return F.dropout(F.embedding(ids, embedding), dropout)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def residual_add(self, hidden: Tensor, branch: Tensor, dropout: float) -> Tensor:
        return hidden + F.dropout(branch, dropout)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def self_attention(self, qkv: Tensor, heads: int, lengths: Tensor | None) -> Tensor:
        q, k, v = split_heads(qkv, 3, heads)
        return attend(q, k, v, lengths)

    def cross_entropy(
        self, hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int
    ) -> Tensor:
        """Sum the loss of `hidden[tokens, width]` over the first `vocab_size` rows of `head`."""
        if len(hidden) <= chunk_rows(head):
            logits = F.linear(hidden, head)[:, :vocab_size].float()
            return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        return eager_gradients(_score_in_chunks, hidden, head, targets, vocab_size)

    def sampled_cross_entropy(
        self, hidden: Tensor, head: Tensor, targets: Tensor, sampled: Sampled
    ) -> Tensor:
        """Estimate the summed loss of `hidden[batch, time, width]` from a few rows of `head`.

        The gradient is that of a softmax over each target and the other candidates, all with their
        offsets. The value leaves out the target's offset, which brings it close to the full loss.
        """
        candidates, count = sampled.candidates, sampled.candidates.shape[1]
        rows = F.embedding(torch.cat((candidates, targets.clamp_min(0)), 1), head)
        logits = (hidden @ rows[:, :count].mT).float() + sampled.offsets[:, None, :count]
        # The lowest float stands for -inf, which gives NaN if every candidate is the target.
        hits, lowest = candidates[:, None] == targets[..., None], torch.finfo(logits.dtype).min
        margin = logits.masked_fill(hits, lowest).logsumexp(2) - (hidden * rows[:, count:]).sum(2)
        trained = F.softplus(margin - sampled.offsets[:, count:])
        losses = F.softplus(margin.detach()) + (trained - trained.detach())
        return (losses * (targets != IGNORED)).sum()


def within(lengths: Tensor, room: int) -> Tensor:
    """Return a mask of which of the `room` positions of each sequence are not padding."""
    return torch.arange(room, device=lengths.device) < lengths[:, None]


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split [batch, tokens, features] into `parts` of [batch, heads, tokens, head width]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def attend(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    """Attend to the first `lengths[i]` keys of sequence i, or causally if `lengths` is None."""
    mask = None if lengths is None else within(lengths, k.shape[2])[:, None, None]
    # Under torch.compile the comparison is symbolic, and is_causal needs a plain value.
    causal = True if lengths is None and q.shape[2] > 1 else False  # noqa: SIM210
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


def compute_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype in which matrices are multiplied under the current autocast state."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def chunk_rows(head: Tensor) -> int:
    logits = CPU_CHUNK_LOGITS if head.is_cpu else ACCELERATOR_CHUNK_LOGITS
    return max(MIN_CHUNK_ROWS, logits // len(head))


def _score_in_chunks(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, differentiate: bool
) -> tuple[Tensor, Gradients | None]:
    dtype, rows = compute_dtype(head), chunk_rows(head)
    weights = head.to(dtype)
    total = hidden.new_zeros((), dtype=torch.float32)
    d_hidden = []
    d_head = torch.zeros_like(head, dtype=torch.float32) if differentiate else None
    for inputs, wanted in zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True):
        logits = inputs @ weights.T
        logits[:, vocab_size:] = -torch.inf
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        total += F.nll_loss(log_probs, wanted, ignore_index=IGNORED, reduction="sum")
        if d_head is not None:
            scored = (wanted != IGNORED)[:, None]
            errors = log_probs.exp_().scatter_add_(1, wanted[:, None] * scored, -scored.float())
            errors = errors.to(dtype).mul_(scored)
            d_hidden.append(errors @ weights)
            # In fp16 a sum over the chunk's rows can overflow, and no loss scale would cure it.
            shrink = len(inputs) if dtype == torch.float16 else 1
            d_head.add_(errors.T @ (inputs / shrink), alpha=shrink)
    return total, None if d_head is None else (torch.cat(d_hidden), d_head)


def eager_gradients(
    score: Scorer, hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int
) -> Tensor:
    """Return a loss whose gradients `score` computes in the forward pass, so no logit is kept."""
    if torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad):
        return _Scored.apply(hidden, head, targets, vocab_size, score)
    return score(hidden, head, targets, vocab_size, False)[0]


class _Scored(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, score: Scorer
    ) -> Tensor:
        total, gradients = score(hidden, head, targets, vocab_size, True)
        assert gradients is not None
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden.float() * scale, d_head * scale, None, None, None

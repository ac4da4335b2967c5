"""Implement the kernels' operations in plain torch. These define what the kernels compute."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.kernels import frozen

IGNORED = -100
"""A target of this value adds nothing to the loss."""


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
        return F.dropout(widened(F.embedding(ids, embedding)), dropout)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def residual_add(self, hidden: Tensor, branch: Tensor, dropout: float) -> Tensor:
        return hidden + F.dropout(branch, dropout)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype == torch.bfloat16 and not weight.requires_grad:
            return self.frozen_linear(x, weight, None, bias, None, None)
        return F.linear(x, weight, bias)

    def frozen_linear(
        self,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
    ) -> Tensor:
        """Multiply by a frozen matrix, in 4 bits if it has `scales`, plus `up @ down`."""
        x = x.to(compute_dtype(x))
        out = frozen.Product.apply(x, weight, scales)
        if down is not None and up is not None:
            out = out + F.linear(F.linear(x, down), up)
        return out if bias is None else out + bias.to(out.dtype)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def self_attention(self, qkv: Tensor, heads: int, lengths: Tensor | None) -> Tensor:
        q, k, v = split_heads(qkv, 3, heads)
        return attend(q, k, v, lengths)

    def cross_attention(self, q: Tensor, kv: Tensor, heads: int, lengths: Tensor) -> Tensor:
        (queries,), (keys, values) = split_heads(q, 1, heads), split_heads(kv, 2, heads)
        return attend(queries, keys, values, lengths)

    def head(self, weight: Tensor, vocab_size: int) -> "Head":
        return Head(weight, vocab_size, compute_dtype(weight))

    def sampled_cross_entropy(
        self, hidden: Tensor, head: Tensor, targets: Tensor, sampled: Sampled
    ) -> Tensor:
        """Estimate the summed loss of `hidden[batch, time, width]` from a few rows of `head`.

        The gradient is that of a softmax over each target and the other candidates, all with their
        offsets. The value leaves out the target's offset, which brings it close to the full loss.
        """
        candidates, count = sampled.candidates, sampled.candidates.shape[1]
        rows = widened(F.embedding(torch.cat((candidates, targets.clamp_min(0)), 1), head))
        logits = (hidden @ rows[:, :count].mT).float() + sampled.offsets[:, None, :count]
        # The lowest float stands for -inf, which gives NaN if every candidate is the target.
        hits, lowest = candidates[:, None] == targets[..., None], torch.finfo(logits.dtype).min
        margin = logits.masked_fill(hits, lowest).logsumexp(2) - (hidden * rows[:, count:]).sum(2)
        trained = F.softplus(margin - sampled.offsets[:, count:])
        losses = F.softplus(margin.detach()) + (trained - trained.detach())
        return (losses * (targets != IGNORED)).sum()


class Head:
    """This scores a chunk of tokens against the first `vocab_size` rows of a matrix."""

    def __init__(self, weight: Tensor, vocab_size: int, dtype: torch.dtype) -> None:
        self.weight, self.vocab_size, self.dtype = weight.to(dtype), vocab_size, dtype

    def score(self, hidden: Tensor, targets: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
        """Return each token's cross-entropy and, if wanted, its gradient by the logits."""
        logits = hidden @ self.weight.T
        logits[:, self.vocab_size :] = -torch.inf
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        losses = F.nll_loss(log_probs, targets, ignore_index=IGNORED, reduction="none")
        if not differentiate:
            return losses, log_probs
        scored = (targets != IGNORED)[:, None]
        errors = log_probs.exp_().scatter_add_(1, targets[:, None] * scored, -scored.float())
        return losses, errors.to(self.dtype).mul_(scored)

    def input_gradient(self, errors: Tensor) -> Tensor:
        return errors @ self.weight

    def weight_gradient(self, errors: Tensor, hidden: Tensor, total: Tensor | None) -> Tensor:
        """Add the chunk's gradient to the fp32 `total` so far."""
        if total is None:
            total = torch.zeros_like(self.weight, dtype=torch.float32)
        # In fp16 a sum over the chunk's rows can overflow, and no loss scale would cure it.
        shrink = len(hidden) if self.dtype == torch.float16 else 1
        return total.add_(errors.T @ (hidden / shrink), alpha=shrink)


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
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(like.dtype, torch.float32)


def widened(rows: Tensor) -> Tensor:
    """Return values from a frozen table in the type of the hidden states."""
    return rows.to(torch.promote_types(rows.dtype, torch.float32))

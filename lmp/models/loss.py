"""Score tokens against the output head in chunks, so that a batch's logits are never in memory.

`summed_loss` finds its gradients in the forward pass, while each chunk's logits are at hand.
`log_probs` cannot, since each token's weight is known only later, and so computes them twice.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lmp.kernels.plain import IGNORED, Head, Ops

# A CPU is fastest when a chunk stays in its cache; an accelerator needs much more work per call.
CPU_CHUNK_LOGITS = 2**21
ACCELERATOR_CHUNK_LOGITS = 2**27
MIN_CHUNK_ROWS = 128
# A frozen head is packed again for each chunk.
_MIN_FROZEN_ROWS = 512


def chunk_rows(weight: Tensor) -> int:
    logits = CPU_CHUNK_LOGITS if weight.is_cpu else ACCELERATOR_CHUNK_LOGITS
    return max(MIN_CHUNK_ROWS if weight.itemsize > 2 else _MIN_FROZEN_ROWS, logits // len(weight))


def summed_loss(ops: Ops, hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """Sum the cross-entropy of `hidden[tokens, width]` over the first `vocab` rows of `weight`."""
    if type(ops) is Ops and len(hidden) <= chunk_rows(weight):  # A compiler fuses this best.
        logits = ops.linear(hidden, weight)[:, :vocab].float()
        return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _SummedLoss.apply(hidden, weight, targets, ops, vocab)
    return _in_chunks(ops.head(weight, vocab), hidden, targets).losses.sum()


def log_probs(ops: Ops, hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """Return the log-probability of each target, or 0 where it is `IGNORED`."""
    return _LogProbs.apply(hidden, weight, targets, ops, vocab)


class _Scored(NamedTuple):
    losses: Tensor
    d_hidden: Tensor | None
    d_weight: Tensor | None


def _in_chunks(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    needs_gradient: tuple[bool, bool] = (False, False),
    scales: Tensor | None = None,
) -> _Scored:
    """Return the tokens' losses, and the needed gradients of their sum, each times its scale."""
    if len(hidden) != len(targets):
        raise ValueError(f"There are {len(targets)} targets for {len(hidden)} positions")
    hidden = hidden.to(head.dtype).contiguous()
    targets = targets.long().contiguous()
    scaled = hidden if scales is None else (hidden * scales).to(head.dtype)
    rows = chunk_rows(head.weight)
    losses, d_hidden, d_weight = [], [], None
    for inputs, wanted, scaled_inputs in zip(
        hidden.split(rows), targets.split(rows), scaled.split(rows), strict=True
    ):
        chunk_losses, errors = head.score(inputs, wanted, any(needs_gradient))
        losses.append(chunk_losses)
        if needs_gradient[0]:
            d_hidden.append(head.input_gradient(errors))
        if needs_gradient[1]:
            d_weight = head.weight_gradient(errors, scaled_inputs, d_weight)
    return _Scored(torch.cat(losses), torch.cat(d_hidden) if d_hidden else None, d_weight)


class _SummedLoss(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, ops: Ops, vocab: int
    ) -> Tensor:
        needs_gradient = hidden.requires_grad, weight.requires_grad
        scored = _in_chunks(ops.head(weight, vocab), hidden, targets, needs_gradient)
        ctx.save_for_backward(scored.d_hidden, scored.d_weight)
        return scored.losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = (None if d is None else d.float() * scale for d in ctx.saved_tensors)
        return d_hidden, d_weight, None, None, None


class _LogProbs(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, ops: Ops, vocab: int
    ) -> Tensor:
        ctx.head = ops.head(weight, vocab)
        ctx.save_for_backward(hidden, targets)
        return -_in_chunks(ctx.head, hidden, targets).losses

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets = ctx.saved_tensors
        scales = -d_log_probs[:, None]
        scored = _in_chunks(ctx.head, hidden, targets, ctx.needs_input_grad[:2], scales)
        d_hidden = None if scored.d_hidden is None else scored.d_hidden * scales
        return d_hidden, scored.d_weight, None, None, None

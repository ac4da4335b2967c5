"""Score tokens against the output head in chunks, so that a batch's logits are never in memory.

`summed_loss` finds its gradients in the forward pass, while each chunk's logits are at hand.
`log_probs` cannot, since each token's weight is known only later, and so computes them twice.
"""

from functools import cache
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
    if torch.compiler.is_compiling():
        given = head.weight, hidden, targets, scales, head.vocab_size, *needs_gradient
        summed, *gradients = _as_one_operation(*given)
        return _Scored(
            summed,
            *(
                d if is_needed else None
                for d, is_needed in zip(gradients, needs_gradient, strict=True)
            ),
        )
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
        del errors  # Or two chunks would be alive at once.
    return _Scored(torch.cat(losses), torch.cat(d_hidden) if d_hidden else None, d_weight)


@torch.library.custom_op("lmp::loss_in_chunks", mutates_args=())
def _as_one_operation(
    weight: Tensor,
    hidden: Tensor,
    targets: Tensor,
    scales: Tensor | None,
    vocab: int,
    for_hidden: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Hide the loop from the compiler, which would unroll it and keep all its chunks alive."""
    head = _CompiledHead(weight, vocab, weight.dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        found = _in_chunks(head, hidden, targets, (for_hidden, for_weight), scales)
    losses, d_hidden, d_weight = (weight.new_empty(0) if own is None else own for own in found)
    return losses, d_hidden, d_weight


@_as_one_operation.register_fake
def _(weight: Tensor, hidden: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, for_hidden, for_weight = rest
    return (
        weight.new_empty(hidden.shape[0], dtype=torch.float32),
        weight.new_empty(hidden.shape if for_hidden else 0),
        weight.new_empty(weight.shape, dtype=torch.float32) if for_weight else weight.new_empty(0),
    )


class _CompiledHead(Head):
    def score(self, hidden: Tensor, targets: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
        hidden, targets = hidden.detach(), targets.detach()
        for value in (hidden, targets):
            torch._dynamo.maybe_mark_dynamic(value, 0)
        return _compiled_chunk()(hidden, self.weight.detach(), targets, self.vocab_size)


@cache
def _compiled_chunk() -> Any:
    return torch.compile(_chunk, dynamic=False)


def _chunk(hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Do as `Head.score`, but store no logit in fp32, and scatter nothing."""
    tokens, scored = torch.arange(len(weight), device=hidden.device), targets != IGNORED
    logits = (hidden @ weight.T).float().masked_fill(tokens >= vocab, -torch.inf)
    is_target, total = tokens == targets[:, None], logits.logsumexp(1)
    losses = (total - logits.where(is_target, 0).sum(1)) * scored
    errors = ((logits - total[:, None]).exp() - is_target.float()) * scored[:, None]
    return losses, errors.to(hidden.dtype)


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

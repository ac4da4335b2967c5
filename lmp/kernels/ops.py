"""Run the operations that all models share with the kernels, wherever the sizes allow."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.kernels import available, frozen, functions, plain
from lmp.kernels.calls import (
    PANEL,
    PRECISIONS,
    Heads,
    call,
    multiplier,
    multiplies_fast,
    weight_gradient,
)
from lmp.kernels.functions import run
from lmp.kernels.plain import IGNORED, Head, Ops, Sampled

_STORED = (torch.float32, torch.bfloat16, torch.uint8)  # Only frozen matrices have the last two.


def kernel_dtype(*parameters: Tensor) -> torch.dtype | None:
    """Return the dtype that the kernels would compute in, or None if they cannot be used."""
    if torch.compiler.is_compiling():
        return None
    if not all(value.is_cpu and value.dtype in _STORED for value in parameters):
        return None
    dtype = plain.compute_dtype(parameters[0])
    return dtype if dtype in PRECISIONS and available(PRECISIONS[dtype]) else None


def fit(*widths: int) -> bool:
    return all(width % PANEL == 0 for width in widths)


def in_fp32(*weights: Tensor | None) -> bool:
    return all(weight is None or weight.dtype == torch.float32 for weight in weights)


class KernelOps(Ops):
    """These `Ops` call the kernels. If `frozen`, weights are packed once and must not change."""

    def __init__(self, dtype: torch.dtype, *, frozen: bool = False) -> None:
        self.dtype = dtype
        self.packed: dict[Tensor, Callable[[Tensor], Tensor]] | None = {} if frozen else None

    def embed(self, ids: Tensor, weight: Tensor, dropout: float) -> Tensor:
        if not (fit(weight.shape[1]) and in_fp32(weight)):
            return super().embed(ids, weight, dropout)
        _check_range(ids, len(weight))
        return run(functions.Embed, ids.long().contiguous(), weight, dropout, self.dtype)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not (rate and fit(x.shape[-1])):
            return super().dropout(x, rate)
        return run(functions.ResidualAdd, None, self._activation(x), rate)

    def residual_add(self, hidden: Tensor, branch: Tensor, dropout: float) -> Tensor:
        if not fit(hidden.shape[-1]) or hidden.shape != branch.shape:
            return super().residual_add(hidden, branch, dropout)
        hidden, branch = hidden.float().contiguous(), self._activation(branch)
        return run(functions.ResidualAdd, hidden, branch, dropout)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.shape[-1] != len(weight):
            raise ValueError(f"Expected {len(weight)} features, not {x.shape[-1]}")
        if not (fit(len(weight)) and in_fp32(weight)):
            return super().rms_norm(x, weight, eps)
        return run(functions.RmsNorm, x.float().contiguous(), weight, float(eps), self.dtype)[1]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (fit(*weight.shape) and in_fp32(weight, bias)):
            return super().linear(x, weight, bias)
        if self.packed is None:
            return run(functions.Linear, self._activation(x), weight, bias)
        if weight not in self.packed:
            self.packed[weight] = multiplier(weight.T, self.dtype, bias)
        return self.packed[weight](self._activation(x))

    def frozen_linear(
        self,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
    ) -> Tensor:
        is_suited = fit(len(weight), x.shape[-1]) and multiplies_fast(self.dtype) and in_fp32(bias)
        if not is_suited or (bias is not None and bias.requires_grad):
            return super().frozen_linear(x, weight, scales, bias, down, up)
        if down is not None and up is not None:
            down, up = frozen.in_whole_panels(down, up)
        return run(frozen.KernelProduct, self._activation(x), weight, scales, bias, down, up)

    def gelu(self, x: Tensor) -> Tensor:
        return run(functions.Gelu, self._activation(x)) if fit(x.shape[-1]) else super().gelu(x)

    def self_attention(self, qkv: Tensor, heads: int, lengths: Tensor | None) -> Tensor:
        if qkv.shape[-1] % (3 * heads * PANEL):
            return super().self_attention(qkv, heads, lengths)
        if lengths is not None:
            if lengths.shape != qkv.shape[:1]:
                raise ValueError(f"There are {len(lengths)} lengths for {len(qkv)} sequences")
            lengths = lengths.long().clamp(1, qkv.shape[1])
        describe = partial(Heads.plain, heads)
        return run(functions.Attention, describe, self._activation(qkv), None, None, lengths)

    def cross_attention(self, q: Tensor, kv: Tensor, heads: int, lengths: Tensor) -> Tensor:
        """Padded to one length, the two sides pass for one sequence that attends to itself."""
        if q.shape[-1] % (heads * PANEL):
            return super().cross_attention(q, kv, heads, lengths)
        length = max(q.shape[1], kv.shape[1])
        qkv = torch.cat([F.pad(x, (0, 0, 0, length - x.shape[1])) for x in (q, kv)], 2)
        return self.self_attention(qkv, heads, lengths)[:, : q.shape[1]]

    def head(self, weight: Tensor, vocab_size: int) -> Head:
        if not fit(*weight.shape):
            return super().head(weight, vocab_size)
        if not (in_fp32(weight) or (multiplies_fast(self.dtype) and not weight.requires_grad)):
            return super().head(weight, vocab_size)
        return _KernelHead(weight, vocab_size, self.dtype)

    def sampled_cross_entropy(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, sampled: Sampled
    ) -> Tensor:
        if not (fit(weight.shape[1], sampled.candidates.shape[1]) and in_fp32(weight)):
            return super().sampled_cross_entropy(hidden, weight, targets, sampled)
        ids = torch.cat((sampled.candidates, targets), 1).long()
        if hidden.shape != (*targets.shape, weight.shape[1]) or sampled.offsets.shape != ids.shape:
            raise ValueError("The hidden states, the targets and the offsets differ in shape")
        _check_range(sampled.candidates, len(weight))
        _check_range(targets.masked_fill(targets == IGNORED, 0), len(weight))
        offsets = sampled.offsets.float().contiguous()
        return run(functions.SampledCrossEntropy, self._activation(hidden), weight, ids, offsets)

    def _activation(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous()


def _check_range(ids: Tensor, size: int) -> None:
    if ids.is_floating_point():
        raise TypeError(f"Tokens must be integers, not {ids.dtype}")
    if ids.numel():
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= size:
            raise IndexError(f"Token {low if low < 0 else high} is out of range for {size} tokens")


class _KernelHead(Head):
    def __init__(self, weight: Tensor, vocab_size: int, dtype: torch.dtype) -> None:
        self.weight, self.vocab_size, self.dtype = weight, vocab_size, dtype
        self._to_logits = self._multiplier(weight.T)

    def _multiplier(self, matrix: Tensor) -> Callable[[Tensor], Tensor]:
        if in_fp32(matrix):
            return multiplier(matrix, self.dtype)
        return partial(frozen.multiply, matrix=matrix)

    @cached_property
    def _from_logits(self) -> Callable[[Tensor], Tensor]:
        return self._multiplier(self.weight)

    def score(self, hidden: Tensor, targets: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
        _check_range(targets.masked_fill(targets == IGNORED, 0), self.vocab_size)
        logits = self._to_logits(hidden)
        losses = torch.empty(len(hidden))
        # The kernel leaves the logits' gradient in their place.
        call("cross_entropy", self.dtype, losses, logits, targets, *logits.shape, self.vocab_size)
        return losses, logits

    def input_gradient(self, errors: Tensor) -> Tensor:
        return self._from_logits(errors)

    def weight_gradient(self, errors: Tensor, hidden: Tensor, total: Tensor | None) -> Tensor:
        return weight_gradient(errors, hidden, total)

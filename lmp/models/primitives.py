"""The operations that all models share, in plain torch. They define what the kernels do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.models import head


def within(lengths: Tensor, room: int) -> Tensor:
    """Which of the `room` positions of each row are not padding."""
    return torch.arange(room, device=lengths.device) < lengths[:, None]


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """From [rows, tokens, features] to `parts` tensors of [rows, heads, tokens, head width]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def attend(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    """Queries see the first `lengths[row]` keys, or without lengths the keys up to their own."""
    mask = None if lengths is None else within(lengths, k.shape[2])[:, None, None]
    causal = lengths is None and q.shape[2] > 1
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


class Primitives:
    def embed(self, ids: Tensor, table: Tensor, dropout: float) -> Tensor:
        return F.dropout(F.embedding(ids, table), dropout)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def join(self, hidden: Tensor, branch: Tensor, dropout: float) -> Tensor:
        """End a residual branch."""
        return hidden + F.dropout(branch, dropout)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def self_attention(self, qkv: Tensor, heads: int, lengths: Tensor | None) -> Tensor:
        q, k, v = split_heads(qkv, 3, heads)
        return attend(q, k, v, lengths)

    def cross_entropy(
        self, hidden: Tensor, table: Tensor, targets: Tensor, vocab_size: int
    ) -> Tensor:
        return head.cross_entropy(hidden, table, targets, vocab_size)

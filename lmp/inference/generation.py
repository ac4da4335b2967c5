"""Extending a batch of texts with a key-value cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmp.data.tokenizers import Tokenizer
from lmp.inference.continuation import Continuation
from lmp.inference.sampling import Sampler
from lmp.models.transformer import Transformer


def window_start(length: int, context: int) -> int:
    """The first token that the model sees of a text this long.

    The window slides by a quarter at a time, since each move costs reading it all again.
    """
    hop = max(1, context // 4)
    return max(0, -((context - length) // hop)) * hop


@torch.no_grad()
def extend(
    model: Transformer, tokenizer: Tokenizer, rows: Sequence[Continuation], sampler: Sampler
) -> None:
    """Add tokens to every row until it has no room left."""
    context, device = model.shape.context, model.embedding.device
    penalty = torch.zeros(model.vocab_size, device=device)
    penalty[tokenizer.suppressed_ids] = -torch.inf
    while rows := [row for row in rows if row.room]:
        starts = [window_start(len(row.history), context) for row in rows]
        logits, state = _read(model, rows, starts)
        while True:
            tokens = sampler(logits + penalty, [row.draw for row in rows])
            for row, token in zip(rows, tokens, strict=True):
                row.add(token)
            live = [index for index, row in enumerate(rows) if row.room]
            # The longest row fills the cache just as its window has to move.
            if not live or state.length == state.capacity:
                break
            if len(live) < len(rows):
                state.reorder(torch.tensor(live))
                rows = [rows[index] for index in live]
            logits = model.step(torch.tensor([[tokens[i]] for i in live], device=device), state)


def _read(
    model: Transformer, rows: Sequence[Continuation], starts: Sequence[int]
) -> tuple[Tensor, Any]:
    """Fill a new cache with each row's window, padded on the left."""
    windows = [row.history[start:] for row, start in zip(rows, starts, strict=True)]
    longest = max(map(len, windows))
    padding = [longest - len(window) for window in windows]
    ids = [[0] * blank + window for blank, window in zip(padding, windows, strict=True)]
    capacity = min(model.shape.context, longest + max(row.room for row in rows))
    state = model.start(torch.tensor(padding), capacity)
    return model.step(torch.tensor(ids, device=model.embedding.device), state), state

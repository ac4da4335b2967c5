"""The loss of a model on a stream of ids."""

from itertools import islice

import numpy as np
import torch

from lmp.inference import windows
from lmp.models.base import IGNORED
from lmp.models.transformer import Transformer
from lmp.terminal import progress

BATCH_TOKENS = 4096


@torch.no_grad()
def total_loss(
    model: Transformer, ids: np.ndarray, stride: int, unscored: int | None
) -> tuple[float, int]:
    """The summed loss of every id but the first and `unscored`, and how many those are."""
    context, device = model.shape.context, model.embedding.device
    remaining = windows.covering(ids, context, stride)
    total, tokens = 0.0, 0
    with progress("Scoring", len(ids)) as report:
        while batch := list(islice(remaining, max(1, BATCH_TOKENS // context))):
            length = max(window.end - window.start for window in batch)
            inputs, targets = map(torch.from_numpy, windows.pack(batch, length, unscored))
            total += model.loss(model(inputs.to(device)), targets.to(device)).item()
            tokens += int((targets != IGNORED).sum())
            report(batch[-1].end, f"loss {total / max(1, tokens):.3f}")
    return total, tokens

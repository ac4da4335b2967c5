"""The loss of a model on a stream of ids."""

from itertools import islice, pairwise

import numpy as np
import torch

from lmp.inference import windows
from lmp.inference.windows import Window
from lmp.models.base import IGNORED
from lmp.models.network import LanguageModel
from lmp.models.recurrent import RecurrentModel
from lmp.terminal import progress

BATCH_TOKENS = 4096
_CARRIED_ROWS = 64


@torch.no_grad()
def total_loss(
    model: LanguageModel, ids: np.ndarray, stride: int, unscored: int | None
) -> tuple[float, int]:
    """The summed loss of every id but the first and `unscored`, and how many those are."""
    context, device = model.context, model.device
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


@torch.no_grad()
def carried_loss(model: RecurrentModel, ids: np.ndarray, unscored: int | None) -> tuple[float, int]:
    """The same, with the state carried from the start of each document to its end."""
    edges = np.unique([0, *np.flatnonzero(ids == ids[0]), len(ids) - 1])
    # Documents of like lengths are read side by side.
    documents = sorted(pairwise(edges.tolist()), key=lambda edge: edge[0] - edge[1])
    total, tokens = 0.0, 0
    with progress("Scoring", len(ids)) as report:
        for first in range(0, len(documents), _CARRIED_ROWS):
            unread = documents[first : first + _CARRIED_ROWS]
            memory = model.start(torch.zeros(len(unread), dtype=torch.long), capacity=len(ids))
            while unread:
                length = min(BATCH_TOKENS // len(unread), unread[0][1] - unread[0][0])
                ends = [min(end, start + length) for start, end in unread]
                batch = [
                    Window(ids, start, end, end - start)
                    for (start, _), end in zip(unread, ends, strict=True)
                ]
                inputs, targets = (
                    torch.from_numpy(x).to(model.device)
                    for x in windows.pack(batch, length, unscored)
                )
                total += model.loss(model.read(inputs, memory), targets).item()
                tokens += int((targets != IGNORED).sum())
                unread = [(start + length, end) for start, end in unread if start + length < end]
                memory.reorder(torch.arange(len(unread)))
                report(tokens, f"loss {total / max(1, tokens):.3f}")
    return total, tokens

"""Extending a batch of texts, by sampling or by beam search, without reading them again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmp.data.tokenizers import Tokenizer
from lmp.inference.beam import Beam
from lmp.inference.continuation import Continuation
from lmp.inference.sampling import Sampler
from lmp.models.network import LanguageModel


def window_start(length: int, context: int) -> int:
    """The first token that the model sees of a text this long.

    The window slides by a quarter at a time, since each move costs reading it all again.
    """
    hop = max(1, context // 4)
    return max(0, -((context - length) // hop)) * hop


@torch.no_grad()
def extend(
    model: LanguageModel, tokenizer: Tokenizer, rows: Sequence[Continuation], sampler: Sampler
) -> None:
    """Add tokens to every row until it has no room left."""
    device = model.device
    penalty = torch.zeros(model.vocab_size, device=device)
    penalty[tokenizer.suppressed_ids] = -torch.inf
    while rows := [row for row in rows if row.room]:
        logits, state = _read(model, [row.history for row in rows], max(row.room for row in rows))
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


@torch.no_grad()
def search(
    model: LanguageModel, tokenizer: Tokenizer, rows: Sequence[Continuation], beam: Beam
) -> None:
    """Give every row the best continuation that the beam finds."""
    if rows := [row for row in rows if row.room]:
        limits = [row.room for row in rows]
        texts = _Texts(model, [row.history for row in rows], max(limits))
        found = beam.search(texts, limits, tokenizer.end_id, tokenizer.suppressed_ids)
        for row, ids in zip(rows, found, strict=True):
            for token in (*ids, tokenizer.end_id):
                if row.room:
                    row.add(token)


class _Texts:
    attention: Tensor | None = None

    def __init__(self, model: LanguageModel, histories: list[list[int]], room: int) -> None:
        self._model, self._histories, self._room = model, histories, room
        self.logits, self._state = _read(model, histories, room)

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        grown = zip(parents.tolist(), tokens.tolist(), strict=True)
        self._histories = [[*self._histories[parent], token] for parent, token in grown]
        if self._state.length == self._state.capacity:
            self.logits, self._state = _read(self._model, self._histories, self._room)
        else:
            self._state.reorder(parents)
            self.logits = self._model.step(tokens[:, None], self._state)


def _read(model: LanguageModel, histories: list[list[int]], room: int) -> tuple[Tensor, Any]:
    """Fill a new state with each text's window, padded on the left, and leave it some `room`."""
    windows = [ids[window_start(len(ids), model.reach) :] for ids in histories]
    longest = max(map(len, windows))
    padding = [longest - len(window) for window in windows]
    ids = [[0] * blank + window for blank, window in zip(padding, windows, strict=True)]
    capacity = min(model.reach, longest + room)
    state = model.start(torch.tensor(padding), capacity)
    return model.step(torch.tensor(ids, device=model.device), state), state

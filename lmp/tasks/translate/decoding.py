"""Translate many texts by beam search."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmp import terminal
from lmp.data.encoder_inputs import Ids
from lmp.data.tokenizers import Tokenizer
from lmp.data.words import Words
from lmp.decoding.beam import Beam
from lmp.kernels.plain import within
from lmp.models.base import Translator
from lmp.tasks.translate import TranslateSettings

# These limit a batch's source tokens times the width of the beam.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 4096, 65536
_EXTRA_TOKENS = 50
_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")


def pad(texts: Sequence[Ids], room: int, end_id: int) -> tuple[Tensor, Tensor]:
    """Return the ids, padded to `room` with the end token, and lengths that count one end token."""
    ids = np.full((len(texts), room), end_id, np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = text
    return torch.from_numpy(ids), torch.tensor([len(text) + 1 for text in texts])


def as_line(tokenizer: Tokenizer, parts: Sequence[Sequence[int]]) -> str:
    return _LINE_BREAKS.sub(" ", " ".join(tokenizer.decode(ids).strip() for ids in parts)).strip()


class _Translations:
    attention: Tensor | None

    def __init__(self, model: Translator, tokenizer: Tokenizer, sources: Sequence[Ids]) -> None:
        ids, lengths = pad(sources, 1 + max(map(len, sources)), tokenizer.source_side.end_id)
        self._model = model
        self._state = model.start(ids.to(model.device), lengths.to(model.device))
        self._read(torch.full((len(sources),), tokenizer.start_id, device=model.device))
        self.logits[:, tokenizer.end_id] = -torch.inf  # No target is empty.

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        self._state.reorder(parents)
        self._read(tokens)

    def _read(self, tokens: Tensor) -> None:
        state = self._state
        self.logits = self._model.step(tokens[:, None], state)
        real = within(state.source_lengths, state.attention.shape[1])
        self.attention = state.attention.where(real, 1)


@torch.no_grad()
def translate(
    model: Translator,
    tokenizer: Tokenizer,
    sources: Sequence[Ids],
    task: TranslateSettings,
    max_tokens: int | None = None,
) -> list[list[list[int]]]:
    """Return for each source the translations of its parts. Only a long source has several."""
    beam = Beam(task.beam, task.length_penalty, task.coverage_penalty)
    parts = _parts(sources, task.split_length, tokenizer.source_side)
    order = sorted(range(len(parts)), key=lambda number: -len(parts[number][1]))
    budget = _CPU_TOKENS if model.device.type == "cpu" else _ACCELERATOR_TOKENS
    found: dict[int, list[int]] = {}
    with terminal.progress("Translating", len(order)) as report:
        while (done := len(found)) < len(order):
            size = max(1, budget // (beam.width * (len(parts[order[done]][1]) + 1)))
            batch = [parts[number][1] for number in order[done : done + size]]
            limits = [max_tokens or len(ids) + max(_EXTRA_TOKENS, len(ids)) for ids in batch]
            texts = _Translations(model, tokenizer, batch)
            results = beam.search(texts, limits, tokenizer.end_id, tokenizer.suppressed_ids)
            found |= zip(order[done:], results, strict=False)
            report(len(found), f"{len(found) / len(order):.0%}")
    translations: list[list[list[int]]] = [[] for _ in sources]
    for number, (owner, _) in enumerate(parts):
        translations[owner].append(found[number])
    return translations


def _parts(sources: Sequence[Ids], limit: int, tokenizer: Tokenizer) -> list[tuple[int, Ids]]:
    """Split long sources, and return each part with the index of its source.

    A model translates badly beyond the lengths that it was trained on. So a source of more than
    `limit` tokens is split into sentences, and a sentence of over twice that is split at words.
    """
    words = Words(tokenizer) if any(len(ids) > limit for ids in sources) else None
    parts: list[tuple[int, Ids]] = []
    for owner, source in enumerate(map(np.asarray, sources)):
        if words is None or len(source) <= limit:
            parts += [(owner, source)] if len(source) else []
            continue
        for ids in np.split(source, words.cuts(source, sentences=True)):
            while len(ids) > 2 * limit:
                cuts = words.cuts(ids[: limit + 1], sentences=False)
                part, ids = np.split(ids, cuts[-1:] if len(cuts) else [limit])
                parts.append((owner, words.unspaced(part)))
            parts.append((owner, words.unspaced(ids)))
    return parts

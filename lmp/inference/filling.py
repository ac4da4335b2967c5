"""Filling each [MASK] of a text with an encoder's guess."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lmp.data.rows import Row, frame, special_tokens_of
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.inference.labelling import batches
from lmp.models.encoder import MaskedModel
from lmp.terminal import log

MASK = "[MASK]"


@torch.no_grad()
def guesses(
    model: MaskedModel, tokenizer: Tokenizer, rows: Sequence[Row], count: int
) -> list[list[list[tuple[int, float]]]]:
    """For each position of each row, the `count` likeliest tokens with their probabilities."""
    found: dict[int, list[list[tuple[int, float]]]] = {}
    for numbers, (ids, segments, lengths) in batches(rows, model.device):
        wanted = [rows[number].positions for number in numbers]
        room = max(1, *map(len, wanted))
        positions = torch.tensor([[*own, *[0] * (room - len(own))] for own in wanted])
        shares = model.guess(ids, segments, lengths, positions.to(model.device)).softmax(-1)
        shares[..., list(tokenizer.control_ids)] = -1
        top = shares.topk(min(count, tokenizer.vocab_size - len(tokenizer.control_ids)))
        for number, tokens, values in zip(
            numbers, top.indices.tolist(), top.values.tolist(), strict=True
        ):
            ranked = [list(zip(*pair, strict=True)) for pair in zip(tokens, values, strict=True)]
            found[number] = ranked[: len(rows[number].positions)]
    return [found[number] for number in range(len(rows))]


def fill(
    model: MaskedModel, tokenizer: Tokenizer, prompts: Sequence[str], count: int
) -> list[dict[str, Any]]:
    """All the masks of a prompt are guessed at once, each without the others' guesses."""
    if not any(MASK in prompt for prompt in prompts):
        raise InputError(f'This model fills gaps, so write one, as in "The {MASK} was open."')
    rows = [_row(prompt, tokenizer, model.positions) for prompt in prompts]
    if any(len(row.ids) > model.context for row in rows):
        log.info(f"The model was trained on {model.context} tokens at a time, and this is more.")
    results = []
    for prompt, masks in zip(prompts, guesses(model, tokenizer, rows, count), strict=True):
        text, *rest = prompt.split(MASK)
        for ranked, after in zip(masks, rest, strict=True):
            piece = _spelled(tokenizer, ranked[0][0])
            text = (text.rstrip(" ") + piece if text else piece.lstrip(" ")) + after
        candidates = [
            [
                {"id": i, "text": _spelled(tokenizer, i).strip(" "), "probability": p}
                for i, p in ranked
            ]
            for ranked in masks
        ]
        ids = [ranked[0][0] for ranked in masks]
        results.append({"text": text, "ids": ids, "candidates": candidates})
    return results


def _row(prompt: str, tokenizer: Tokenizer, room: int) -> Row:
    """A piece brings its own space, so a mask stands for the spaces before it too."""
    mask, (*before, last) = special_tokens_of(tokenizer).mask, prompt.split(MASK)
    ids = [token for part in before for token in (*tokenizer.encode(part.rstrip(" ")), mask)]
    row = frame(tokenizer, ids + tokenizer.encode(last))
    if len(row.ids) > room:
        raise InputError(
            f'"{prompt[:40]}..." has {len(row.ids):,} tokens, and the model can read {room}. '
            "Give the sentences around each mask only."
        )
    row.positions = np.flatnonzero(row.ids == mask).tolist()
    return row


def _spelled(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes[token].decode(errors="replace")

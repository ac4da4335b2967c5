"""Fill the masks of prompts with a masked model's likeliest tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmp.data.encoder_inputs import EncoderInput, frame, special_tokens_of
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.models.encoder.heads import MaskedModel
from lmp.tasks.base import BATCH_TOKENS
from lmp.terminal import log

MASK = "[MASK]"


def top_tokens(
    model: MaskedModel, tokenizer: Tokenizer, inputs: Sequence[EncoderInput], count: int
) -> list[list[list[tuple[int, float]]]]:
    """Return for each position of each input the likeliest tokens, with their probabilities."""

    def rank(batch: Sequence[EncoderInput], *arguments: Tensor) -> Iterator[Any]:
        most = max(1, *(len(one.positions) for one in batch))
        at = torch.tensor([[*one.positions, *[0] * (most - len(one.positions))] for one in batch])
        shares = model.mlm_logits(*arguments, at=at.to(model.device)).softmax(-1)  # type: ignore[misc]
        shares[..., list(tokenizer.control_ids)] = -1
        values, tokens = shares.topk(min(count, tokenizer.vocab_size - len(tokenizer.control_ids)))
        for number, one in enumerate(batch):
            ranked = map(zip, tokens[number].tolist(), values[number].tolist())
            yield [*map(list, ranked)][: len(one.positions)]

    return model.map_batches(rank, inputs, BATCH_TOKENS)


def fill_masks(
    model: MaskedModel, tokenizer: Tokenizer, prompts: Sequence[str], count: int
) -> list[dict[str, Any]]:
    """Fill all the masks of each prompt at once, each independently of the others."""
    if not any(MASK in prompt for prompt in prompts):
        raise InputError(f'This model fills gaps, so write one, as in "The {MASK} was open."')
    inputs = [_masked_input(prompt, tokenizer, model.positions) for prompt in prompts]
    if any(len(sequence.ids) > model.context for sequence in inputs):
        log.info(f"The model was trained on {model.context} tokens at a time, and this is more.")
    results = []
    for prompt, masks in zip(prompts, top_tokens(model, tokenizer, inputs, count), strict=True):
        text, *rest = prompt.split(MASK)
        for ranked, after in zip(masks, rest, strict=True):
            filled = _spelled(tokenizer, ranked[0][0])
            text = (text.rstrip(" ") + filled if text else filled.lstrip(" ")) + after
        candidates = [
            [
                {"id": i, "text": _spelled(tokenizer, i).strip(" "), "probability": p}
                for i, p in ranked
            ]
            for ranked in masks
        ]
        ids = [ranked[0][0] for ranked in masks]
        results.append({"prompt": prompt, "text": text, "ids": ids, "candidates": candidates})
    return results


def _masked_input(prompt: str, tokenizer: Tokenizer, room: int) -> EncoderInput:
    """Tokenize a prompt. A token includes its leading space, so a mask replaces that too."""
    mask, (*before, last) = special_tokens_of(tokenizer).mask, prompt.split(MASK)
    ids = [token for part in before for token in (*tokenizer.encode(part.rstrip(" ")), mask)]
    sequence = frame(tokenizer, ids + tokenizer.encode(last))
    if len(sequence.ids) > room:
        raise InputError(
            f'"{prompt[:40]}..." has {len(sequence.ids):,} tokens, and the model can read {room}. '
            "Give the sentences around each mask only."
        )
    sequence.positions = np.flatnonzero(sequence.ids == mask).tolist()
    return sequence


def _spelled(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes[token].decode(errors="replace")

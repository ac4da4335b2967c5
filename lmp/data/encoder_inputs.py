"""An encoder's input: [CLS], one or two segments, and [SEP] after each."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.base import SpecialTokens
from lmp.errors import InputError

Ids = Sequence[int] | np.ndarray


@dataclass(slots=True)
class EncoderInput:
    ids: np.ndarray
    first: int
    """How many of them are in the first segment, with [CLS] and its [SEP]."""
    cut: bool = False
    positions: Sequence[int] | np.ndarray = field(default_factory=tuple)
    """The positions at which something is predicted, or an answer's first and last."""
    targets: Sequence[int] | Sequence[str] | np.ndarray = field(default_factory=tuple)
    """What is to be predicted there."""
    spans: Sequence[tuple[int, int]] = field(default_factory=tuple)
    """The characters that the tokens of the second segment stand for."""


def special_tokens_of(tokenizer: Tokenizer) -> SpecialTokens:
    if tokenizer.special_tokens is None:
        raise InputError("This tokenizer has no [CLS] or [MASK], so an encoder cannot use it.")
    return tokenizer.special_tokens


def frame(tokenizer: Tokenizer, first: Ids, second: Ids | None = None) -> EncoderInput:
    special_tokens = special_tokens_of(tokenizer)
    rest = () if second is None else (second, [special_tokens.sep])
    parts = [special_tokens.cls], first, [special_tokens.sep], *rest
    return EncoderInput(np.concatenate(parts, dtype=np.int64, casting="unsafe"), len(first) + 2)


def pack(rows: Sequence[EncoderInput | None], room: int) -> dict[str, np.ndarray]:
    """Padded to `room` tokens. None gives a row of one token."""
    ids, lengths = np.zeros((len(rows), room), np.int64), np.ones(len(rows), np.int64)
    segments = np.zeros_like(ids)
    for number, row in enumerate(rows):
        if row is not None:
            lengths[number] = length = len(row.ids)
            ids[number, :length], segments[number, row.first : length] = row.ids, 1
    return {"inputs": ids, "segments": segments, "lengths": lengths}


def longest(rows: Sequence[EncoderInput | None]) -> int:
    return max((len(row.ids) for row in rows if row is not None), default=1)

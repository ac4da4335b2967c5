"""Build an encoder's input: [CLS], then one or two segments, each followed by [SEP]."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path

import numpy as np

from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.base import SpecialTokens
from lmp.errors import InputError

Ids = Sequence[int] | np.ndarray


@dataclass(slots=True)
class EncoderInput:
    ids: np.ndarray
    first: int
    """This many ids belong to the first segment, counting [CLS] and its [SEP]."""
    cut: bool = False
    positions: Sequence[int] | np.ndarray = field(default_factory=tuple)
    """The model predicts at these positions. For a span, they are the answer's first and last."""
    targets: Sequence[int] | Sequence[str] | np.ndarray = field(default_factory=tuple)
    """These are the targets to predict at `positions`."""
    spans: Sequence[tuple[int, int]] = field(default_factory=tuple)
    """These are the character offsets of each token of the second segment."""


def special_tokens_of(tokenizer: Tokenizer) -> SpecialTokens:
    if tokenizer.special_tokens is None:
        raise InputError("This tokenizer has no [CLS] or [MASK], so an encoder cannot use it.")
    return tokenizer.special_tokens


def frame(tokenizer: Tokenizer, first: Ids, second: Ids | None = None) -> EncoderInput:
    special_tokens = special_tokens_of(tokenizer)
    parts: list[Ids] = [[special_tokens.cls], first, [special_tokens.sep]]
    if second is not None:
        parts[-1] = [special_tokens.sep] * tokenizer.separators
    length = sum(map(len, parts))
    parts += [] if second is None else [second, [special_tokens.sep]]
    return EncoderInput(np.concatenate(parts, dtype=np.int64, casting="unsafe"), length)


def control_tokens(tokenizer: Tokenizer, segments: int) -> int:
    """Return how many tokens `frame` adds."""
    return 2 + (segments - 1) * tokenizer.separators


def pack(sequences: Sequence[EncoderInput | None], room: int) -> dict[str, np.ndarray]:
    """Pad the sequences to `room` tokens and stack them. None gives a sequence of one token."""
    ids, lengths = np.zeros((len(sequences), room), np.int64), np.ones(len(sequences), np.int64)
    segments = np.zeros_like(ids)
    for number, one in enumerate(sequences):
        if one is not None:
            lengths[number] = length = len(one.ids)
            ids[number, :length], segments[number, one.first : length] = one.ids, 1
    return {"inputs": ids, "segments": segments, "lengths": lengths}


def longest(sequences: Sequence[EncoderInput | None]) -> int:
    return max((len(one.ids) for one in sequences if one is not None), default=1)


def save(groups: Sequence[Sequence[EncoderInput]], path: Path) -> None:
    """Write groups of sequences, without their targets."""
    found = list(chain.from_iterable(groups))
    np.savez(
        path,
        groups=[len(group) for group in groups],
        facts=[(x.first, x.cut, len(x.ids), len(x.positions), len(x.spans)) for x in found],
        ids=np.concatenate([one.ids for one in found], dtype=np.int32),
        positions=np.fromiter(chain.from_iterable(one.positions for one in found), np.int32),
        spans=np.fromiter(chain.from_iterable(one.spans for one in found), (np.int32, 2)),
    )


def load(path: Path) -> list[list[EncoderInput]]:
    with np.load(path) as stored:
        firsts, cuts, *lengths = stored["facts"].T.tolist()
        arrays = stored["ids"], stored["positions"].tolist(), stored["spans"]
        parts = [
            [array[start:end] for start, end in pairwise(accumulate(own, initial=0))]
            for array, own in zip(arrays, lengths, strict=True)
        ]
        found = (
            EncoderInput(ids, first, bool(cut), positions, (), spans)
            for first, cut, ids, positions, spans in zip(firsts, cuts, *parts, strict=True)
        )
        return [list(islice(found, size)) for size in stored["groups"].tolist()]

"""Tell which conversations are copies or branches of one another, by how they open.

Those with the same first exchange belong together, since its reply is scored. A greeting that
many conversations share says nothing about them, so there the next exchange decides.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from lmp.data.chat_template import Conversation
from lmp.data.holdout import key_of
from lmp.storage import digest
from lmp.tasks.chat.sequences import exchange_starts

_COMPARED_EXCHANGES = 4
# An opening is a greeting if more than three different conversations have it, and it is short or
# they are too many to hold out together.
_MOST_BRANCHES, _GREETING_CHARACTERS, _GREETING_SHARE = 3, 100, 0.05
_OPENING = np.dtype(
    [
        ("exact", np.int64),  # a hash of the first exchange, letter for letter
        ("whole", np.int64),  # the key of the conversation
        ("keys", np.int64, _COMPARED_EXCHANGES),  # of its first exchange, its first two, ...
        ("is_short", bool, _COMPARED_EXCHANGES),
    ]
)


def openings_of(conversations: Iterable[Conversation]) -> np.ndarray:
    return np.fromiter(map(_opening, conversations), _OPENING)


def _opening(conversation: Conversation) -> tuple[int, int, list[int], list[bool]]:
    first, *later = exchange_starts(conversation)
    ends = [*later, *[len(conversation)] * _COMPARED_EXCHANGES][:_COMPARED_EXCHANGES]
    texts = [turn.content for turn in conversation]
    keys = {end: key_of(*texts[:end]) for end in {*ends, len(texts)}}
    is_short = [sum(map(len, texts[first:end])) < _GREETING_CHARACTERS for end in ends]
    exact = int(digest([turn[:2] for turn in conversation[: ends[0]]])[:15], 16)
    return exact, keys[len(texts)], [keys[end] for end in ends], is_short


def opening_keys(sets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the key of each conversation in each set: that of its opening past any greeting."""
    openings = np.concatenate(sets)
    _, distinct = np.unique(openings["whole"], return_index=True)
    chosen = openings["whole"]
    for depth in reversed(range(_COMPARED_EXCHANGES)):
        keys = openings["keys"][:, depth]
        known, counts = np.unique(keys[distinct], return_counts=True)
        sharing = counts[known.searchsorted(keys).clip(max=len(known) - 1)]
        is_usual = openings["is_short"][:, depth] | (sharing > _GREETING_SHARE * len(distinct))
        chosen = np.where(is_usual & (sharing > _MOST_BRANCHES), chosen, keys)
    return np.split(chosen, np.cumsum([len(one) for one in sets[:-1]], dtype=int))


def groups_of(openings: np.ndarray) -> np.ndarray:
    """Return a number that the conversations share which are held out together."""
    (keys,) = opening_keys([openings])
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    # Without greetings these are the groups of `data.keep_apart=false`, so that scores compare.
    return np.where(keys == openings["keys"][:, 0], openings["exact"][firsts[inverse]], keys)

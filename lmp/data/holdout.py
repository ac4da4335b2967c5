"""Divide examples, such as pairs or conversations, between training and validation.

Each example has a key, which its copies share. No key is ever on both sides.
"""

import hashlib
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lmp.data.order import picked
from lmp.errors import InputError

# A score is stable with this many examples.
_MOST_HELD_OUT = 2000


class Division(NamedTuple):
    """These are the numbers of the examples to train on and to validate on."""

    train: np.ndarray
    valid: np.ndarray
    remarks: list[str]


def key_of(*texts: str) -> int:
    """Return a hash of the texts that ignores case, white space and how accents are stored."""
    words = "\0".join(" ".join(text.split()) for text in texts)
    plain = unicodedata.normalize("NFC", words).casefold().encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(plain, digest_size=7).digest())


def numbered(groups: Iterable[Hashable]) -> np.ndarray:
    """Number the distinct values in the order of their first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups])


def hold_out(
    groups: np.ndarray, keys: np.ndarray | None, share: float, label: str, noun: str
) -> Division:
    """Hold out a `share` of the groups, each as a whole. Without `keys`, copies go unnoticed.

    An example that is held out is scored once, however often it repeats.
    """
    distinct = np.unique(groups)
    if len(distinct) < 2:
        raise InputError(
            f"{label} has only one {noun}, apart from any copies, so none can be held out for "
            "validation. Give more, or --valid."
        )
    count = min(_MOST_HELD_OUT, max(1, round(share * len(distinct))))
    is_held = np.isin(groups, distinct[picked(len(distinct), count)])
    train, valid = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if keys is None:
        return Division(train, valid, [])
    held_keys, firsts = np.unique(keys[valid], return_index=True)
    train = train[~np.isin(keys[train], held_keys)]
    return _checked(train, np.sort(valid[firsts]), len(groups), label)


def without_copies(keys: np.ndarray, valid_keys: Sequence[np.ndarray], label: str) -> Division:
    """Train on the examples that are in none of the validation sets that were given."""
    train = np.flatnonzero(~np.isin(keys, np.concatenate(valid_keys)))
    return _checked(train, train[:0], len(keys), label)


def _checked(train: np.ndarray, valid: np.ndarray, total: int, label: str) -> Division:
    if not len(train):
        raise nothing_left(label)
    copies = total - len(train) - len(valid)
    remark = f"Left out {copies:,} of the {total:,} examples in {label}, as copies of validation"
    return Division(train, valid, [f"{remark} examples."] if copies else [])


def nothing_left(label: str) -> InputError:
    return InputError(
        f"Nothing is left to train on, since {label} only repeats the validation text. "
        "Give different texts as DATA and --valid, or remove the copies. To score what is trained "
        "on, --set data.keep_apart=false."
    )

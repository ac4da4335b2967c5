"""Find where words and sentences begin in a sequence of ids, from the tokens alone."""

import unicodedata

import numpy as np

from lmp.data.tokenizers import Tokenizer

# These ranges cover Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese.
_UNSPACED = (
    (0xE00, 0x109F),
    (0x1780, 0x17FF),
    (0x2E80, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x3FFFF),
)
_FULL_STOPS = tuple(".!?。！？।؟…")
_CLOSERS = "\"')]»”’」』_* \t\n"


class Words:
    """A word is a run of letters and digits. In a script without spaces, each token is one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.is_text = np.ones(tokenizer.vocab_size, bool)
        self.is_text[list(tokenizer.control_ids)] = False
        self.text_ids = np.flatnonzero(self.is_text)
        self._continues, self._opens, self._closes, self._stops = np.array(
            [_traits(utf8) for utf8 in tokenizer.token_bytes]
        ).T

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        starts = np.ones(len(ids), bool)
        later = ids[1:]
        starts[1:] = ~(self._continues[later] | self._opens[later] & self._closes[ids[:-1]])
        return starts

    def cuts(self, ids: np.ndarray, sentences: bool) -> np.ndarray:
        """Return the positions after 0 at which a word begins or, with `sentences`, a sentence."""
        starts = self.word_starts(ids)[1:]
        if sentences:
            starts &= self._stops[ids[:-1]] & ~self._stops[ids[1:]]
        return 1 + np.flatnonzero(starts)

    def unspaced(self, ids: np.ndarray) -> np.ndarray:
        """Return `ids` without leading white space, as the text would be encoded on its own."""
        vocab = self._tokenizer.token_bytes
        solid = next((n for n, token in enumerate(ids) if vocab[token].strip()), 0)
        ids = ids[solid:]
        if not vocab[ids[0]][:1].isspace():
            return ids
        end = next(iter(self.cuts(ids, sentences=False)), len(ids))
        word = b"".join(vocab[token] for token in ids[:end]).decode(errors="ignore").lstrip()
        return (
            np.concatenate((self._tokenizer.encode(word), ids[end:])).astype(ids.dtype)
            if word
            else ids
        )


def _traits(utf8: bytes) -> tuple[bool, bool, bool, bool]:
    """Return whether a token continues the last, starts or ends in a letter, or ends a sentence."""
    try:
        text = utf8.decode()
    except UnicodeDecodeError:
        # The token is part of a character. Scripts with two-byte characters all have spaces.
        return utf8[0] & 0xC0 == 0x80, utf8[0] & 0xE0 == 0xC0, True, False
    if not text:
        return False, False, False, False
    is_accent = unicodedata.category(text[0])[0] == "M"
    stops = text.rstrip(_CLOSERS).endswith(_FULL_STOPS)
    return is_accent, _is_letter(text[0]), _is_letter(text[-1]), stops


def is_unspaced(character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in _UNSPACED)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced(character)

"""Where words and sentences begin in a row of ids, judged by the pieces alone."""

import unicodedata

import numpy as np

from lmp.data.tokenizers import Tokenizer

# Thai, Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese.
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
    """A word is a run of letters and digits. In a script without spaces, each piece is one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.is_text = np.ones(tokenizer.vocab_size, bool)
        self.is_text[list(tokenizer.control_ids)] = False
        self.text_ids = np.flatnonzero(self.is_text)
        self._continues, self._opens, self._closes, self._stops = np.array(
            [_traits(piece) for piece in tokenizer.token_bytes]
        ).T

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        starts = np.ones(len(ids), bool)
        later = ids[1:]
        starts[1:] = ~(self._continues[later] | self._opens[later] & self._closes[ids[:-1]])
        return starts

    def cuts(self, ids: np.ndarray, sentences: bool) -> np.ndarray:
        """The positions after the first at which a sentence begins, or else a word."""
        starts = self.word_starts(ids)[1:]
        if sentences:
            starts &= self._stops[ids[:-1]] & ~self._stops[ids[1:]]
        return 1 + np.flatnonzero(starts)

    def unspaced(self, ids: np.ndarray) -> np.ndarray:
        """Without white space at the start, as a text of its own would be encoded."""
        pieces = self._tokenizer.token_bytes
        solid = next((n for n, token in enumerate(ids) if pieces[token].strip()), 0)
        ids = ids[solid:]
        if not pieces[ids[0]][:1].isspace():
            return ids
        end = next(iter(self.cuts(ids, sentences=False)), len(ids))
        word = b"".join(pieces[token] for token in ids[:end]).decode(errors="ignore").lstrip()
        return (
            np.concatenate((self._tokenizer.encode(word), ids[end:])).astype(ids.dtype)
            if word
            else ids
        )


def _traits(piece: bytes) -> tuple[bool, bool, bool, bool]:
    """Whether it belongs to the piece before, has a letter first, has one last, ends a sentence."""
    try:
        text = piece.decode()
    except UnicodeDecodeError:
        # Part of a character. The scripts whose characters take two bytes all have spaces.
        return piece[0] & 0xC0 == 0x80, piece[0] & 0xE0 == 0xC0, True, False
    if not text:
        return False, False, False, False
    is_accent = unicodedata.category(text[0])[0] == "M"
    stops = text.rstrip(_CLOSERS).endswith(_FULL_STOPS)
    return is_accent, _is_letter(text[0]), _is_letter(text[-1]), stops


def is_unspaced(character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in _UNSPACED)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced(character)

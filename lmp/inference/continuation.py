"""One text as it grows token by token: whole characters only, and nothing past a stop string."""

import codecs
from collections.abc import Callable, Sequence
from random import Random

from lmp.data.tokenizers import Tokenizer


class Continuation:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: str,
        max_tokens: int,
        stops: Sequence[str],
        seed: int,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.history = tokenizer.encode_prompt(prompt)
        self.draw = Random(seed)
        self.room = max_tokens
        self.text = ""
        self._tokenizer, self._stops, self._on_text = tokenizer, stops, on_text
        self._prompt_length = len(self.history)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._starts: list[int] = []  # where in the text each new token begins
        self._shown = 0

    @property
    def ids(self) -> list[int]:
        return self.history[self._prompt_length :]

    def add(self, token: int) -> None:
        if token == self._tokenizer.end_id:
            self.room, piece = 0, b""
        else:
            self.room -= 1
            self.history.append(token)
            self._starts.append(len(self.text))
            piece = self._tokenizer.token_bytes[token]
        self.text += self._decoder.decode(piece, final=not self.room)
        if self._stops:
            self._cut_at_stop()
        settled = len(self.text) - (self._possible_stop() if self.room else 0)
        if self._on_text and settled > self._shown:
            self._on_text(self.text[self._shown : settled])
        self._shown = settled

    def _cut_at_stop(self) -> None:
        places = [self.text.find(stop, self._shown) for stop in self._stops]
        if max(places) >= 0:
            end = min(place for place in places if place >= 0)
            self.room, self.text = 0, self.text[:end]
            del self.history[self._prompt_length + sum(start < end for start in self._starts) :]

    def _possible_stop(self) -> int:
        """How many characters at the end could be the beginning of a stop string."""
        beginnings = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
        return max(map(len, filter(self.text.endswith, beginnings)), default=0)

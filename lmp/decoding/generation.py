"""Continue a batch of texts with a causal model, by sampling or by beam search."""

import codecs
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from lmp.data.tokenizers import Tokenizer
from lmp.decoding.beam import Beam
from lmp.errors import InputError
from lmp.models.base import LanguageModel

# Below this, dividing by the temperature would overflow, and the result is greedy anyway.
_MIN_TEMPERATURE = 1e-6
_LONG_PROMPT = 2048


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    def __call__(self, logits: Tensor, draws: Sequence[Random]) -> list[int]:
        """Sample a token for each sequence.

        Each sequence has its own random generator, so the rest of the batch cannot affect it.
        """
        if self.temperature < _MIN_TEMPERATURE or self.top_k == 1:
            return logits.argmax(-1).tolist()
        mass = self.probabilities(logits.cpu()).cumsum(-1)
        # Each draw is in (0, 1], so the first token to reach it never has a probability of 0.
        shares = mass.new_tensor([[1 - draw.random()] for draw in draws])
        return torch.searchsorted(mass, shares * mass[:, -1:]).flatten().tolist()

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the probabilities after top-k and then top-p filtering, not renormalised."""
        probabilities = (logits.double() / self.temperature).softmax(-1)
        if self.top_k is None and self.top_p == 1:
            return probabilities
        ranked, order = probabilities.topk(min(self.top_k or 2**31, logits.shape[-1]))
        mass = ranked.cumsum(-1)
        ranked *= mass - ranked < self.top_p * mass[:, -1:]
        return torch.zeros_like(probabilities).scatter_(-1, order, ranked)


class Continuation:
    """This text grows token by token, in whole characters and never past a stop string.

    Its prompt is a text, or the ids of a conversation that ends where a reply begins.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: str | list[int],
        max_tokens: int,
        stops: Sequence[str],
        seed: int,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.history = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else [*prompt]
        # Some tokenizers put a space before a reply, which is no part of its text.
        self._space = b" " * (tokenizer.adds_space and not isinstance(prompt, str))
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
        if token in self._tokenizer.end_ids:
            self.room, data = 0, b""
        else:
            self.room -= 1
            self.history.append(token)
            self._starts.append(len(self.text))
            data, self._space = self._tokenizer.token_bytes[token].removeprefix(self._space), b""
        self.text += self._decoder.decode(data, final=not self.room)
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
        """Return how many characters at the end could be the beginning of a stop string."""
        beginnings = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
        return max(map(len, filter(self.text.endswith, beginnings)), default=0)


def window_start(length: int, context: int) -> int:
    """Return the index of the first token that the model sees in a text of this length.

    The window slides by a quarter of the context at a time, since each move means reading the whole
    window again.
    """
    hop = max(1, context // 4)
    return max(0, -((context - length) // hop)) * hop


@torch.no_grad()
def extend(
    model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[Continuation], sampler: Sampler
) -> None:
    """Sample tokens for every text until it ends or reaches its limit."""
    for batch in _by_length(model, texts):
        _extend(model, tokenizer, batch, sampler)


def _by_length(model: LanguageModel, texts: Sequence[Continuation]) -> list[list[Continuation]]:
    """Give each very long text a batch of its own, so that the others are not padded to it."""
    long = [text for text in texts if min(len(text.history), model.max_seq_len) > _LONG_PROMPT]
    return [[text for text in texts if text not in long], *([text] for text in long)]


def _extend(
    model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[Continuation], sampler: Sampler
) -> None:
    device = model.device
    penalty = torch.zeros(model.vocab_size, device=device)
    penalty[tokenizer.suppressed_ids] = -torch.inf
    while texts := [text for text in texts if text.room]:
        logits, state = _prefill(model, [t.history for t in texts], max(t.room for t in texts))
        while True:
            tokens = sampler(logits + penalty, [text.draw for text in texts])
            for text, token in zip(texts, tokens, strict=True):
                text.add(token)
            live = [index for index, text in enumerate(texts) if text.room]
            # The longest sequence fills the cache just as its window has to move.
            if not live or state.length == state.capacity:
                break
            if len(live) < len(texts):
                state.reorder(torch.tensor(live))
                texts = [texts[index] for index in live]
            logits = model.step(torch.tensor([[tokens[i]] for i in live], device=device), state)


@torch.no_grad()
def search(
    model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[Continuation], beam: Beam
) -> None:
    """Append to every text the best continuation that beam search finds."""
    for batch in filter(None, _by_length(model, [text for text in texts if text.room])):
        limits = [text.room for text in batch]
        hypotheses = _Texts(model, [text.history for text in batch], max(limits))
        found = beam.search(hypotheses, limits, tokenizer.end_ids, tokenizer.suppressed_ids)
        for text, ids in zip(batch, found, strict=True):
            for token in (*ids, tokenizer.end_id):
                if text.room:
                    text.add(token)


class _Texts:
    attention: Tensor | None = None

    def __init__(self, model: LanguageModel, histories: list[list[int]], room: int) -> None:
        self._model, self._histories, self._room = model, histories, room
        self.logits, self._state = _prefill(model, histories, room)

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        grown = zip(parents.tolist(), tokens.tolist(), strict=True)
        self._histories = [[*self._histories[parent], token] for parent, token in grown]
        if self._state.length == self._state.capacity:
            self.logits, self._state = _prefill(self._model, self._histories, self._room)
        else:
            self._state.reorder(parents)
            self.logits = self._model.step(tokens[:, None], self._state)


def _prefill(model: LanguageModel, histories: list[list[int]], room: int) -> tuple[Tensor, Any]:
    """Prefill a new decoding state with each text's window, padded on the left.

    Return the next logits and the state, which has space for up to `room` more tokens.
    """
    windows = [ids[window_start(len(ids), model.max_seq_len) :] for ids in histories]
    longest = max(map(len, windows))
    padding = [longest - len(window) for window in windows]
    ids = [[0] * blank + window for blank, window in zip(padding, windows, strict=True)]
    capacity = min(model.max_seq_len, longest + room)
    state = model.start(torch.tensor(padding), capacity)
    return model.step(torch.tensor(ids, device=model.device), state), state

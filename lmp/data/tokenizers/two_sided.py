"""Give each side of a translation its own vocabulary. `encode` and `decode` use the target's."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Self

from lmp.data.tokenizers import KINDS
from lmp.data.tokenizers.base import BatchEncoder, Tokenizer
from lmp.settings import TokenizerSettings

_SIDES = ("source", "target")


class TwoSidedTokenizer(Tokenizer):
    filename = "sides.json"

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        kind: type[Tokenizer] = resolve_name(KINDS[settings.kind])
        one_side, stored = settings.model_copy(update={"separate": False}), json.loads(model)
        self._source, self._target = (kind(one_side, b64decode(stored[side])) for side in _SIDES)
        # A model's two embeddings have the same size, so the smaller vocabulary gets unused ids.
        unused = max(0, self._source.vocab_size - self._target.vocab_size)
        self.token_bytes = self._target.token_bytes + [b""] * unused
        spare = range(self._target.vocab_size, self.vocab_size)
        self.control_ids = [*self._target.control_ids, *spare]

    @classmethod
    def of(cls, source: Tokenizer, target: Tokenizer) -> Self:
        models = (b64encode(side.model).decode() for side in (source, target))
        settings = target.settings.model_copy(update={"separate": True})
        return cls(settings, json.dumps(dict(zip(_SIDES, models, strict=True))).encode())

    @property
    def source_side(self) -> Tokenizer:
        return self._source

    def _encode(self, text: str) -> list[int]:
        return self._target._encode(text)

    def _batch_encoder(self) -> BatchEncoder:
        return self._target._batch_encoder()

    def decode(self, ids: Iterable[int]) -> str:
        return self._target.decode(token for token in ids if token < self._target.vocab_size)

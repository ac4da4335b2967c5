"""Run a published model's own tokenizer with the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
import tokenizers

from lmp.data.tokenizers.base import BatchEncoder, Encoded, SpecialTokens, Tokenizer
from lmp.settings import TokenizerSettings

SPACE = "\u2581"
BYTE_NAME = re.compile("<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_PREPEND_THEN_REPLACE = [
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
]


def stages(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the steps of one stage of a `tokenizer.json`, which may be a sequence of them."""
    if stage and stage["type"] == "Sequence":
        parts = next((value for value in stage.values() if isinstance(value, list)), [])
        return [step for part in parts for step in stages(part)]
    return [stage] if stage else []


class ImportedTokenizer(Tokenizer):
    filename = "imported.json"

    def __init__(self, settings: TokenizerSettings, model: bytes) -> None:
        super().__init__(settings, model)
        stored = json.loads(model)
        self.start_id, self.end_id = stored["start_id"], stored["end_id"]
        self.other_end_ids = stored.get("other_end_ids", ())
        self.special_tokens = SpecialTokens(*stored["marks"]) if "marks" in stored else None
        self.separators = stored.get("separators", 1)
        self.published: dict[str, Any] = stored.get("published", {})
        """These are the model's own configuration files, by name, which an export keeps."""
        self.description: dict[str, Any] = stored["tokenizer"]
        try:
            self._library = tokenizers.Tokenizer.from_str(json.dumps(self.description))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(str(error)) from error
        self._library.encode_special_tokens = True
        self.token_bytes = self._token_bytes(stored["vocab_size"])
        self.control_ids = [token for token, utf8 in enumerate(self.token_bytes) if not utf8]
        self.starts_prompts = self._library.encode("").ids[:1] == [self.start_id]
        self.adds_space = super().decode(self._encode("a")) == " a"

    @classmethod
    def of(
        cls,
        description: dict[str, Any],
        vocab_size: int,
        start_id: int,
        end_id: int,
        special_tokens: SpecialTokens | None = None,
        other_end_ids: Sequence[int] = (),
        **more: Any,
    ) -> Self:
        """Build one from a `tokenizer.json`, for a model with `vocab_size` embeddings."""
        description = description | {"truncation": None, "padding": None}
        if stages(description.get("normalizer")) == _PREPEND_THEN_REPLACE:
            # The older form adds a space even before a space, which a text cut into passages
            # would gain at every cut. transformers replaces it in the same way.
            metaspace = {"replacement": SPACE, "prepend_scheme": "first", "split": False}
            description |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", **metaspace}}
        stored: dict[str, Any] = {"start_id": start_id, "end_id": end_id, "vocab_size": vocab_size}
        stored |= {"marks": special_tokens} if special_tokens else {}
        stored |= {"other_end_ids": other_end_ids} if other_end_ids else {}
        model = json.dumps(stored | more | {"tokenizer": description})
        return cls(TokenizerSettings(kind="imported", vocab_size=vocab_size), model.encode())

    def _token_bytes(self, vocab_size: int) -> list[bytes]:
        """Return the bytes of each id. Control tokens and ids beyond the tokenizer's get none."""
        decoders = stages(self.description.get("decoder"))
        kinds = {decoder["type"] for decoder in decoders}
        # An encoder generates no text, so a lossy vocabulary is good enough for it.
        if not (kinds & {"ByteLevel", "ByteFallback"} or self.special_tokens):
            raise ValueError("it has no tokens for bytes, so it would lose text")
        marks_spaces = bool(kinds & {"Replace", "Metaspace"})
        added = self._library.get_added_tokens_decoder()
        vocab = [b""] * vocab_size
        for name, token in self._library.get_vocab().items():
            if token >= vocab_size:
                raise ValueError(f"it has id {token}, and the model only {vocab_size} embeddings")
            if token in added:
                vocab[token] = b"" if added[token].special else name.encode()
            elif "WordPiece" in kinds:
                vocab[token] = (name[2:] if name[:2] == "##" and name[2:] else f" {name}").encode()
            elif "ByteLevel" in kinds:
                spelled = all(character in _BYTES for character in name)
                vocab[token] = bytes(map(_BYTES.__getitem__, name)) if spelled else name.encode()
            elif byte := BYTE_NAME.fullmatch(name):
                vocab[token] = bytes.fromhex(byte[1])
            else:
                vocab[token] = (name.replace(SPACE, " ") if marks_spaces else name).encode()
        return vocab

    def _encode(self, text: str) -> list[int]:
        return self._library.encode(text, add_special_tokens=False).ids

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        return self.encode(text), self._library.encode(text, add_special_tokens=False).offsets

    def _batch_encoder(self) -> BatchEncoder:
        def encode(texts: list[str]) -> Encoded:
            batch = self._library.encode_batch_fast(texts, add_special_tokens=False)
            ids = np.fromiter(chain.from_iterable(one.ids for one in batch), np.uint32)
            return Encoded(ids, np.cumsum([len(one) for one in batch]))

        return encode

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(ids).removeprefix(" " * self.adds_space)

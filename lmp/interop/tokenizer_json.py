"""Convert an lmp tokenizer to a `tokenizer.json` that gives the same ids."""

from typing import Any

from lmp.data.encoder_inputs import special_tokens_of
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.base import CONTROL, RESERVED, WORD
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.errors import InputError

_REFUSALS = {
    "unigram": "they break ties between equally likely tokens differently from sentencepiece",
    "whitespace": "they would read a word such as </s> as a control token",
}
# Python lowers a sigma that ends a word to its final form; the library looks at one letter only.
_FINAL_SIGMA = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"
_ADDED = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def describe(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.description
    if reason := _REFUSALS.get(kind := tokenizer.settings.kind):
        raise InputError(
            f"A {kind} tokenizer cannot be exported, since other tools would give other ids: "
            f"{reason}. Train with tokenizer.kind bpe (the default) or char."
        )
    names = _names(tokenizer)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": name, "special": True, **_ADDED}
            for token, name in enumerate(CONTROL)
        ],
        "normalizer": _normalizer(tokenizer),
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": WORD},
            "behavior": "Isolated",
            "invert": False,
        },
        "post_processor": _prefixing(names[tokenizer.start_id], tokenizer.start_id),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {name: token for token, name in enumerate(names)},
            "merges": _merges(names[RESERVED:]),
        },
    }


def for_encoder(tokenizer: Tokenizer) -> dict[str, Any]:
    """Describe the tokenizer with [CLS] and [SEP] added, and a [MASK] that absorbs its space."""
    description, special_tokens = describe(tokenizer), special_tokens_of(tokenizer)
    if isinstance(tokenizer, ImportedTokenizer):
        return description
    first, last = CONTROL[special_tokens.cls], CONTROL[special_tokens.sep]
    single = [_special(first, 0), _text("A", 0), _special(last, 0)]
    description["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, _text("B", 1), _special(last, 1)],
        "special_tokens": _defined(first, special_tokens.cls) | _defined(last, special_tokens.sep),
    }
    description["added_tokens"][special_tokens.mask]["lstrip"] = True
    return description


def token_names(description: dict[str, Any]) -> dict[int, str]:
    vocab = description["model"]["vocab"]
    # A unigram model lists its tokens with their scores.
    names = (
        {i: n for n, i in vocab.items()}
        if isinstance(vocab, dict)
        else dict(enumerate(dict(vocab)))
    )
    return names | {token["id"]: token["content"] for token in description["added_tokens"]}


def _names(tokenizer: Tokenizer) -> list[str]:
    # `tokenizers` decodes a run of byte tokens as one, and spoils all of it if one is invalid.
    plain = 128 if tokenizer.settings.kind == "char" else 0
    spelled = [chr(byte) if byte < plain else f"<0x{byte:02X}>" for byte in range(256)]
    return [*CONTROL, *spelled, *(token.decode() for token in tokenizer.token_bytes[RESERVED:])]


def _merges(tokens: list[str]) -> list[list[str]]:
    """Return BPE merges like sentencepiece's: any pair that makes a token, the earliest first."""
    known = set(tokens)
    halves = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
    return [pair for pair in halves if known.issuperset(pair)]


def _normalizer(tokenizer: Tokenizer) -> dict[str, Any] | None:
    steps: list[dict[str, Any]] = [{"type": "NFKC"}] if tokenizer.settings.nfkc else []
    if tokenizer.settings.lowercase:
        sigma = {"type": "Replace", "pattern": {"Regex": _FINAL_SIGMA}, "content": "ς"}
        steps += [sigma, {"type": "Lowercase"}]
    return {"type": "Sequence", "normalizers": steps} if steps else None


def _prefixing(name: str, token: int) -> dict[str, Any]:
    return {
        "type": "TemplateProcessing",
        "single": [_special(name, 0), _text("A", 0)],
        "pair": [_special(name, 0), _text("A", 0), _special(name, 0), _text("B", 0)],
        "special_tokens": _defined(name, token),
    }


def _special(name: str, segment: int) -> dict[str, Any]:
    return {"SpecialToken": {"id": name, "type_id": segment}}


def _text(name: str, segment: int) -> dict[str, Any]:
    return {"Sequence": {"id": name, "type_id": segment}}


def _defined(name: str, token: int) -> dict[str, Any]:
    return {name: {"id": name, "ids": [token], "tokens": [name]}}

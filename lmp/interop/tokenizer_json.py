"""Convert an lmp tokenizer to a `tokenizer.json` that gives the same ids."""

import json
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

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


def describe(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.description
    start = CONTROL[tokenizer.start_id]
    return _built(tokenizer, f"{start} $A", f"{start} $A {start} $B")


def for_encoder(tokenizer: Tokenizer) -> dict[str, Any]:
    """Describe the tokenizer with [CLS] and [SEP] added, and a [MASK] that absorbs its space."""
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.description
    special = special_tokens_of(tokenizer)
    first, last = CONTROL[special.cls], CONTROL[special.sep]
    description = _built(tokenizer, f"{first} $A {last}", f"{first} $A {last} $B:1 {last}:1")
    description["added_tokens"][special.mask]["lstrip"] = True
    return description


def _built(tokenizer: Tokenizer, single: str, pair: str) -> dict[str, Any]:
    """`single` and `pair` are the templates that put control tokens around a text."""
    if reason := _REFUSALS.get(kind := tokenizer.settings.kind):
        raise InputError(
            f"A {kind} tokenizer cannot be exported, since other tools would give other ids: "
            f"{reason}. Train with tokenizer.kind bpe (the default) or char."
        )
    names = _names(tokenizer)
    vocab = {name: token for token, name in enumerate(names)}
    built = tokenizers.Tokenizer(models.BPE(vocab, _merges(names[RESERVED:]), byte_fallback=True))
    built.add_special_tokens(list(CONTROL))
    steps: list[Any] = [normalizers.NFKC()] if tokenizer.settings.nfkc else []
    if tokenizer.settings.lowercase:
        steps += [normalizers.Replace(Regex(_FINAL_SIGMA), "ς"), normalizers.Lowercase()]
    built.normalizer = normalizers.Sequence(steps) if steps else None
    built.pre_tokenizer = pre_tokenizers.Split(Regex(WORD), "isolated")
    used = [(name, token) for token, name in enumerate(CONTROL) if name in pair]
    built.post_processor = processors.TemplateProcessing(single, pair, used)
    built.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return json.loads(built.to_str())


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


def _merges(tokens: list[str]) -> list[tuple[str, str]]:
    """Return BPE merges like sentencepiece's: any pair that makes a token, the earliest first."""
    known = set(tokens)
    halves = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    return [pair for pair in halves if known.issuperset(pair)]

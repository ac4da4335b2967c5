"""Read the tokenizer of a published encoder, so that it gives the ids that transformers gives."""

import json
from typing import Any

from tokenizers import AddedToken, BertWordPieceTokenizer

from lmp.data.tokenizers.base import SpecialTokens, Tokenizer
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.errors import InputError
from lmp.interop.hf_files import Files
from lmp.interop.tokenizer_json import token_names

_SPECIAL_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_WORD_PIECE_CLASSES = ("BertTokenizer", "ElectraTokenizer")


def read_tokenizer(files: Files, config: dict[str, Any], vocab_size: int) -> Tokenizer:
    options = files.json("tokenizer_config.json") if files.find("tokenizer_config.json") else {}
    kind = options.get("tokenizer_class") or config.get("tokenizer_class") or "BertTokenizer"
    try:
        description = _description(files, kind, options)
        ids = {name: token for token, name in token_names(description).items()}
        names = (options.get(f"{mark}_token") or usual for mark, usual in _SPECIAL_TOKENS.items())
        special = SpecialTokens(
            *(ids[name["content"] if isinstance(name, dict) else name] for name in names)
        )
        return ImportedTokenizer.of(description, vocab_size, special.sep, special.sep, special)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The tokenizer of {files.label} is unusable: {problem}.") from error


def _description(files: Files, kind: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `tokenizer.json` that transformers would build from these files."""
    is_word_piece = kind.startswith(_WORD_PIECE_CLASSES)
    normalizer = {
        "lowercase": options.get("do_lower_case") is not False,
        "strip_accents": options.get("strip_accents"),
        "handle_chinese_chars": options.get("tokenize_chinese_chars") is not False,
    }
    if files.find("tokenizer.json") or not (words := files.find("vocab.txt")):
        if kind.startswith("BertJapanese"):
            raise ValueError(f"{kind} needs code of its own")
        description = files.json("tokenizer.json")
        # BERT's class takes these options from tokenizer_config.json, whatever the other says.
        if is_word_piece and (description.get("normalizer") or {}).get("type") == "BertNormalizer":
            description["normalizer"] |= normalizer
        return description
    if not is_word_piece:
        raise ValueError(f"{kind} needs code of its own")
    tokenizer = BertWordPieceTokenizer(str(words), **normalizer)
    for token, own in sorted(_added_tokens(files, options).items()):
        flags = {"single_word", "lstrip", "rstrip", "normalized", "special"} & own.keys()
        if tokenizer.token_to_id(own["content"]) is None:
            tokenizer.add_tokens([AddedToken(own["content"], **{key: own[key] for key in flags})])
        if tokenizer.token_to_id(own["content"]) != token:
            raise ValueError(f'the added token "{own["content"]}" cannot have the id {token}')
    return json.loads(tokenizer.to_str())


def _added_tokens(files: Files, options: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Return the tokens that were added to vocab.txt, by id. Older models list them apart."""
    if listed := options.get("added_tokens_decoder"):
        return {int(token): own for token, own in listed.items()}
    added = files.json("added_tokens.json") if files.find("added_tokens.json") else {}
    special = options.get("additional_special_tokens") or ()
    return {token: {"content": name, "special": name in special} for name, token in added.items()}

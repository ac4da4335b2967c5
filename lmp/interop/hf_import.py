"""Reading a model that transformers saved. It needs no transformers, and runs no code."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import BertWordPieceTokenizer
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.data.tokenizers import Tokenizer
from lmp.data.tokenizers.base import SpecialTokens
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.errors import InputError
from lmp.interop import hf_config, hf_encoders, layout, tokenizer_json
from lmp.interop.hf_files import Files, open_files
from lmp.models.shape import Shape

_INDEX = "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = ("F64", "F32", "F16", "BF16")
_SPECIAL_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}


def open_published(
    source: str,
) -> tuple[str, Settings, Tokenizer, Callable[..., Tensor], Collection[str]]:
    """The first five fields of a `StoredModel`."""
    files = open_files(source)
    config = files.json("config.json")
    is_encoder = config.get("model_type") in hf_encoders.FAMILIES
    try:
        settings = (hf_encoders if is_encoder else hf_config).to_settings(config)
    except InputError as error:
        raise InputError(f"{source} cannot be imported. In its config.json, {error}") from None
    vocab_size = chosen(settings.tokenizer.vocab_size)
    if is_encoder:
        tokenizer = _encoder_tokenizer(files, vocab_size)
        weights = _Weights(files, partial(hf_encoders.usual_name, family=config["model_type"]))
        settings = hf_encoders.with_task(settings, config, weights.names)
        # Its heads may be missing, or be those of a task that we do not have.
        wanted = hf_encoders.possible_parts(settings, vocab_size)
        body = ("embeddings.", "encoder.")
        found = [part for part in wanted if part.ours.startswith(body) or part.hf in weights.names]
        weights.expect(found, spare=lambda name: ".encoder.layer." not in name)
    else:
        tokenizer, weights = _tokenizer(files, config, vocab_size), _Weights(files)
        settings.model.tied = settings.model.tied and not weights.has_own_head()
        # Older files also hold rotary tables, which follow from the settings.
        parts = layout.parts(Shape.of(settings.model), vocab_size)
        weights.expect(parts, spare=lambda name: name == _HEAD or name.endswith("inv_freq"))
    return files.source, settings, tokenizer, weights.fetch, weights.parts.keys()


def _encoder_tokenizer(files: Files, vocab_size: int) -> Tokenizer:
    options = files.json("tokenizer_config.json") if files.find("tokenizer_config.json") else {}
    try:
        if files.find("tokenizer.json") or not (words := files.find("vocab.txt")):
            description = files.json("tokenizer.json")
        else:
            description = _word_pieces(words, options)
        ids = {name: token for token, name in tokenizer_json.token_names(description).items()}
        names = (options.get(f"{mark}_token") or usual for mark, usual in _SPECIAL_TOKENS.items())
        special_tokens = SpecialTokens(
            *(ids[name["content"] if isinstance(name, dict) else name] for name in names)
        )
        return ImportedTokenizer.of(
            description, vocab_size, special_tokens.sep, special_tokens.sep, special_tokens
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The tokenizer of {files.label} is unusable: {problem}.") from error


def _word_pieces(words: Path, options: dict[str, Any]) -> dict[str, Any]:
    kind = options.get("tokenizer_class") or "BertTokenizer"
    if not kind.startswith(("BertTokenizer", "ElectraTokenizer")):
        raise ValueError(f"{kind} needs code of its own")
    tokenizer = BertWordPieceTokenizer(
        str(words),
        lowercase=options.get("do_lower_case") is not False,
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars") is not False,
    )
    return json.loads(tokenizer.to_str())


def _tokenizer(files: Files, config: dict[str, Any], vocab_size: int) -> Tokenizer:
    def token(key: str) -> int | None:
        value = config.get(key)
        value = value[0] if isinstance(value, list) and value else value
        if value is not None and not (type(value) is int and 0 <= value < vocab_size):
            raise InputError(f"{key} in the config.json of {files.label} is not one of its ids.")
        return value

    start, end = token("bos_token_id"), token("eos_token_id")
    if end is None:
        raise InputError(f"The config.json of {files.label} has no eos_token_id. Add one.")
    description = files.json("tokenizer.json")
    try:
        return ImportedTokenizer.of(description, vocab_size, end if start is None else start, end)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"The tokenizer.json of {files.label} is unusable: {error}.") from error


class _Weights:
    def __init__(self, files: Files, rename: Callable[[str], str] = str) -> None:
        self._label = files.label
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.parts: dict[str, list[layout.Part]] = defaultdict(list)
        for path in _weight_files(files):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    if view.get_dtype() not in _FLOATS and not name.endswith("_ids"):
                        raise InputError(f"{name} in {path} is quantized. Give the original model.")
                    self._places[rename(name)] = path, name
                    self._shapes[rename(name)] = tuple(view.get_shape())
        self.names = self._places.keys()

    def has_own_head(self) -> bool:
        """transformers, too, leaves two tables that differ untied, whatever the config says."""
        both = {_EMBEDDING, _HEAD} <= self._places.keys()
        return both and not torch.equal(self._read(_EMBEDDING), self._read(_HEAD))

    def expect(self, parts: Iterable[layout.Part], spare: Callable[[str], bool]) -> None:
        """Refuse anything missing or left over, before a model of that size is built."""
        unused = {name for name in self.names if not spare(name)}
        for part in parts:
            if (found := self._shapes.get(part.hf)) != part.shape:
                problem = "is missing" if found is None else f"has shape {found}, not {part.shape}"
                raise InputError(
                    f"{self._label} does not fit its config.json: {part.hf} {problem}."
                )
            unused.discard(part.hf)
            self.parts[part.ours].append(part)
        if unused:
            raise InputError(f"{self._label} does not fit its config.json: {min(unused)} is extra.")

    def fetch(self, name: str, shape: tuple[int, ...]) -> Tensor:
        value = torch.zeros(shape)
        for part in self.parts[name]:
            value[part.rows] = self._read(part.hf)
        if not value.isfinite().all():
            raise InputError(f"{self._label} is damaged: {part.hf} or its like is not finite.")
        return value

    def _read(self, name: str) -> Tensor:
        path, stored_name = self._places[name]
        with _opened(path) as file:
            return file.get_tensor(stored_name)


def _weight_files(files: Files) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    if not files.find(_INDEX):
        raise InputError(
            f"{files.label} has no model.safetensors. Weights in .bin or .pt files can run code, "
            "so they are not read: convert them with transformers' save_pretrained."
        )
    shards = files.json(_INDEX).get("weight_map")
    names: list[Any] = list(shards.values()) if isinstance(shards, dict) else [None]
    if not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise InputError(f"{_INDEX} in {files.label} must list files that lie beside it.")
    return [files.get(name) for name in sorted(set(names))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}). Download or copy it again.") from error

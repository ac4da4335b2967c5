"""Convert the causal Transformer to and from its stock classes in transformers."""

import json
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lmp.data.chat_template import ChatTemplate
from lmp.data.tokenizers.base import Tokenizer
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.errors import InputError
from lmp.interop import tokenizer_json
from lmp.interop.families import DECODERS
from lmp.interop.format import FAST_CONFIG, PROBE_TEXTS, Format, mismatch
from lmp.interop.hf_files import Files, Weights
from lmp.models.transformer import TransformerSettings
from lmp.models.transformer.model import Transformer
from lmp.settings import Draft, Overrides, Settings, without_none
from lmp.terminal import log

_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_CONTROL_TEXT = "<unk> <s> </s> <pad> [MASK]"
_MOST_POSITIONS = 512
# An export has its own values for these keys of a published model's files, or none.
_REPLACED = {"auto_map", "_name_or_path", "architectures", "tokenizer_class", "chat_template"}


class DecoderFormat(Format):
    settings: Settings[Any, TransformerSettings]
    families = DECODERS
    head_class = "CausalLM"
    pipeline = "text-generation"

    @cached_property
    def chat(self) -> ChatTemplate | None:
        """This lays out the model's conversations, if it has a template for them."""
        return chat_of(self.settings, self.tokenizer)

    @property
    def purpose(self) -> str:  # type: ignore[override]
        return purpose_and_example(self.chat)[0]

    @property
    def example(self) -> str:  # type: ignore[override]
        return purpose_and_example(self.chat)[1]

    @property
    def positions(self) -> int:
        """A published model keeps its own limit, whatever context it was tuned with."""
        published = self.tokenizer.published.get("config.json", {})
        is_same = published and not self._is_only_its_tokenizer(published)
        own = self.overrides(published)["model.context"] if is_same else 0
        return max(own, self.settings.model.context)

    def _is_only_its_tokenizer(self, config: dict[str, Any]) -> bool:
        """Say whether the model was trained anew with a published model's tokenizer."""
        if not self.claims(config):
            return True
        ours, free = self.settings.select(), ("context", "dropout", "tied", "head_width")
        theirs = self.overrides(config).items()
        return any(ours[k] != v for k, v in theirs if k[:6] == "model." and k[6:] not in free)

    @property
    def _is_llama_with_biases(self) -> bool:
        """transformers gives any `qwen2` the tokenizer of Qwen2, which would drop our spaces."""
        return self.model_type == "qwen2" and not isinstance(self.tokenizer, ImportedTokenizer)

    def stock_class(self) -> str:
        prefix = self.families[self.config()["model_type"]].class_prefix
        return f"{prefix}For{self.head_class}"

    def zeros(self) -> dict[str, tuple[int, ...]]:
        model = self.settings.model
        layers = range(model.layers if self._is_llama_with_biases else 0)
        return {f"model.layers.{n}.self_attn.o_proj.bias": (model.width,) for n in layers}

    def files(self) -> dict[str, Any]:
        model, tokenizer = self.settings.model, (self.chat or self).tokenizer
        description = tokenizer_json.describe(tokenizer)
        names = tokenizer_json.token_names(description)
        if self.config()["model_type"] == "llama" and model.width % model.heads:
            raise InputError(
                f"transformers' Llama needs model.heads ({model.heads}) to divide model.width "
                f"({model.width}). Only a model with model.qk_norm is free of that."
            )
        end = tokenizer.end_ids if tokenizer.other_end_ids else tokenizer.end_id
        ends = {"bos_token_id": tokenizer.start_id, "eos_token_id": end}
        files: dict[str, Any] = {
            "config.json": ends | {"architectures": [self.stock_class()]} | self.config(),
            # Sampling is left unset: transformers warns of a stored temperature when it is greedy.
            "generation_config.json": {
                **ends,
                "pad_token_id": tokenizer.end_id,
                "suppress_tokens": tokenizer.suppressed_ids,
            },
            "tokenizer.json": description,
            "tokenizer_config.json": {
                **FAST_CONFIG,
                "bos_token": names.get(tokenizer.start_id),
                "eos_token": names.get(tokenizer.end_id),
                "pad_token": names.get(tokenizer.end_id),
                "padding_side": "left",
                "model_max_length": model.context,
                "model_input_names": ["input_ids", "attention_mask"],
                # transformers encodes a conversation as one text, with its special tokens in it.
                "split_special_tokens": not model.chat_template,
            },
        }
        if published := self.tokenizer.published:  # What was not trained leaves as it came.
            options = published.get("tokenizer_config.json", {})
            files["tokenizer_config.json"] |= {k: options[k] for k in options.keys() - _REPLACED}
            files["generation_config.json"] = published.get("generation_config.json", ends)
        return with_chat(files, model.chat_template, self.chat)

    def config(self) -> dict[str, Any]:
        model, published = self.settings.model, self.tokenizer.published.get("config.json")
        if published and not self._is_only_its_tokenizer(published):
            longest = max(published.get("max_position_embeddings", 0), self.positions)
            kept = {key: value for key, value in published.items() if key not in _REPLACED}
            return kept | {"tie_word_embeddings": model.tied, "max_position_embeddings": longest}
        config = self.shape_config()
        if self._is_llama_with_biases:
            return config | {"model_type": "llama", "attention_bias": True}
        if not (numbers := model.rope_scaling):
            return config
        scaling = dict(zip(_SCALING, (*numbers[:3], round(numbers[3])), strict=True))
        return config | {"rope_scaling": {"rope_type": "llama3", **scaling}}

    def probe(self, model: Transformer, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
        return probe(model, theirs, self.tokenizer)

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        config = config | _rope(config)
        if config.get("num_key_value_heads") is None:
            config["num_key_value_heads"] = config.get("num_attention_heads")
        settings = super().overrides(config) | {"model.rope_scaling": config.get("llama3_scaling")}
        usual_window = cls.families[config["model_type"]].defaults.get("sliding_window")
        window = usual_window and config.get("sliding_window", usual_window)
        if type(window) is type(settings["model.context"]) is int:
            # Within its window, the model attends to every token, as ours does.
            settings["model.context"] = min(window, settings["model.context"])
        return settings

    @classmethod
    def read(
        cls, files: Files, config: dict[str, Any], draft: Draft[Any, TransformerSettings]
    ) -> tuple[Tokenizer, Weights]:
        published = files.present("config.json", "generation_config.json", "tokenizer_config.json")
        description = _with_added_tokens(files.json("tokenizer.json"), published)
        tokenizer = read_tokenizer(files, draft, description, published)
        model, weights = draft.model, Weights(files)
        model.fill(head_width=model.width // model.heads)
        model.fill(chat_template=read_chat_template(files, tokenizer))
        names = cls.families[config["model_type"]].tensors
        embedding, head = str(names["embedding"]), str(names["head"])
        if model.tied and {embedding, head} <= weights.names:
            # transformers, too, leaves two matrices that differ untied, whatever the config says.
            model.tied = torch.equal(weights.read(embedding), weights.read(head))
        # Older files also hold the rotary frequencies, which follow from the settings.
        parts = cls(draft, tokenizer, weights.fetch).parts(names)
        weights.expect(parts, spare=lambda name: name == head or name.endswith("inv_freq"))
        return tokenizer, weights


def chat_of(settings: Settings[Any, Any], tokenizer: Tokenizer) -> ChatTemplate | None:
    source = settings.model.chat_template
    try:
        return ChatTemplate(source, tokenizer) if source else None
    except InputError as error:
        log.warning(f"{error} The export has it as it is, unchecked.")
        return None


def purpose_and_example(chat: ChatTemplate | None) -> tuple[str, str]:
    prompt = '[{"role": "user", "content": "Hello!"}]' if chat else '"Once upon a time"'
    purpose = "replies in a conversation" if chat else "continues text"
    return purpose, f"{prompt}, max_new_tokens=50"


def with_chat(
    files: dict[str, Any], template: str | None, chat: ChatTemplate | None
) -> dict[str, Any]:
    """Give the files of an export the chat template, and the token that ends a reply."""
    options = files["tokenizer_config.json"] | ({"chat_template": template} if template else {})
    generation = dict(files.get("generation_config.json", {}))
    ends = generation.get("eos_token_id", [])
    if chat and chat.reply_end_id not in (ends if isinstance(ends, list) else [ends]):
        generation["eos_token_id"] = chat.tokenizer.end_ids
    more = {"generation_config.json": generation} if generation else {}
    return files | {"tokenizer_config.json": options} | more


def probe(model: Any, theirs: Any, tokenizer: Tokenizer) -> tuple[dict[str, Tensor], Tensor]:
    for text in (*PROBE_TEXTS, _CONTROL_TEXT):
        ids = theirs.encode(text, verbose=False, split_special_tokens=True)
        if ids != tokenizer.encode_prompt(text):
            raise mismatch(f"gives other ids for {text!r}")
    length = min(_MOST_POSITIONS, model.context)
    batch = torch.tensor([(tokenizer.encode_prompt("".join(PROBE_TEXTS)) * length)[:length]])
    return {"input_ids": batch}, model.logits(model(batch))


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config's RoPE settings. Their key has had two names, and so has their type's."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError("rope_scaling and rope_parameters must be JSON objects.")
    kind = rope.get("rope_type", rope.get("type"))
    others = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if kind == "llama3":
        kind, others["llama3_scaling"] = None, [rope.get(key) for key in _SCALING]
    return without_none({"rope_type": kind, **others})


def read_chat_template(files: Files, tokenizer: ImportedTokenizer) -> str | None:
    config = files.json("tokenizer_config.json") if files.find("tokenizer_config.json") else {}
    match config.get("chat_template"):
        case _ if path := files.find("chat_template.jinja"):
            template = path.read_text("utf-8-sig", "replace")
        case str(template) if template:
            pass
        case list(named):
            usual = (own for own in named if type(own) is dict and own.get("name") == "default")
            template = str(next(usual, {}).get("template", ""))
        case _:
            return None
    # A template means the tokenizer's start and end tokens, which may not be the model's.
    names = {token["id"]: token["content"] for token in tokenizer.description["added_tokens"]}
    for key, token in (("bos_token", tokenizer.start_id), ("eos_token", tokenizer.end_id)):
        name = config.get(key, names.get(token)) or ""
        name = name.get("content") if isinstance(name, dict) else name
        if key in template and name != names.get(token):
            template = f"{{% set {key} = {json.dumps(name)} %}}{template}"
    return template or None


def _with_added_tokens(description: dict[str, Any], published: dict[str, Any]) -> dict[str, Any]:
    """Add the tokens that only tokenizer_config.json lists, as transformers does."""
    listed = published.get("tokenizer_config.json", {}).get("added_tokens_decoder") or {}
    known = description.get("added_tokens") or []
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    tokens = {int(n): {"id": int(n), **flags, **token} for n, token in listed.items()}
    tokens |= {token["id"]: token for token in known}
    return description | {"added_tokens": [tokens[number] for number in sorted(tokens)]}


def read_tokenizer(
    files: Files, draft: Draft, description: dict[str, Any], published: dict[str, Any]
) -> ImportedTokenizer:
    vocab_size = draft.tokenizer.vocab_size or 0

    def ids(key: str, name: str = "config.json") -> list[int]:
        value = files.json(name).get(key) if files.find(name) else None
        values = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int and 0 <= token < vocab_size for token in values):
            raise InputError(f"{key} in the {name} of {files.label} is not one of its ids.")
        return values

    ends = [*dict.fromkeys(ids("eos_token_id") + ids("eos_token_id", "generation_config.json"))]
    if not ends:
        raise InputError(f"The config.json of {files.label} has no eos_token_id. Add one.")
    name = published.get("tokenizer_config.json", {}).get("bos_token")
    name = name.get("content") if isinstance(name, dict) else name
    named = [token["id"] for token in description["added_tokens"] if token["content"] == name]
    start = (named + ids("bos_token_id") + ends)[0]
    try:
        given = description, vocab_size, start, ends[0], None, ends[1:]
        return ImportedTokenizer.of(*given, published=published)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"The tokenizer.json of {files.label} is unusable: {error}.") from error

"""Convert encoders to and from the BERT and ELECTRA classes of transformers.

Each task adds the names of its heads.
"""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lmp.data.encoder_inputs import frame, pack, special_tokens_of
from lmp.data.tokenizers.base import Tokenizer
from lmp.interop import tokenizer_json
from lmp.interop.bert_tokenizer import read_tokenizer
from lmp.interop.format import FAST_CONFIG, PROBE_TEXTS, Format, mismatch
from lmp.interop.hf_files import Files, Part, Weights
from lmp.models.encoder import EncoderSettings
from lmp.models.encoder.model import SEGMENTS, Encoder
from lmp.settings import Draft, Overrides, Settings, without_none

# This maps the prefixes of our parameter names to those of transformers. ~ stands for the family.
_BODY = {
    "embeddings.tokens": "~.embeddings.word_embeddings.weight",
    "embeddings.positions": "~.embeddings.position_embeddings.weight",
    "embeddings.segments": "~.embeddings.token_type_embeddings.weight",
    "embeddings.norm": "~.embeddings.LayerNorm",
    "encoder.projection": "~.embeddings_project",
    "encoder.blocks": "~.encoder.layer",
}
_IN_BLOCK = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention_out": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    "ffn_in": ("intermediate.dense",),
    "ffn_out": ("output.dense",),
    "ffn_norm": ("output.LayerNorm",),
}
# These have a row for each token, and then rows of padding.
_BY_TOKEN = ("embeddings.tokens", "masked.bias")


class EncoderFormat(Format):
    settings: Settings[Any, EncoderSettings]
    model_types = ("bert", "electra")
    head_names: Mapping[str, Mapping[str, str]]
    """For each family, this maps the prefix of each head's name to that in transformers."""
    fills_masks = False
    config_keys = {
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "ffn_width": "intermediate_size",
        "embedding_width": "embedding_size",
        "positions": "max_position_embeddings",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
    }
    required = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "type_vocab_size": SEGMENTS,
        "is_decoder": False,
        "tie_word_embeddings": True,
        "quantization_config": None,
    }

    @abstractmethod
    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        """Return the logits of all the heads, in the order in which transformers gives them."""

    def family(self) -> str:
        return self.settings.model.family

    def config(self) -> dict[str, Any]:
        config = {"architectures": [self.stock_class()], **super().config(), "hidden_act": "gelu"}
        if self.family() == "bert":
            del config["embedding_size"]
        if not self.settings.model.dropout:  # Otherwise transformers would tune it with some.
            config["attention_probs_dropout_prob"] = 0.0
        pad = special_tokens_of(self.tokenizer).pad
        return config | {"type_vocab_size": SEGMENTS, "pad_token_id": pad}

    def files(self) -> dict[str, Any]:
        model, description = self.settings.model, tokenizer_json.for_encoder(self.tokenizer)
        names, special = tokenizer_json.token_names(description), special_tokens_of(self.tokenizer)
        return {
            "config.json": self.config(),
            "tokenizer.json": description,
            "tokenizer_config.json": {
                **FAST_CONFIG,
                **{f"{role}_token": names[token] for role, token in special._asdict().items()},
                "model_max_length": model.positions if self.fills_masks else model.context,
                "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
                # Only a model that fills masks has to find a special token in text.
                "split_special_tokens": not self.fills_masks,
            },
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of those of our parameters that the stock class has."""
        declared = self.network.outline(self.settings, self.tokenizer.vocab_size).declarations
        return {name: declaration.size for name, declaration in declared.items()}

    def parts(self, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Iterator[Part]:
        starts, vocab_size = {**_BODY, **self.head_names[self.family()]}, self.tokenizer.vocab_size
        for name, size in (shapes or self.shapes()).items():
            start = next(start for start in starts if name.startswith(start))
            theirs = starts[start].replace("~", self.family()) + name.removeprefix(start)
            inner = name.split(".")[-2]
            modules = _IN_BLOCK[inner] if start == "encoder.blocks" else (inner,)
            rows = vocab_size if name in _BY_TOKEN else size[0] // len(modules)
            for number, module in enumerate(modules):
                own = theirs.replace(inner, module) if start == "encoder.blocks" else theirs
                yield Part(own, "", name, size, slice(number * rows, (number + 1) * rows))

    def readable_parts(self) -> Iterator[Part]:
        """Yield the tensors that are imported if a published model has them."""
        return self.parts()

    def probe(self, model: Encoder, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
        for pair in pairwise(PROBE_TEXTS):
            ours = frame(self.tokenizer, *map(self.tokenizer.encode, pair))
            packed, encoded = pack([ours], len(ours.ids)), theirs(*pair, verbose=False)
            ids, segments = (torch.from_numpy(packed[key]) for key in ("inputs", "segments"))
            found = [encoded["input_ids"], encoded["token_type_ids"]]
            if found != ids.tolist() + segments.tolist():
                raise mismatch(f"gives other ids for {pair!r}")
        ids, segments = ids[:, : model.positions], segments[:, : model.positions]
        lengths = torch.tensor([ids.shape[1]])
        logits = self.logits(model, model(ids, segments, lengths), lengths)
        inputs = {"input_ids": ids, "token_type_ids": segments}
        return inputs, torch.cat([head.flatten() for head in logits])

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        assumed = {"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "embedding_size": 128}
        assumed["hidden_dropout_prob"] = 0.1
        config = assumed | without_none(config)
        if config["model_type"] == "bert":
            config["embedding_size"] = config.get("hidden_size")
        return super().overrides(config) | {"model.family": config["model_type"]}

    @classmethod
    def read(
        cls, files: Files, config: dict[str, Any], draft: Draft[Any, EncoderSettings]
    ) -> tuple[Tokenizer, Weights]:
        tokenizer = read_tokenizer(files, config, draft.tokenizer.vocab_size or 0)
        weights = Weights(files, partial(_usual_name, family=draft.model.family))
        opened = cls(draft, tokenizer, weights.fetch)
        opened.fill_settings(weights.names)
        # Its heads may be missing, or be those of a task that we do not have.
        parts = opened.readable_parts()
        found = [p for p in parts if p.ours.startswith(tuple(_BODY)) or p.hf in weights.names]
        weights.expect(found, spare=lambda name: ".encoder.layer." not in name)
        return tokenizer, weights

    def fill_settings(self, names: Collection[str]) -> None:
        """Fill in the settings that follow from the names of a published model's tensors."""


def _usual_name(name: str, family: str) -> str:
    """Return the name that a tensor has in a current checkpoint of transformers.

    Older files call a norm's weight and bias gamma and beta, and the names of an encoder without
    heads lack the family prefix.
    """
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return f"{family}.{name}" if name.startswith(("embeddings", "encoder.", "pooler.")) else name

"""Convert encoders, with the heads of each task, to and from the classes of transformers."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lmp.data.encoder_inputs import frame, pack, special_tokens_of
from lmp.data.tokenizers.base import Tokenizer
from lmp.interop import sentence_models, tokenizer_json
from lmp.interop.bert_tokenizer import read_tokenizer
from lmp.interop.families import ENCODERS, TensorNames
from lmp.interop.format import FAST_CONFIG, PROBE_TEXTS, Format, mismatch
from lmp.interop.hf_files import Files, Part, Weights
from lmp.models.encoder import EncoderSettings
from lmp.models.encoder.heads import Headed, generator_shape
from lmp.models.hosted import MULTI_LABEL
from lmp.settings import Draft, Overrides, Settings
from lmp.tasks.finetune import labels_of
from lmp.tasks.finetune.tag_files import OUTSIDE
from lmp.tasks.masked import BertSettings

# ELECTRA's generator is exported as a BERT, whose parts have these names in ours.
_GENERATOR_NAMES = {"encoder": "generator", "masked": "generator_head"}


class EncoderFormat(Format):
    settings: Settings[Any, EncoderSettings]
    families = ENCODERS
    fills_masks = False

    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        """Return the logits of all the heads, in the order in which transformers gives them."""
        return [model.logits(hidden, lengths)]

    def tensor_names(self) -> TensorNames:
        return {**self.family.tensors, **self.family.heads[self.head_class]}

    def config(self) -> dict[str, Any]:
        config = {"architectures": [self.stock_class()], **self.shape_config()}
        config |= {"pad_token_id": special_tokens_of(self.tokenizer).pad}
        if not self.settings.model.dropout:  # Otherwise transformers would tune it with some.
            config["attention_probs_dropout_prob"] = 0.0
        if names := dict(enumerate(labels_of(self.settings.task))):
            config |= {"id2label": names, "label2id": {name: n for n, name in names.items()}}
        if getattr(self.settings.task, "multi_label", False):
            config["problem_type"] = MULTI_LABEL
        return config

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

    def probe(self, model: Headed, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
        for pair in pairwise(PROBE_TEXTS):
            ours = frame(self.tokenizer, *map(self.tokenizer.encode, pair))
            packed, encoded = pack([ours], len(ours.ids)), theirs(*pair, verbose=False)
            ids, segments = (torch.from_numpy(packed[key]) for key in ("inputs", "segments"))
            found = [encoded["input_ids"], encoded["token_type_ids"]]
            if found != ids.tolist() + segments.tolist():
                raise mismatch(f"gives other ids for {pair!r}")
        ids, segments = (x[:, : model.positions] for x in (ids, segments))
        lengths = torch.tensor([ids.shape[1]])
        logits = self.logits(model, model(ids, segments, lengths), lengths)
        inputs = {"input_ids": ids, "token_type_ids": segments}
        return inputs, torch.cat([head.flatten() for head in logits])

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        """Outrank BERT's format, which reads any encoder, if the model has this task's head."""
        return 2 * (super().claims(config) and cls.has_head(config))

    @classmethod
    def has_head(cls, config: dict[str, Any]) -> bool:
        return cls.head_class in str(config.get("architectures"))

    @classmethod
    def task_overrides(cls, config: dict[str, Any]) -> Overrides:
        return {}

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        return super().overrides(config) | cls.task_overrides(config)

    @classmethod
    def read(
        cls, files: Files, config: dict[str, Any], draft: Draft[Any, EncoderSettings]
    ) -> tuple[Tokenizer, Weights]:
        tokenizer = read_tokenizer(files, config, draft.tokenizer.vocab_size or 0)
        weights = Weights(files, partial(_usual_name, family=config["model_type"]))
        opened = cls(draft, tokenizer, weights.fetch)
        opened.fill_settings(weights.names)
        # Its heads may be missing, or be those of a task that we do not have.
        body = ("embeddings.", "encoder.")
        found = [p for p in opened.parts() if p.ours.startswith(body) or p.theirs in weights.names]
        weights.expect(found, spare=lambda name: ".encoder.layer." not in name)
        return tokenizer, weights

    def fill_settings(self, names: Collection[str]) -> None:
        """Fill in the settings that follow from the names of a published model's tensors."""


class BertFormat(EncoderFormat):
    settings: Settings[BertSettings, EncoderSettings]
    head_class = "PreTraining"
    pipeline, purpose, example = "fill-mask", "fills masks", '"The [MASK] was open."'
    fills_masks = True
    _discriminator_head: dict[str, tuple[int, ...]] = {}

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        return config.get("model_type") in [*cls.families]

    def stock_class(self) -> str:
        head = "MaskedLM" if self.settings.task.pairs == "none" else self.head_class
        return f"{self.family.class_prefix}For{head}"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return super().shapes() | self._discriminator_head

    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        tokens = model.token_logits(hidden, torch.arange(hidden.shape[1])[None])
        return [tokens, model.pair_logits(hidden)] if hasattr(model, "pair") else [tokens]

    def fill_settings(self, names: Collection[str]) -> None:
        def has(start: str) -> bool:
            return any(name.startswith(start) for name in names)

        paired = has("bert.pooler.dense") and (has("cls.seq") or not has("cls."))
        self.settings.task.pairs = "next" if paired else "none"
        self.settings.task.fill(max_predictions=80)
        self.settings.model.fill(context=self.settings.model.positions)
        if self.model_type == "electra":  # With this head too, its pretraining can go on.
            width = self.settings.model.width
            self._discriminator_head = {
                "detector.weight": (width, width),
                "detector.bias": (width,),
            }
            self._discriminator_head |= {"verdict.weight": (1, width), "verdict.bias": (1,)}


class ElectraFormat(EncoderFormat):
    """A run exports as two stock models: the discriminator, and the generator in a subfolder."""

    head_class = "PreTraining"
    pipeline, purpose = "feature-extraction", "finds the tokens that generator/ replaces"
    fills_masks = True

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        """Claim no published model, since none has both networks."""
        return 0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().shapes().items()
        return {name: size for name, size in shapes if not name.startswith("generator")}

    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        return [model.rtd_logits(hidden)]

    def companions(self) -> dict[str, Format]:
        shape = generator_shape(self.settings.model)
        sizes = {"width": shape.width, "heads": shape.heads, "ffn_width": shape.ffn_width}
        model = self.settings.model.model_copy(update=sizes)
        task = BertSettings(kind="bert", pairs="none")

        def fetch(name: str, size: tuple[int, ...]) -> Tensor:
            part, dot, rest = name.partition(".")
            return self.fetch(_GENERATOR_NAMES.get(part, part) + dot + rest, size)

        settings = replace(self.settings, task=task, model=model)
        return {"generator": BertFormat(settings, self.tokenizer, fetch)}


class EmbedderFormat(EncoderFormat):
    pipeline, purpose = "sentence-similarity", "gives a vector for each text"

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        """Other files than config.json say that a published model is one."""
        return 0

    def stock_class(self) -> str:
        return f"{self.family.class_prefix}Model"

    def tensor_names(self) -> TensorNames:
        return self.family.tensors

    def parts(self, names: Any = None) -> Iterator[Part]:
        return (own._replace(theirs=own.theirs.partition(".")[2]) for own in super().parts(names))

    def zeros(self) -> dict[str, tuple[int, ...]]:
        width = self.settings.model.width
        pooler = {"pooler.dense.weight": (width, width), "pooler.dense.bias": (width,)}
        return {**pooler} if self.model_type == "bert" else {}

    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        return [hidden]

    def files(self) -> dict[str, Any]:
        return super().files() | sentence_models.files_of(self.settings)

    def usage(self, path: str) -> str:
        return sentence_models.usage(path)


class ClassifierFormat(EncoderFormat):
    """This reads heads that give one label or several, and not those for regression."""

    head_class = "SequenceClassification"
    pipeline, purpose = "text-classification", "labels texts"

    @classmethod
    def has_head(cls, config: dict[str, Any]) -> bool:
        labels = config.get("problem_type") != "regression" and _published_labels(config)[1:]
        return super().has_head(config) and bool(labels)

    @classmethod
    def task_overrides(cls, config: dict[str, Any]) -> Overrides:
        has_several = config.get("problem_type") == MULTI_LABEL
        return {"task.labels": _published_labels(config), "task.multi_label": has_several}


class TaggerFormat(ClassifierFormat):
    head_class = "TokenClassification"
    pipeline, purpose = "token-classification", "finds entities"

    @classmethod
    def has_head(cls, config: dict[str, Any]) -> bool:
        tags = _published_labels(config)
        is_bio = all(tag == OUTSIDE or tag.startswith(("B-", "I-")) for tag in tags)
        return super().has_head(config) and is_bio

    @classmethod
    def task_overrides(cls, config: dict[str, Any]) -> Overrides:
        return {"task.labels": _published_labels(config)}


class SpanFinderFormat(EncoderFormat):
    head_class = "QuestionAnswering"
    pipeline, purpose = "question-answering", "finds answers in a passage"

    def logits(self, model: Any, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        return model.logits(hidden, lengths).unbind(-1)

    def usage(self, path: str) -> str:
        return span_usage(path)


def span_usage(path: str) -> str:
    """Return example code that calls the model, as transformers 5 has no pipeline for it."""
    return (
        "from transformers import AutoModelForQuestionAnswering, AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({path!r})\n"
        f"model = AutoModelForQuestionAnswering.from_pretrained({path!r})\n"
        'model(**tokenizer("Your question", "Your passage", return_tensors="pt"))'
    )


def _published_labels(config: dict[str, Any]) -> list[str]:
    named = config.get("id2label")
    named = named if isinstance(named, dict) else {"0": "LABEL_0", "1": "LABEL_1"}
    return [str(named.get(str(number), f"LABEL_{number}")) for number in range(len(named))]


def _usual_name(name: str, family: str) -> str:
    """Return the name that a tensor has in a current checkpoint of transformers.

    Older files call a norm's weight and bias gamma and beta, and the names of an encoder without
    heads lack the family prefix.
    """
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return f"{family}.{name}" if name.startswith(("embeddings", "encoder.", "pooler.")) else name

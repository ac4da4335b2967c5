"""Open and export the models that run as transformers' own classes. No code of theirs is run."""

import json
import tempfile
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmp.config.catalog import draft
from lmp.data.encoder_inputs import frame, pack
from lmp.data.tokenizers.base import SpecialTokens, Tokenizer
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.errors import InputError
from lmp.experiment.stored import StoredModel
from lmp.interop import decoder, encoder, sentence_models
from lmp.interop.format import DTYPES, PROBE_TEXTS, Format, mismatch
from lmp.interop.hf_files import Files, Part, Weights
from lmp.models.base import LanguageModel
from lmp.models.hosted import KIND
from lmp.models.hosted.network import DROPOUT, configuration, library, quietly, transposed_weights
from lmp.settings import Draft, Overrides, Settings
from lmp.tasks.spec import model_spec, outline
from lmp.tensorfile import Fetch

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_OLDER_TOKENIZER_FILES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model")
# The format of lmp's own encoder for a task knows whether a published model has that task's head.
_HEADS = {
    "classify": encoder.ClassifierFormat,
    "tag": encoder.TaggerFormat,
    "span": encoder.SpanFinderFormat,
}
_NEAREST = "Try a causal model such as hf:HuggingFaceTB/SmolLM2-135M, or an encoder such as "
_NEAREST += "hf:FacebookAI/roberta-base."
_POSITIONS = 2048  # A model that states no limit is taken to read this many tokens.


def settings_of(files: Files, values: dict[str, Any]) -> Draft:
    """Return the settings of a published model, or say why transformers cannot run it here."""
    from transformers.models.auto import modeling_auto as known

    kind, problem = values.get("model_type"), f"{files.label} cannot be imported:"
    if values.get("quantization_config"):
        raise InputError(f"{problem} it is quantized. Give the original, with lora.base_bits=4.")
    if not isinstance(kind, str) or kind not in library().CONFIG_MAPPING:
        needs = "its own code, which lmp never runs" if "auto_map" in values else "a newer one"
        raise InputError(
            f"{problem} transformers has no model_type {json.dumps(kind)}, so it needs {needs}. "
            f"{_NEAREST}"
        )
    try:
        with quietly():
            config = configuration(values)
    except Exception as error:  # The library's checks share no narrower class.
        raise InputError(f"{problem} its config.json is wrong. {error}") from error
    is_masked = kind in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not values.get("is_decoder")
    if config.is_encoder_decoder or not (
        is_masked or kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ):
        raise InputError(f"{problem} a {kind} is no causal or masked language model. {_NEAREST}")
    text = config.get_text_config()
    task = _encoder_task(values) if is_masked else {"task.kind": "causal"}
    rates = [x for key, x in vars(text).items() if DROPOUT.search(key) and type(x) is float]
    positions = getattr(text, "max_position_embeddings", None) or _POSITIONS
    settings = draft(
        {
            **task,
            "model.kind": KIND,
            "model.config": json.dumps(values),
            "model.layers": text.num_hidden_layers,
            "model.width": text.hidden_size,
            "model.context": positions,
            "model.dropout": min(filter(None, rates), default=0.0) if is_masked else 0.0,
            "tokenizer.kind": "imported",
            "tokenizer.vocab_size": text.vocab_size,
        }
    )
    # RoBERTa's positions begin after the number of its padding token.
    body = outline(settings, text.vocab_size).hosted.base_model  # type: ignore[union-attr]
    table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    settings.model.context = settings.model.positions = positions  # type: ignore[attr-defined]
    return settings


def _encoder_task(values: dict[str, Any]) -> Overrides:
    for task, own in _HEADS.items():
        if own.has_head(values):
            return {"task.kind": task, **own.task_overrides(values)}
    return {"task.kind": "bert", "task.max_predictions": 80}


def open_hosted(files: Files, settings: Draft[Any, Any]) -> StoredModel:
    """The weights are downloaded only when they are first needed."""
    tokenizer = _read_tokenizer(files, settings)
    if tokenizer.special_tokens is None:
        settings.model.fill(chat_template=decoder.read_chat_template(files, tokenizer))
    weights = _Loaded(files, settings)
    stored_as = json.loads(settings.model.config)
    is_bf16 = "bfloat16" in (stored_as.get("dtype"), stored_as.get("torch_dtype"))
    return StoredModel(files.source, settings, tokenizer, weights.fetch, weights, is_bf16=is_bf16)


def _read_tokenizer(files: Files, settings: Draft[Any, Any]) -> ImportedTokenizer:
    older = () if files.find("tokenizer.json") else (*_OLDER_TOKENIZER_FILES, *_SENTENCEPIECE_FILES)
    if not [name for name in (*older, "tokenizer.json") if files.find(name)]:
        raise InputError(f"{files.label} has no tokenizer.json, so it is not a whole model.")
    for name in _TOKENIZER_FILES:
        files.find(name)
    try:
        with quietly(), tempfile.TemporaryDirectory() as folder:
            theirs = library().AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
            description = json.loads(theirs.backend_tokenizer.to_str())
            theirs.save_pretrained(folder)
            options = json.loads(Path(folder, "tokenizer_config.json").read_bytes())
    except Exception as error:  # The library's errors share no narrower class.
        reason = (str(error) or repr(error)).splitlines()[0]
        raise InputError(f"The tokenizer of {files.label} is unusable: {reason}") from error
    published = {
        "tokenizer_config.json": {k: v for k, v in options.items() if "local" not in k},
        **files.present("generation_config.json"),
    }
    if settings.task.kind == "causal":
        return decoder.read_tokenizer(files, settings, description, published)
    special = [getattr(theirs, f"{role}_token_id") for role in SpecialTokens._fields]
    framed = theirs("a", "a")["input_ids"]
    if None in special or [framed[0], framed[-1]] != special[:2]:
        raise InputError(f"{files.label} does not put its texts between [CLS] and [SEP] tokens.")
    marks = SpecialTokens(*special)
    more = {"published": published, "separators": framed.count(marks.sep) - 1}
    try:
        size = settings.tokenizer.vocab_size or 0
        return ImportedTokenizer.of(description, size, marks.sep, marks.sep, marks, **more)
    except ValueError as error:
        raise InputError(f"The tokenizer of {files.label} is unusable: {error}.") from error


class _Loaded(Collection[str]):
    """transformers reads the weights, since it knows their older names. They stay mapped."""

    def __init__(self, files: Files, settings: Settings[Any, Any]) -> None:
        self._files, self._settings = files, settings

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        Weights(self._files)  # This downloads them, and refuses a pickle or a damaged file.
        network = model_spec(self._settings).network
        auto = getattr(library(), f"AutoModel{network.auto_class}")
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        config = network.configured(self._settings)
        try:
            with quietly():
                module, found = auto.from_pretrained(
                    self._files.folder, config=config, dtype="auto", **options
                )
        except RuntimeError as error:
            raise InputError(f"{self._files.label} does not fit its config.json.") from error
        missing = set(found["missing_keys"])
        body = f"{module.base_model_prefix}."
        if lacking := [name for name in missing if name.startswith(body) and "pooler" not in name]:
            raise InputError(
                f"{self._files.label} does not fit its config.json: {min(lacking)} is missing."
            )
        transposed = transposed_weights(module)
        state = {name: x for name, x in module.state_dict().items() if name not in missing}
        return {name: value.T if name in transposed else value for name, value in state.items()}

    def fetch(self, name: str, shape: tuple[int, ...]) -> Tensor:
        value = self._tensors[name]
        if value.is_floating_point() and not all(x.isfinite() for x in value.aminmax()):
            raise InputError(f"{self._files.label} is damaged: the weight {name} is not finite.")
        return value.contiguous()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class HostedFormat(Format):
    families = {}
    tokenizer: ImportedTokenizer

    def __init__(self, settings: Settings[Any, Any], tokenizer: Any, fetch: Fetch) -> None:
        self.settings, self.tokenizer, self.fetch = settings, tokenizer, fetch
        self._outline: Any = outline(settings, tokenizer.vocab_size)
        self.model_type = json.loads(settings.model.config)["model_type"]
        self._is_causal = issubclass(type(self._outline), LanguageModel)
        self.chat = decoder.chat_of(settings, tokenizer)
        self._embeds = hasattr(self._outline, "vectors")
        usual = encoder.EmbedderFormat if self._embeds else encoder.BertFormat
        like: Any = _HEADS.get(settings.task.kind, usual)
        self.pipeline, self.purpose, self.example = like.pipeline, like.purpose, like.example
        if self._is_causal:
            self.pipeline = decoder.DecoderFormat.pipeline
            self.purpose, self.example = decoder.purpose_and_example(self.chat)
        elif marks := tokenizer.special_tokens:
            names = {
                token["id"]: token["content"] for token in tokenizer.description["added_tokens"]
            }
            self.example = self.example.replace("[MASK]", names.get(marks.mask, "[MASK]"))

    def usage(self, path: str) -> str:
        if self._embeds:
            return sentence_models.usage(path)
        is_span = _HEADS.get(self.settings.task.kind) is encoder.SpanFinderFormat
        return encoder.span_usage(path) if is_span else super().usage(path)

    def stock_class(self) -> str:
        return type(self._outline.exported(self._outline.hosted)).__name__

    def parts(self, names: Any = None) -> Iterator[Part]:
        for name, shape in self.shapes().items():
            theirs = name.partition(".")[2] if self._embeds else name
            yield Part(
                ours=name, theirs=theirs, whole=shape, rows=slice(0, shape[0] if shape else 0)
            )

    def is_transposed(self) -> bool:
        return bool(self._outline.transposed)

    def files(self) -> dict[str, Any]:
        files = {**self.tokenizer.published, "tokenizer.json": self.tokenizer.description}
        files |= sentence_models.files_of(self.settings) if self._embeds else {}
        template = dict(self.settings.model)["chat_template"]
        return decoder.with_chat(files, template, self.chat) if self._is_causal else files

    def write(self, folder: Path, dtype: str = "f32") -> None:
        network = type(self._outline)
        module = network.build(network.configured(self.settings))
        buffers = {name: module.get_buffer(name) for name in self._outline.stored_buffers()}
        for name, value in (*module.named_parameters(), *buffers.items()):
            is_transposed = name in self._outline.transposed
            stored = self.fetch(name, tuple(value.shape)[:: -1 if is_transposed else 1])
            stored = (stored.T if is_transposed else stored).contiguous()
            value.data = (
                stored.to(DTYPES[dtype], copy=True) if stored.is_floating_point() else stored
            )
        with quietly():
            network.exported(module).save_pretrained(folder)
        self.write_files(folder)

    def probe(self, model: Any, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
        if self._is_causal:
            return decoder.probe(model, theirs, self.tokenizer)
        ours = frame(self.tokenizer, *map(self.tokenizer.encode, PROBE_TEXTS[:2]))
        if theirs(*PROBE_TEXTS[:2])["input_ids"] != ours.ids.tolist():
            raise mismatch(f"gives other ids for {PROBE_TEXTS[:2]!r}")
        ours.ids = ours.ids[: model.positions]
        given = [*map(torch.from_numpy, pack([ours], len(ours.ids)).values())]
        hidden = model(*given)
        if hasattr(model, "token_logits"):
            logits = model.token_logits(hidden, torch.arange(len(ours.ids))[None])
        else:
            logits = model.logits(hidden, given[2]).movedim(model.choice_axis, -1)
        return model.inputs(*given), logits

    @classmethod
    def read(cls, *arguments: Any) -> tuple[Tokenizer, Weights]:
        raise NotImplementedError("open_hosted opens these models.")

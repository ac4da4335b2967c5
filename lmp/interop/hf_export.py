"""Writing a folder that stock transformers loads."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmp.config import kinds
from lmp.data.rows import special_tokens_of
from lmp.experiment.checkpoints import Tensors, write_tensors
from lmp.interop import hf_config, hf_encoders, layout, tokenizer_json
from lmp.interop.model_card import model_card
from lmp.interop.stored import StoredModel
from lmp.models.electra import generator_shape
from lmp.models.shape import Shape

_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
_GENERATOR_NAMES = {"encoder": "generator", "masked": "generator_head"}


def models_in(stored: StoredModel, folder: Path) -> list[tuple[StoredModel, Path]]:
    """An ELECTRA run is two stock models: the discriminator, and the generator in its folder."""
    if stored.settings.task.kind != "electra":
        return [(stored, folder)]
    settings, shape = stored.settings.model_copy(deep=True), generator_shape(stored.settings.model)
    model = settings.model
    model.width, model.heads, model.ffn_width = shape.width, shape.heads, shape.ffn_width
    settings.task.kind, settings.task.pairs = "bert", "none"

    def weight(name: str, size: tuple[int, ...]) -> Any:
        part, dot, rest = name.partition(".")
        return stored.weight(_GENERATOR_NAMES.get(part, part) + dot + rest, size)

    return [
        (stored, folder),
        (replace(stored, settings=settings, weight=weight), folder / "generator"),
    ]


def write_folder(stored: StoredModel, folder: Path) -> None:
    stored.require_heads()
    for model, place in models_in(stored, folder):
        is_encoder = model.settings.task.kind in kinds.ENCODER_TASKS
        files, parts = (_encoder if is_encoder else _decoder)(model)
        place.mkdir()
        for name, value in files.items():
            (place / name).write_bytes(json.dumps(value, indent=2).encode() + b"\n")
        _write_weights(model, parts, place / "model.safetensors")
    (folder / "README.md").write_bytes(model_card(stored).encode())


def _write_weights(stored: StoredModel, parts: Iterable[layout.Part], path: Path) -> None:
    named = {part.hf: part for part in parts}
    shapes = {name: part.shape for name, part in named.items()}
    write_tensors(path, Tensors(shapes, lambda name: named[name].read(stored).numpy()))


def _decoder(stored: StoredModel) -> tuple[dict[str, Any], Iterable[layout.Part]]:
    shape, tokenizer = Shape.of(stored.settings.model), stored.tokenizer
    description = tokenizer_json.describe(tokenizer)
    names = tokenizer_json.token_names(description)
    files = {
        "config.json": hf_config.to_config(shape, tokenizer),
        # Sampling is left unset: transformers warns of a stored temperature when asked for greedy.
        "generation_config.json": {
            "bos_token_id": tokenizer.start_id,
            "eos_token_id": tokenizer.end_id,
            "pad_token_id": tokenizer.end_id,
            "suppress_tokens": tokenizer.suppressed_ids,
        },
        "tokenizer.json": description,
        "tokenizer_config.json": {
            **_TOKENIZER,
            "bos_token": names.get(tokenizer.start_id),
            "eos_token": names.get(tokenizer.end_id),
            "pad_token": names.get(tokenizer.end_id),
            "padding_side": "left",
            "model_max_length": shape.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,
        },
    }
    return files, layout.parts(shape, tokenizer.vocab_size)


def _encoder(stored: StoredModel) -> tuple[dict[str, Any], Iterable[layout.Part]]:
    settings, tokenizer = stored.settings, stored.tokenizer
    fine_tuned = settings.task.kind in kinds.FINE_TUNING
    description, special_tokens = (
        tokenizer_json.for_encoder(tokenizer),
        special_tokens_of(tokenizer)._asdict(),
    )
    names = tokenizer_json.token_names(description)
    files = {
        "config.json": hf_encoders.to_config(settings, tokenizer),
        "tokenizer.json": description,
        "tokenizer_config.json": {
            **_TOKENIZER,
            **{f"{mark}_token": names[token] for mark, token in special_tokens.items()},
            "model_max_length": settings.model.context if fine_tuned else settings.model.positions,
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            # Only a model that fills masks has to find a control token in text.
            "split_special_tokens": fine_tuned,
        },
    }
    return files, hf_encoders.parts(settings, tokenizer.vocab_size)

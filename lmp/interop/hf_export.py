"""Writing a folder that stock transformers loads."""

import json
from pathlib import Path
from typing import Any

from lmp.data.tokenizers import Tokenizer
from lmp.experiment.tensorfile import Tensors, write_tensors
from lmp.interop import hf_config, layout, tokenizer_json
from lmp.interop.model_card import model_card
from lmp.interop.stored import StoredModel
from lmp.models.shape import Shape


def write_folder(stored: StoredModel, folder: Path) -> None:
    shape, tokenizer = Shape.of(stored.settings.model), stored.tokenizer
    description = tokenizer_json.describe(tokenizer)
    names = tokenizer_json.token_names(description)
    files = {
        "config.json": hf_config.to_config(shape, tokenizer),
        "generation_config.json": _generation_config(tokenizer),
        "tokenizer.json": description,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": names.get(tokenizer.start_id),
            "eos_token": names.get(tokenizer.end_id),
            "pad_token": names.get(tokenizer.end_id),
            "padding_side": "left",
            "model_max_length": shape.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        },
    }
    folder.mkdir()
    for name, value in files.items():
        (folder / name).write_bytes(json.dumps(value, indent=2).encode() + b"\n")
    (folder / "README.md").write_bytes(model_card(stored).encode())
    parts = {part.hf: part for part in layout.parts(shape, tokenizer.vocab_size)}
    shapes = {name: part.shape for name, part in parts.items()}
    tensors = Tensors(shapes, lambda name: parts[name].read(stored).numpy())
    write_tensors(folder / "model.safetensors", tensors)


def _generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """Sampling is left unset: transformers warns of a stored temperature when asked for greedy."""
    return {
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": tokenizer.end_id,
        "pad_token_id": tokenizer.end_id,
        "suppress_tokens": tokenizer.suppressed_ids,
    }

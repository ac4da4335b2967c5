"""Define what a model must provide to be exported to transformers, and imported from it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError, RunError
from lmp.interop.chat_template import ChatTemplate
from lmp.interop.hf_files import Files, Part, Weights
from lmp.settings import Draft, Overrides, Settings
from lmp.tensorfile import Fetch, Tensors, write_tensors

PROBE_TEXTS = (
    "It was the best of times, wasn't it? In 1859... (Yes!)",
    "\ttabs\t\n\n\r\n   and   runs of spaces  ",
    "ﬁ Ａ e\u0301 é ΟΔΟΣ İ 🎉 👩\u200d🔬 ᚠᛇᚻ 中文，文本。 Привет, мир",
    "▁ a▁b <0x41>",
)
"""An export's tokenizer must give the same ids as ours for these."""
# Every tokenizer_config.json has these.
FAST_CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
# This is a share of the largest logit, since rounding grows with the values.
_TOLERANCE = 1e-4


class Format(ABC):
    """A `Format` maps one stored model to its stock class in transformers."""

    network: Any
    """This is the model's `Network` class in lmp."""
    model_types: tuple[str, ...]
    """These are the values of `model_type` in the config.json files that it can read."""
    config_keys: Mapping[str, str]
    """This gives the name in config.json of each of our model's settings."""
    required: Mapping[str, Any]
    """A config.json must have these values, or the model computes something else."""
    pipeline: str
    """This is the name of the task on the Hub."""
    purpose: str
    """This completes "A model that ..." in the model card."""
    example = '"Your text"'
    """These are the arguments to try the pipeline with."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, fetch: Fetch) -> None:
        self.settings, self.tokenizer, self.fetch = settings, tokenizer, fetch

    @abstractmethod
    def family(self) -> str:
        """Return the model's own `model_type`."""

    @abstractmethod
    def stock_class(self) -> str:
        """Return the name of the class of transformers that loads the export."""

    @abstractmethod
    def files(self) -> dict[str, Any]:
        """Return the content of each JSON file of the export."""

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """Yield each tensor of the export."""

    @abstractmethod
    def probe(self, model: Any, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
        """Check the exported tokenizer's ids. Return inputs for the export, and lmp's logits."""

    def companions(self) -> dict[str, "Format"]:
        """Return any other models that are exported too, by the name of their subfolder."""
        return {}

    def usage(self, path: str) -> str:
        """Return a few lines of Python that use the export."""
        call = f"pipeline({self.pipeline!r}, {path!r})({self.example})"
        return f"from transformers import pipeline\n\n{call}"

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        """Rate how well this format fits a published model. The highest reads it; 0 is no fit."""
        return config.get("model_type") in cls.model_types

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        """Return the settings that a config.json gives, once it has its defaults."""
        for key, value in cls.required.items():
            if config.get(key, value) != value:
                found = json.dumps(config[key])[:100]
                raise InputError(f"{key} is {found}. Only {json.dumps(value)} is supported.")
        for key in ("vocab_size", *cls.config_keys.values()):
            if key not in config:
                raise InputError(f"{key} is missing.")
        model = {f"model.{ours}": config[theirs] for ours, theirs in cls.config_keys.items()}
        tokenizer = {"tokenizer.kind": "imported", "tokenizer.vocab_size": config["vocab_size"]}
        return {"model.dropout": 0.0} | model | tokenizer

    @classmethod
    @abstractmethod
    def read(
        cls, files: Files, config: dict[str, Any], draft: Draft[Any, Any]
    ) -> tuple[Tokenizer, Weights]:
        """Open a published model, and fill in the settings that only its weights can tell."""

    def config(self) -> dict[str, Any]:
        """Return the entries that every config.json has."""
        model = self.settings.model
        sizes = {theirs: getattr(model, ours) for ours, theirs in self.config_keys.items()}
        sizes["vocab_size"] = self.tokenizer.vocab_size
        return {"model_type": self.family(), **sizes}

    def tensor(self, part: Part) -> np.ndarray:
        return self.fetch(part.ours, part.whole)[part.rows].numpy()

    def _rounded(self, dtype: str, name: str, shape: tuple[int, ...]) -> Tensor:
        value = self.fetch(name, shape)
        return value.bfloat16().float() if dtype == "bf16" else value

    def write(self, folder: Path, dtype: str = "f32") -> None:
        files, parts = self.files(), {part.hf: part for part in self.parts()}
        files["config.json"]["dtype"] = "bfloat16" if dtype == "bf16" else "float32"
        folder.mkdir()
        for name, value in files.items():
            (folder / name).write_bytes(json.dumps(value, indent=2).encode() + b"\n")

        def fetch(name: str) -> np.ndarray:
            part = parts[name]
            return self._rounded(dtype, part.ours, part.whole)[part.rows].numpy()

        tensors = Tensors({name: part.shape for name, part in parts.items()}, fetch)
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"}, bf16=dtype == "bf16")
        for name, companion in self.companions().items():
            companion.write(folder / name, dtype)

    @torch.no_grad()
    def check(self, folder: Path, dtype: str = "f32") -> float:
        """Load the export with transformers, and return how far its logits are from ours.

        Both compute in fp32, from weights that are rounded to `dtype`.
        """
        import transformers
        from transformers.utils import logging

        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        fetch, stock = partial(self._rounded, dtype), getattr(transformers, self.stock_class())
        # Our model is gone before theirs is loaded, or both would be in memory at once.
        inputs, expected = self.probe(
            self.network.create(self.settings, self.tokenizer.vocab_size).load(fetch), theirs
        )
        bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            outputs = stock.from_pretrained(folder, dtype=torch.float32)(**inputs)
        finally:
            if bars:
                logging.enable_progress_bar()
        found = torch.cat([value.flatten() for key, value in outputs.items() if "logits" in key])
        difference = float((found - expected.flatten()).abs().max())
        if not difference <= _TOLERANCE * max(1, float(expected.abs().max())):
            raise mismatch(f"gives logits that differ by {difference:.2g}")
        others = (own.check(folder / name, dtype) for name, own in self.companions().items())
        return max([difference, *others])


class GgufFormat(Format):
    """This is the format of a model that llama.cpp can run too."""

    chat: ChatTemplate | None
    """This lays out the model's conversations, if it has a template for them."""

    @abstractmethod
    def for_ollama(self) -> "GgufFormat":
        """Return the model in a form that Ollama reads rightly, which is often this one."""

    @abstractmethod
    def add_gguf_shape(self, writer: Any) -> None:
        """Give the model's settings to a `GGUFWriter`."""

    @abstractmethod
    def gguf_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the values of each tensor, as llama.cpp has them."""


def mismatch(what: str) -> RunError:
    from transformers import __version__

    return RunError(
        f"From this export transformers {__version__} {what}, so nothing was written. "
        "Upgrade transformers and lmp; if that does not help, please report it."
    )

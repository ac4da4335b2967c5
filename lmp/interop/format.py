"""Define what a model must provide to be exported to transformers, and imported from it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError, RunError
from lmp.interop.families import Family, TensorNames
from lmp.interop.hf_files import Files, Part, Weights
from lmp.models.hosted.network import library, quietly
from lmp.settings import Draft, Overrides, Settings, without_none
from lmp.tasks.spec import build_model, outline
from lmp.tensorfile import Fetch, Outline, Tensors, write_tensors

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
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# These have a row for each token, and then rows of padding.
_BY_TOKEN = ("embedding", "head", "embeddings.tokens", "masked.bias")


class OtherVariant(InputError):
    """lmp's own code cannot run a published model, though transformers' may."""


class Format(ABC):
    """A `Format` maps one stored model to its stock class in transformers."""

    families: Mapping[str, Family]
    """It reads and writes these, by their `model_type`."""
    head_class: str
    """This ends the name of the stock class, as in LlamaFor..."""
    pipeline: str
    """This is the name of the task on the Hub."""
    purpose: str
    """This completes "A model that ..." in the model card."""
    example = '"Your text"'
    """These are the arguments to try the pipeline with."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, fetch: Fetch) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.fetch = fetch
        self.model_type = next(
            name
            for name, family in self.families.items()
            if family.settings.items() <= dict(settings.model).items()
        )
        self.family = self.families[self.model_type]

    def stock_class(self) -> str:
        return f"{self.family.class_prefix}For{self.head_class}"

    @abstractmethod
    def files(self) -> dict[str, Any]:
        """Return the content of each JSON file of the export."""

    def tensor_names(self) -> TensorNames:
        return self.family.tensors

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of those of our parameters that the stock class has."""
        declared = outline(self.settings, self.tokenizer.vocab_size).declarations
        return {name: declaration.size for name, declaration in declared.items()}

    def parts(self, names: TensorNames | None = None) -> Iterator[Part]:
        """Yield each tensor of the export, by its name in the family's table or in `names`."""
        names = names or self.tensor_names()
        for ours, shape in self.shapes().items():
            theirs = _look_up(names, ours)
            edges = accumulate(self._rows(ours, shape, len(theirs)), initial=0)
            for name, rows in zip(theirs, pairwise(edges), strict=True):
                yield Part(name, ours, shape, slice(*rows))

    def _rows(self, name: str, shape: tuple[int, ...], count: int) -> list[int]:
        """Return the number of rows in each of the `count` parts of a tensor."""
        model: Any = self.settings.model
        if name in _BY_TOKEN:
            return [self.tokenizer.vocab_size]
        if count == 3 and hasattr(model, "kv_heads"):
            return [n * model.head_width for n in (model.heads, model.kv_heads, model.kv_heads)]
        return [shape[0] // count] * count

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
        return config.get("model_type") in [*cls.families]

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        """Return the settings that a config.json gives."""
        family = cls.families[config["model_type"]]
        config = {**family.defaults, **without_none(config)}
        for key, value in family.required.items():
            if config.get(key, value) != value:
                found = json.dumps(config[key])[:100]
                raise OtherVariant(f"{key} is {found}. Only {json.dumps(value)} is supported.")
        for key in ("vocab_size", *family.config_keys.values()):
            if key not in config:
                raise InputError(f"{key} is missing.")
        sizes = {ours: config[theirs] for ours, theirs in family.config_keys.items()}
        model = {f"model.{name}": value for name, value in {**sizes, **family.settings}.items()}
        tokenizer = {"tokenizer.kind": "imported", "tokenizer.vocab_size": config["vocab_size"]}
        return {"model.dropout": 0.0} | model | tokenizer

    @classmethod
    @abstractmethod
    def read(
        cls, files: Files, config: dict[str, Any], draft: Draft[Any, Any]
    ) -> tuple[Tokenizer, Weights]:
        """Open a published model, and fill in the settings that only its weights can tell."""

    def shape_config(self) -> dict[str, Any]:
        """Return the entries that every config.json has."""
        model = self.settings.model
        return {
            "model_type": self.model_type,
            "hidden_act": self.family.required["hidden_act"],
            "vocab_size": self.tokenizer.vocab_size,
            **{theirs: getattr(model, ours) for ours, theirs in self.family.config_keys.items()},
        }

    def zeros(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the tensors that the stock class has and our model lacks."""
        return {}

    def is_transposed(self) -> bool:
        """Say whether the stock class stores its matrices as [inputs, outputs]."""
        return False

    def write_files(self, folder: Path, dtype: str = "f32", without: Container[str] = ()) -> None:
        for name, value in self.files().items():
            if name == "config.json":
                value = {key: own for key, own in value.items() if key != "torch_dtype"}
                value["dtype"] = str(DTYPES[dtype]).removeprefix("torch.")
            if name not in without:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(json.dumps(value, indent=2).encode() + b"\n")

    def write(self, folder: Path, dtype: str = "f32") -> None:
        parts, zeros = {part.theirs: part for part in self.parts()}, self.zeros()
        folder.mkdir()
        self.write_files(folder, dtype)

        def fetch(name: str) -> Tensor:
            if name in zeros:
                return torch.zeros(zeros[name])
            part = parts[name]
            return self.fetch(part.ours, part.whole)[part.rows]

        shapes = {name: part.shape for name, part in parts.items()} | zeros
        outlines = {name: Outline(shape, DTYPES[dtype]) for name, shape in shapes.items()}
        write_tensors(folder / "model.safetensors", Tensors(outlines, fetch), {"format": "pt"})
        for name, companion in self.companions().items():
            companion.write(folder / name, dtype)

    @torch.no_grad()
    def check(self, folder: Path, dtype: str = "f32") -> float:
        """Load the export with transformers, and return how far its logits are from ours.

        Both compute in fp32, from weights that are rounded to `dtype`.
        """
        transformers = library()
        ours = build_model(self.settings, self.tokenizer.vocab_size)
        ours.load(lambda name, shape: _rounded(self.fetch(name, shape), dtype))
        with quietly():
            inputs, expected = self.probe(ours, transformers.AutoTokenizer.from_pretrained(folder))
            del ours  # Or both would be in memory at once.
            stock = getattr(transformers, self.stock_class())
            outputs = stock.from_pretrained(folder, dtype=torch.float32)(**inputs)
        compared = [key for key in outputs if "logits" in key] or ["last_hidden_state"]
        found = torch.cat([outputs[key].flatten() for key in compared])
        difference = float((found - expected.flatten()).abs().max())
        if not difference <= _TOLERANCE * max(1, float(expected.abs().max())):
            raise mismatch(f"gives logits that differ by {difference:.2g}")
        others = (own.check(folder / name, dtype) for name, own in self.companions().items())
        return max([difference, *others])


def _rounded(value: Tensor, dtype: str) -> Tensor:
    return value.to(DTYPES[dtype]) if value.is_floating_point() else value


def _look_up(names: TensorNames, ours: str) -> list[str]:
    """Return the other tool's names for the parts of one of our tensors."""
    key, ending = re.sub(r"\d+", "{}", ours), ""
    if key not in names:
        key, dot, kind = key.rpartition(".")
        ending = dot + kind
    found = names[key]
    numbers = re.findall(r"\d+", ours)
    return [name.format(*numbers) + ending for name in ([found] if type(found) is str else found)]


def mismatch(what: str) -> RunError:
    from transformers import __version__

    return RunError(
        f"From this export transformers {__version__} {what}, so nothing was written. "
        "Upgrade transformers and lmp; if that does not help, please report it."
    )

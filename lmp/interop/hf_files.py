"""Read the files of a published model, in a folder or on the Hub. None of its code is run."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmp.data.readers.hub import reason
from lmp.errors import InputError
from lmp.tensorfile import open_tensors
from lmp.terminal import log

_HUB = re.compile(r"hf:(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>.+))?")
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Part(NamedTuple):
    """This maps another tool's tensor to rows of an lmp tensor, which may be fused or padded."""

    theirs: str
    ours: str
    whole: tuple[int, ...]
    rows: slice

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.stop - self.rows.start, *self.whole[1:]


class Files:
    """This reads a published model's files from a local folder."""

    def __init__(self, source: str) -> None:
        self.label = source
        self._folder = Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111
        # The absolute path finds the same model later, from any working directory.
        self.source = str(self._folder)
        if not os.path.isdir(self._folder):  # noqa: PTH112
            raise InputError(
                f"{source} is not a folder. Give the name of a run, the folder of a Hugging Face "
                "model, or hf:ORG/MODEL for one on the Hub."
            )
        if self.find("manifest.json") and not self.find("config.json"):
            raise InputError(
                f'{source} is the folder of a run. Give its name, "{self._folder.name}", with '
                f"LMP_EXP_DIR={self._folder.parent} if that is not where your runs are."
            )

    @property
    def folder(self) -> Path:
        """Return the folder that has the files that have been found so far."""
        return self.get("config.json").parent

    def present(self, *names: str) -> dict[str, Any]:
        """Return those of these JSON files that the model has, by name."""
        return {name: self.json(name) for name in names if self.find(name)}

    def find(self, name: str) -> Path | None:
        return self._folder / name if (self._folder / name).is_file() else None

    def get(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise InputError(f"{self.label} has no {name}, so it is not a whole model.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.get(name).read_bytes())
        except OSError as error:
            raise InputError(f"Could not read {name} in {self.label}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} in {self.label} is not valid JSON: {error}.") from error
        if not isinstance(value, dict):
            raise InputError(f"{name} in {self.label} does not hold a JSON object.")
        return value


class HubFiles(Files):
    """This downloads each file only when needed, so a model that cannot be used costs little."""

    def __init__(self, source: str) -> None:
        if not (parts := _HUB.fullmatch(source)):
            raise InputError(f"{source} is not of the form hf:ORG/MODEL[@REVISION].")
        self.label, (self._name, self._revision) = source, parts.groups()
        # The Hub's cache keeps a revision's files in a folder named after its commit.
        self._revision = self.get("config.json").parent.name
        self.source = f"hf:{self._name}@{self._revision}"

    def find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        is_cached = try_to_load_from_cache(self._name, name, revision=self._revision)
        if name.endswith(".safetensors") and not is_cached:
            log.info(f"Downloading {name} of {self.label}.")
        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.label} is gated. Accept its licence on its page of the Hub, and then run "
                "`hf auth login`."
            ) from error
        except Exception as error:  # The library's errors share no narrower class.
            cause = error.__cause__ or error
            if name != "config.json" and self._is_absent(name, error):
                return None
            raise InputError(
                f"Could not fetch {name} of {self.label} ({reason(cause)}). Check the name and the "
                "connection. A private or gated model needs `hf auth login`."
            ) from error

    def _is_absent(self, name: str, error: Exception) -> bool:
        """Return whether a download failed because the model has no such file."""
        from huggingface_hub import try_to_load_from_cache

        # A mirror answers 404 without the header from which the library would know the reason.
        for one in (error, error.__cause__):
            if (response := getattr(one, "response", None)) is not None:
                return response.status_code == 404
        # Without a network, the cache may remember that the file is missing. If it has the
        # weights, which are fetched last, it has every other file of the model too.
        cached = partial(try_to_load_from_cache, self._name, revision=self._revision)
        weights = (cached(filename=own) for own in ("model.safetensors", _INDEX))
        return bool(cached(filename=name)) or any(isinstance(path, str) for path in weights)


def open_files(source: str) -> Files:
    return HubFiles(source) if source.startswith("hf:") else Files(source)


class Weights:
    """This reads the tensors of a published model, one at a time."""

    def __init__(self, files: Files, rename: Callable[[str], str] = str) -> None:
        self._label = files.label
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.parts: dict[str, list[Part]] = defaultdict(list)
        self.in_bf16 = True
        for path in weight_files(files):
            with open_tensors(path) as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    if view.get_dtype() not in _FLOATS and not name.endswith("_ids"):
                        raise InputError(f"{name} in {path} is quantized. Give the original model.")
                    self.in_bf16 &= view.get_dtype() == "BF16" or name.endswith("_ids")
                    self._places[rename(name)] = path, name
                    self._shapes[rename(name)] = tuple(view.get_shape())
        self.names = self._places.keys()

    def expect(self, parts: Iterable[Part], spare: Callable[[str], bool]) -> None:
        """Refuse missing, misshapen or extra tensors, before a model of that size is built."""
        unused = {name for name in self.names if not spare(name)}
        for part in parts:
            if (found := self._shapes.get(part.theirs)) != part.shape:
                problem = "is missing" if found is None else f"has shape {found}, not {part.shape}"
                raise InputError(
                    f"{self._label} does not fit its config.json: {part.theirs} {problem}."
                )
            unused.discard(part.theirs)
            self.parts[part.ours].append(part)
        if unused:
            raise InputError(f"{self._label} does not fit its config.json: {min(unused)} is extra.")

    def fetch(self, name: str, shape: tuple[int, ...]) -> Tensor:
        value = torch.zeros(shape, dtype=torch.bfloat16 if self.in_bf16 else torch.float32)
        for part in self.parts[name]:
            value[part.rows] = self.read(part.theirs)
        if not all(extreme.isfinite() for extreme in value.aminmax()):
            raise InputError(f"{self._label} is damaged: the weight {name} is not finite.")
        return value

    def read(self, name: str) -> Tensor:
        path, stored_name = self._places[name]
        with open_tensors(path) as file:
            return file.get_tensor(stored_name)


def weight_files(files: Files) -> list[Path]:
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

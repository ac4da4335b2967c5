"""A stored model of any origin, as its shape, its tokenizer and a way to fetch each weight."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lmp import models
from lmp.config.schema import Settings
from lmp.data.tokenizers import Tokenizer, load_tokenizer
from lmp.errors import InputError
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.models.network import Network

Fetch = Callable[[str, tuple[int, ...]], Tensor]
"""From a tensor's name and expected shape to its value."""


@dataclass(frozen=True)
class StoredModel:
    source: str
    """Names these very weights, whatever is trained or published later."""
    settings: Settings
    tokenizer: Tokenizer
    weight: Fetch
    names: Collection[str]
    """Of the weights that it has. A published encoder may lack its heads."""
    experiment: Experiment | None = None
    checkpoint: Checkpoint | None = None

    @property
    def name(self) -> str:
        """What to call it in public."""
        return self.experiment.name if self.experiment else Path(self.source).name.partition("@")[0]

    @torch.no_grad()
    def build(self, device: torch.device) -> Network:
        self.require_heads()
        model = models.build(self.settings, self.tokenizer.vocab_size)
        for name, parameter in model.named_parameters():
            parameter.copy_(self.weight(name, tuple(parameter.shape)))
        return model.to(device).eval().requires_grad_(False)

    def require_heads(self) -> None:
        needed = models.outline(self.settings, self.tokenizer.vocab_size).declarations()
        if self.experiment is None and needed.keys() - set(self.names):
            raise InputError(
                f"{self.source} is an encoder without a head that fills masks or gives labels. "
                "Fine-tune it first, as in lmp train DATA --task classify --init-from SOURCE."
            )


def open_stored(source: str, choice: str | None = None) -> StoredModel:
    """Open `NAME`, `NAME:CHECKPOINT`, a Hugging Face folder or `hf:ORG/MODEL`."""
    if source.startswith("hf:") or "/" in source or os.sep in source or source in (".", ".."):
        from lmp.interop.hf_import import open_published

        if choice not in (None, "last"):
            raise InputError(f"{source} is not a run, so it has no checkpoints to choose from.")
        return StoredModel(*open_published(source))
    name, _, suffix = source.partition(":")
    if suffix and choice:
        raise InputError(f'"{source}" already names a checkpoint. Leave out one of the two.')
    if not Experiment(name).has_run() and Path(name, "config.json").is_file():
        raise InputError(f'There is no run "{name}". For the folder of that name, write ./{name}')
    experiment = Experiment.existing(name)
    settings = experiment.settings()
    checkpoint, part = experiment.checkpoints.choose(suffix or choice or "last")
    pinned = f"{name}:{'average' if part == 'average' else checkpoint.progress.step}"
    weights = partial(checkpoint.tensor, part), checkpoint.names(part)
    return StoredModel(
        pinned, settings, run_tokenizer(experiment), *weights, experiment, checkpoint
    )


def run_tokenizer(experiment: Experiment) -> Tokenizer:
    tokenizer = load_tokenizer(experiment.tokenizer)
    if experiment.has_run() and tokenizer.fingerprint != experiment.manifest().tokenizer:
        raise InputError(
            f"{experiment.tokenizer} is not the tokenizer that this run was trained with. "
            "Restore it from a copy."
        )
    return tokenizer

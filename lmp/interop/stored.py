"""A stored model of any origin, as its shape, its tokenizer and a way to fetch each weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lmp.config.schema import Settings
from lmp.data.tokenizers import Tokenizer, load_tokenizer
from lmp.errors import InputError
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.models.transformer import Transformer

Fetch = Callable[[str, tuple[int, ...]], Tensor]
"""From a tensor's name and expected shape to its value."""


@dataclass(frozen=True)
class StoredModel:
    source: str
    """Names these very weights, whatever is trained or published later."""
    settings: Settings
    tokenizer: Tokenizer
    weight: Fetch
    experiment: Experiment | None = None
    checkpoint: Checkpoint | None = None

    @torch.no_grad()
    def build(self, device: torch.device) -> Transformer:
        model = Transformer(self.settings.model, self.tokenizer.vocab_size)
        for name, parameter in model.named_parameters():
            parameter.copy_(self.weight(name, tuple(parameter.shape)))
        return model.to(device).eval().requires_grad_(False)


def open_stored(source: str, choice: str | None = None) -> StoredModel:
    """Open `NAME` or `NAME:CHECKPOINT`."""
    name, _, suffix = source.partition(":")
    if suffix and choice:
        raise InputError(f'"{source}" already names a checkpoint. Leave out one of the two.')
    experiment = Experiment.existing(name)
    settings = experiment.settings()
    checkpoint, part = experiment.checkpoints.choose(suffix or choice or "last")
    pinned = f"{name}:{'average' if part == 'average' else checkpoint.progress.step}"
    weight = partial(checkpoint.tensor, part)
    return StoredModel(pinned, settings, run_tokenizer(experiment), weight, experiment, checkpoint)


def run_tokenizer(experiment: Experiment) -> Tokenizer:
    tokenizer = load_tokenizer(experiment.tokenizer)
    if experiment.has_run() and tokenizer.fingerprint != experiment.manifest().tokenizer:
        raise InputError(
            f"{experiment.tokenizer} is not the tokenizer that this run was trained with. "
            "Restore it from a copy."
        )
    return tokenizer

"""Open a stored model, whether it is an lmp run or was published for transformers.

Reading a published model needs no transformers, and runs none of the model's code.
"""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmp.config.catalog import draft
from lmp.config.overrides import rules_of
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.interop.hf_files import open_files
from lmp.models.base import Network
from lmp.settings import DataSettings, Overrides, Settings
from lmp.tasks.spec import (
    build_model,
    model_spec,
    open_dataset,
    outline,
    task_spec,
    tasks_and_models,
)
from lmp.tensorfile import Fetch
from lmp.terminal import log


@dataclass(frozen=True)
class StoredModel:
    source: str
    """This identifies these exact weights, whatever is trained or published later."""
    settings: Settings
    tokenizer: Tokenizer
    fetch: Fetch
    names: Collection[str]
    """These are the names of the stored weights. A published encoder may lack its heads."""
    experiment: Experiment | None = None
    checkpoint: Checkpoint | None = None

    @property
    def name(self) -> str:
        """Return the name to publish the model under."""
        return self.experiment.name if self.experiment else Path(self.source).name.partition("@")[0]

    @property
    def step(self) -> int:
        return self.checkpoint.state.step if self.checkpoint else 0

    def build(self, device: torch.device) -> Network:
        self.require_heads()
        return build_model(self.settings, self.tokenizer.vocab_size).load(self.fetch).to(device)

    def require_heads(self) -> None:
        needed = outline(self.settings, self.tokenizer.vocab_size).declarations
        if self.experiment is None and needed.keys() - set(self.names):
            raise InputError(
                f"{self.source} is an encoder without a head that fills masks or gives labels. "
                "Fine-tune it first, as in lmp train DATA --task classify --init-from SOURCE."
            )


def open_stored(source: str, choice: str | None = None) -> StoredModel:
    """Open `NAME`, `NAME:CHECKPOINT`, a Hugging Face folder or `hf:ORG/MODEL`."""
    if source.startswith("hf:") or "/" in source or os.sep in source or source in (".", ".."):
        if choice not in (None, "last"):
            raise InputError(f"{source} is not a run, so it has no checkpoints to choose from.")
        return _open_published(source)
    name, _, suffix = source.partition(":")
    if suffix and choice:
        raise InputError(f'"{source}" already names a checkpoint. Leave out one of the two.')
    if not Experiment(name).has_run() and Path(name, "config.json").is_file():
        raise InputError(f'There is no run "{name}". For the folder of that name, write ./{name}')
    experiment = Experiment.existing(name)
    experiment.warn_of_other_code(settings := experiment.settings())
    checkpoint, part = experiment.checkpoints.choose(suffix or choice or "last")
    pinned = f"{name}:{'average' if part == 'average' else checkpoint.state.step}"
    parts = {name: own for own in (part, "buffers") for name in checkpoint.names(own)}

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        return checkpoint.tensor(parts.get(name, part), name, shape)

    tokenizer = experiment.load_tokenizer()
    return StoredModel(pinned, settings, tokenizer, fetch, parts, experiment, checkpoint)


def _open_published(source: str) -> StoredModel:
    files = open_files(source)
    config = files.json("config.json")
    specs = {run: task_spec(run[0]).model_spec(run[1]) for run in tasks_and_models()}
    formats = {run: spec.format for run, spec in specs.items() if spec.format}
    (task, model), best = max(formats.items(), key=lambda item: item[1].claims(config))
    try:
        if not best.claims(config):
            known = dict.fromkeys(name for one in formats.values() for name in one.model_types)
            kind = json.dumps(config.get("model_type"))
            raise InputError(f"model_type is {kind}. Only these can be read: {', '.join(known)}.")
        settings = draft(best.overrides(config) | {"task.kind": task, "model.kind": model})
    except InputError as error:
        ours = r"\b(?:model|tokenizer)\.(\w+)"
        reason = re.sub(ours, lambda key: best.config_keys.get(key[1], key[1]), str(error))
        raise InputError(f"{source} cannot be imported. In its config.json, {reason}") from None
    tokenizer, weights = best.read(files, config, settings)
    return StoredModel(files.source, settings, tokenizer, weights.fetch, weights.parts.keys())


def as_task(stored: StoredModel, kind: str) -> StoredModel:
    """Return the model as one of another task with the same architecture, for other data."""
    old = stored.settings
    if kind == old.task.kind:
        return stored
    if task_spec(kind).architecture != task_spec(old.task.kind).architecture:
        raise InputError(f"A model of --task {old.task.kind} cannot be used for {kind}.")
    kept = {k: v for k, v in old.select().items() if k.startswith(("model.", "tokenizer."))}
    return replace(stored, settings=draft(kept | {"task.kind": kind}))


def for_scoring(
    stored: StoredModel, task: str | None, context: int | None, stride: int | None
) -> StoredModel:
    """Return a causal model with the task and the context that it is to be scored with.

    A published one defaults to the context of a run that starts from it, so that the two compare,
    unless the `stride` needs longer windows.
    """
    stored = as_task(stored, task or stored.settings.task.kind)
    settings, own = stored.settings, stored.settings.model.context
    if context is None:
        usual = model_spec(settings).imported_context
        context = own if stored.experiment or (stride or 0) > usual else min(own, usual)
    elif context < 1:
        raise InputError(f"The context must be at least 1, not {context}.")
    elif context > own:
        log.warning(f"This is longer than the context of {own:,} that the model was trained with.")
    model = settings.model.model_copy(update={"context": context})
    return replace(stored, settings=replace(settings, model=model))


def scored_data(stored: StoredModel, specs: list[str], given: Overrides) -> Any:
    """Return the data to score, as the validation part of a data set."""
    if unusable := [key for key in given if not rules_of(key).on_eval]:
        raise InputError(
            f"{min(unusable)} cannot be set for scoring. Give data settings only. "
            "A search is set by --beam and the penalties' flags."
        )
    settings, data = stored.settings, stored.settings.data
    spec = task_spec(settings.task.kind)
    if specs:
        reading = DataSettings(**data.model_dump(include={*spec.dataset.kept_for_scoring}))
        reading_settings = replace(settings, data=reading).select() | given
        settings = draft(reading_settings | {"data.train": [], "data.valid": specs})
        dataset = open_dataset(settings, scoring=True)
        dataset.report(given)
        prepared = dataset.tokenize(stored.tokenizer)
        for remark in prepared.remarks:
            log.warning(remark)
        return prepared
    if given or stored.experiment is None or not (data.train or data.valid):
        raise InputError(f"Give the DATA to score{', or --text' * spec.continues_prompts}.")
    # Given validation data is scored even when the training data is gone.
    part = "valid" if data.valid else "train"
    if data.valid:
        settings = replace(settings, data=data.model_copy(update={"train": [], "weights": []}))
    try:
        dataset = open_dataset(settings)
        if dataset.fingerprints()[part] != stored.experiment.manifest().data.get(part):
            raise InputError(f"{getattr(data, part)[0]} has changed since the run began.")
    except InputError as error:
        raise InputError(f"{error} Give the DATA to score instead.") from error
    return dataset.tokenize(stored.tokenizer)

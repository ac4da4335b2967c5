"""Open a stored model, whether it is an lmp run or was published for transformers.

Reading a published model needs no transformers, and runs none of the model's code.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lmp import kernels
from lmp.config.catalog import draft
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.experiment.scores import Scores
from lmp.hardware import host
from lmp.interop.hf_files import open_files
from lmp.models.base import Network
from lmp.settings import Settings
from lmp.tasks.spec import (
    build_model,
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
        network = build_model(self.settings, self.tokenizer.vocab_size).load(self.fetch).to(device)
        network.use_kernels(device.type == "cpu" and kernels.available("fp32"))
        host.keep_freed_memory()
        return network

    def require_heads(self) -> None:
        needed = outline(self.settings, self.tokenizer.vocab_size).declarations
        if self.experiment is None and needed.keys() - set(self.names):
            raise InputError(
                f"{self.source} is an encoder without a head that fills masks or gives labels. "
                "Fine-tune it first, as in lmp train DATA --task classify --init-from SOURCE."
            )


def open_stored(source: str, choice: str | None = None) -> StoredModel:
    """Open `RUN[:CHECKPOINT]` by its name or path, a Hugging Face folder or `hf:ORG/MODEL`."""
    if project.run_in(source) is None:
        if choice not in (None, "last"):
            raise InputError(f"{source} is not a run, so it has no checkpoints to choose from.")
        return _open_published(source)
    name, suffix = project.split_checkpoint(source)
    if suffix and choice:
        raise InputError(f'"{source}" already names a checkpoint. Leave out one of the two.')
    if not Experiment(name).has_run() and Path(name, "config.json").is_file():
        raise InputError(f'There is no run "{name}". For the folder of that name, write ./{name}')
    experiment = Experiment.existing(name)
    experiment.warn_of_other_code(experiment.settings())
    checkpoint, part = Scores(experiment).choose(suffix or choice)
    if not (suffix or choice):
        _announce_default(experiment, checkpoint)
    return open_checkpoint(experiment, checkpoint, part)


def _announce_default(experiment: Experiment, checkpoint: Checkpoint) -> None:
    step, last = checkpoint.state.step, experiment.checkpoints.steps()[-1]
    if step != last:
        which = f"its best checkpoint. The last is at step {last:,}"
    elif checkpoint.state.finished:
        which = "its last and best checkpoint"
    else:
        which = "its last checkpoint. The run is not finished"
    log.info(f"Using {experiment.name} at step {step:,}, {which}.")


def open_checkpoint(experiment: Experiment, checkpoint: Checkpoint, part: str) -> StoredModel:
    pinned = f"{experiment.reference}:{'average' if part == 'average' else checkpoint.state.step}"
    parts = {name: own for own in (part, "buffers") for name in checkpoint.names(own)}

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        return checkpoint.tensor(parts.get(name, part), name, shape)

    settings, tokenizer = experiment.settings(), experiment.load_tokenizer()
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

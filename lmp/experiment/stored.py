"""Open the model of a run. interop/published.py opens those that were trained elsewhere."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from lmp import kernels
from lmp.config.catalog import draft
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.checkpoints import UNTRAINED, Checkpoint
from lmp.experiment.folder import Experiment
from lmp.experiment.scores import Scores
from lmp.hardware import host
from lmp.models import lora
from lmp.models.base import Network
from lmp.settings import LoraSettings, Overrides, Settings
from lmp.tasks.spec import build_model, outline, task_spec
from lmp.tensorfile import Fetch
from lmp.terminal import log

# A larger published model is rounded to bf16 for scoring and generating.
_MOST_FP32_PARAMETERS = 5e8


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
    is_bf16: bool = False
    """If true, a published model's weights are stored in bf16."""

    @property
    def name(self) -> str:
        """Return the name to publish the model under."""
        return self.experiment.name if self.experiment else Path(self.source).name.partition("@")[0]

    @property
    def step(self) -> int:
        return self.checkpoint.state.step if self.checkpoint else 0

    @property
    def is_average(self) -> bool:
        return self.source.endswith(":average")

    @property
    def checksum(self) -> str:
        """Return the checksum of a run's weights."""
        assert self.checkpoint
        return self.checkpoint.checksums["average" if self.is_average else "model"]

    def build(self, device: torch.device) -> Network:
        self.require_heads()
        settings = self.settings
        if self._stays_in_16_bits():
            settings = replace(settings, lora=LoraSettings(rank=0, base_bits=16))
        network = build_model(settings, self.tokenizer.vocab_size).load(self.fetch).to(device)
        network.use_kernels(device.type == "cpu" and kernels.available("fp32"))
        host.keep_freed_memory()
        return network

    def _stays_in_16_bits(self) -> bool:
        if self.experiment:
            return False
        size = outline(self.settings, self.tokenizer.vocab_size).parameter_count()
        return self.is_bf16 or size > _MOST_FP32_PARAMETERS

    def merged(self, with_adapters: bool = True) -> "StoredModel":
        """Return the plain model that computes the same, or the one beneath the adapters."""
        if not self.settings.lora.rank:
            return self
        model = outline(self.settings, self.tokenizer.vocab_size)
        return replace(
            self,
            settings=replace(self.settings, lora=LoraSettings(rank=0)),
            fetch=lora.merging(model, self.fetch, with_adapters),
            names=set(self.names) - lora.added_names(model),
        )

    def require_heads(self) -> None:
        needed = outline(self.settings, self.tokenizer.vocab_size).declarations
        if self.experiment is None and needed.keys() - set(self.names):
            raise InputError(
                f"{self.source} is an encoder without a head that fills masks or gives labels. "
                "Fine-tune it first, as in lmp train DATA --task classify --init-from SOURCE."
            )


def open_run(source: str, choice: str | None = None) -> StoredModel:
    """Open `RUN[:CHECKPOINT]` by its name or path."""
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
    names = {name for kind in (part, *UNTRAINED) for name in checkpoint.names(kind)}
    fetch = partial(checkpoint.weight, trained=part)
    settings, tokenizer = experiment.settings(), experiment.load_tokenizer()
    return StoredModel(pinned, settings, tokenizer, fetch, names, experiment, checkpoint)


def as_task(stored: StoredModel, kind: str, more: Overrides | None = None) -> StoredModel:
    """Return the model as one of another task with the same architecture, for other data."""
    old = stored.settings
    if kind == old.task.kind:
        return stored
    if task_spec(kind).architecture != task_spec(old.task.kind).architecture:
        raise InputError(f"A model of --task {old.task.kind} cannot be used for {kind}.")
    kept = {
        k: v for k, v in old.select().items() if k.startswith(("model.", "lora.", "tokenizer."))
    }
    own = draft({"task.kind": kind, "model.kind": old.model.kind}).select()
    kept = {key: value for key, value in kept.items() if key in own}
    return replace(stored, settings=draft(kept | {"task.kind": kind} | (more or {})))

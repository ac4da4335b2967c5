"""Planning the rest of a run that exists, and refusing what would make it another run."""

import shlex

from lmp.config import changes, kinds, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings
from lmp.data.datasets import Dataset, open_dataset
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.interop.stored import run_tokenizer
from lmp.terminal import log
from lmp.training import hosts, origins
from lmp.training.plan import Plan, facts_of
from lmp.training.resolution import choose_execution
from lmp.training.sizing import Facts


def continued_settings(given: Layer, experiment: Experiment) -> Settings:
    """The stored settings, with those of `given` that may change. What is left out stays."""
    stored, first = layers.as_layer(experiment.settings()), experiment.manifest().request
    new = {
        key: value
        for key, value in given.items()
        if value not in (stored.get(key), "auto") and not _same_request(key, value, first, stored)
    }
    defining = changes.fixed(stored).keys() | {layers.TIME}
    if lines := changes.differences(
        first | {k: v for k, v in stored.items() if v is not None}, new, defining
    ):
        raise _another_run(experiment, "other settings", lines)
    return layers.validate(layers.merge(stored, new))


def _same_request(key: str, value: object, first: Layer, stored: Layer) -> bool:
    """Whether `value` led to the stored setting, though it is spelled differently there."""
    if key == "train.batch_tokens" and stored["task.kind"] in kinds.RUNNING_TEXT:
        return value == stored["train.batch_size"] * stored["model.context"]
    return value == first.get(key) and key in changes.fixed(stored).keys() | {layers.TIME}


def same_dataset(settings: Settings, experiment: Experiment) -> Dataset:
    """The text that the run began with, which may have moved."""
    dataset = open_dataset(settings)
    _refuse_changed_text(dataset, settings, experiment)
    return dataset


def _refuse_changed_text(dataset: Dataset, settings: Settings, experiment: Experiment) -> None:
    stored, found = experiment.manifest().data, dataset.fingerprints()
    lines = [
        f"  data.{part} ({', '.join(getattr(settings.data, part)) or 'held out'}): "
        f"text_sha256 {hosts.short(stored.get(part, []))} -> {hosts.short(found[part])}"
        for part in found
        if found[part] != stored.get(part)
    ]
    if lines:
        raise _another_run(experiment, "other text", lines)
    settings.data.train, settings.data.valid = dataset.locations().values()


def plan_resumption(
    settings: Settings,
    places: Layer,
    experiment: Experiment,
    checkpoint: Checkpoint | None,
    strategy: Strategy,
) -> Plan:
    kinds.refuse_strategy(settings.task.kind, strategy.layout.stages)
    dataset = hosts.own_dataset(settings, places, strategy)
    if strategy.is_main:
        _refuse_changed_text(dataset, settings, experiment)
    hosts.refuse_other_text(dataset, strategy)
    tokenizer = hosts.broadcast_tokenizer(
        run_tokenizer(experiment) if strategy.is_main else None, strategy
    )
    data = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))
    origin = None
    if strategy.is_main:
        _fit_to_machine(settings, experiment, facts_of(data, tokenizer, strategy.layout))
        origin = None if checkpoint else origins.open_origin(layers.as_layer(settings))
    return Plan(strategy.broadcast(settings), tokenizer, dataset, data, origin, checkpoint)


def _fit_to_machine(settings: Settings, experiment: Experiment, facts: Facts) -> None:
    train = settings.train
    if train.device == experiment.settings().train.device and not devices.is_present(train.device):
        log.warning(f"This machine has no {train.device} device, so another is chosen.")
        train.device = train.precision = train.compile = train.kernels = "auto"
        train.micro_batch_size = None
    choose_execution(settings, facts)


def _another_run(experiment: Experiment, what: str, lines: list[str]) -> InputError:
    name = shlex.quote(experiment.name)
    return InputError(
        "\n".join([f'The run "{experiment.name}" was started with {what}:', *lines])
        + f"\nTo go on as it began: lmp train --name {name}. To change it, choose another "
        f"--name, with --branch-from {name} to keep what it has learned."
    )

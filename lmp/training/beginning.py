"""Planning a new run."""

from lmp.config import kinds, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, TokenizerSettings, chosen
from lmp.data.datasets import Dataset
from lmp.data.tokenizers import MOST_PIECES, Tokenizer, default_vocab_size
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.terminal import log
from lmp.training import hosts, origins
from lmp.training.plan import Plan, facts_of
from lmp.training.resolution import refuse_contradictions, resolve
from lmp.training.timing import Clock
from lmp.training.trainer import Trainer


def plan_beginning(
    given: Layer, places: Layer, experiment: Experiment, strategy: Strategy, began: float
) -> Plan:
    origin, ready, done = None, None, 0
    if strategy.is_main:
        if origin := origins.open_origin(given):
            given = origins.inherit(given, origin)
            done = chosen(origin.checkpoint).progress.step if "train.branch_from" in given else 0
        given = kinds.with_defaults(given)
        ready = origins.ready_tokenizer(given, experiment, origin)
    given, done = strategy.broadcast((given, done))
    refuse_contradictions(given)
    kinds.refuse_strategy(kinds.named(given)[0], strategy.layout.stages)
    devices.choose_device(given.get("train.device", "auto"))  # refuses one that is missing
    dataset = hosts.own_dataset(layers.validate(given), places, strategy)
    hosts.refuse_other_text(dataset, strategy)
    for line in dataset.describe():
        log.info(f"Read {line}")
    given = strategy.run_on_main(lambda: origins.with_labels(dataset.implied(), origin) | given)

    clock = Clock(given, began, strategy) if layers.TIME in given else None
    # Every process takes part in asking the clock.
    request = _tokenizer_request(given, dataset, clock) if strategy.broadcast(not ready) else None
    if strategy.is_main and request:
        ready = _new_tokenizer(dataset, request)
    tokenizer = hosts.broadcast_tokenizer(ready[0] if ready else None, strategy)
    data = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))
    if strategy.is_main:
        dataset.warn_of_overlap(data)

    def build(settings: Settings) -> Trainer:
        return Trainer(settings, tokenizer, data, strategy)

    given = strategy.run_on_main(lambda: layers.merge(given, chosen(ready)[1], dataset.locations()))
    facts = facts_of(data, tokenizer, strategy.layout)
    if clock:
        settings = strategy.broadcast(clock.settings(given, facts, done, build))
    else:
        settings = strategy.run_on_main(lambda: resolve(given, facts))
    if chosen(settings.train.steps) <= done:
        raise InputError(
            f"The branch starts at step {done:,}, and its budget counts from step 0. "
            f"Give more than that, such as --steps {2 * done}."
        )
    return Plan(settings, tokenizer, dataset, data, origin)


def _tokenizer_request(given: Layer, dataset: Dataset, clock: Clock | None) -> TokenizerSettings:
    settings = layers.validate(given).tokenizer
    if not settings.vocab_size and (clock or dataset.vocabulary_factor > 1):
        size = sum(corpus.stats.bytes for corpus in dataset.train)
        most = clock.vocabulary(size) if clock else MOST_PIECES
        factor = dataset.vocabulary_factor
        settings.vocab_size = default_vocab_size(settings.kind, dataset.train, most, factor)
    return settings


def _new_tokenizer(dataset: Dataset, settings: TokenizerSettings) -> tuple[Tokenizer, Layer]:
    tokenizer = dataset.train_tokenizer(settings)
    return tokenizer, {"tokenizer.vocab_size": tokenizer.settings.vocab_size}

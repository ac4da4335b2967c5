"""Planning a new run."""

from lmp.config import layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, TokenizerSettings, chosen
from lmp.data.dataset import Dataset
from lmp.data.tokenizers import Tokenizer, default_vocab_size, train_tokenizer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.parallel.single import Strategy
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
    if strategy.leads:
        if origin := origins.open_origin(given):
            given = origins.inherit(given, origin)
            done = chosen(origin.checkpoint).progress.step if "train.branch_from" in given else 0
        ready = origins.ready_tokenizer(given, experiment, origin)
    given, done = strategy.agree((given, done))
    refuse_contradictions(given)
    devices.choose_device(given.get("train.device", "auto"))  # refuses one that is missing
    dataset = hosts.own_dataset(layers.validate(given).data, places, strategy)
    hosts.refuse_other_text(dataset, strategy)
    for corpus in dataset.train + dataset.valid:
        log.info(f"Read {corpus.describe()}")

    clock = Clock(given, began, strategy) if layers.TIME in given else None
    request = _tokenizer_request(given, dataset, clock)
    if strategy.leads and not ready:
        ready = _new_tokenizer(dataset, request)
    tokenizer = hosts.leaders_tokenizer(ready[0] if ready else None, strategy)
    streams = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))
    if strategy.leads:
        dataset.warn_of_overlap(streams)

    def build(settings: Settings) -> Trainer:
        return Trainer(settings, tokenizer, streams, strategy)

    given = strategy.decide(lambda: layers.merge(given, chosen(ready)[1], dataset.locations()))
    facts = facts_of(streams, tokenizer, strategy.layout)
    if clock:
        settings = strategy.agree(clock.settings(given, facts, done, build))
    else:
        settings = strategy.decide(lambda: resolve(given, facts))
    if chosen(settings.train.steps) <= done:
        raise InputError(
            f"The branch starts at step {done:,}, and its budget counts from step 0. "
            f"Give more than that, such as --steps {2 * done}."
        )
    return Plan(settings, tokenizer, dataset, streams, origin)


def _tokenizer_request(given: Layer, dataset: Dataset, clock: Clock | None) -> TokenizerSettings:
    settings = layers.validate(given).tokenizer
    if clock and not settings.vocab_size:
        most = clock.vocabulary(sum(corpus.survey.bytes for corpus in dataset.train))
        settings.vocab_size = default_vocab_size(settings.kind, dataset.train, most)
    return settings


def _new_tokenizer(dataset: Dataset, settings: TokenizerSettings) -> tuple[Tokenizer, Layer]:
    tokenizer = train_tokenizer(dataset.train, settings)
    return tokenizer, {"tokenizer.vocab_size": tokenizer.settings.vocab_size}

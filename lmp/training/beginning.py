"""Planning a new run."""

from lmp.config import layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.data.dataset import Dataset
from lmp.data.tokenizers import Tokenizer, default_vocab_size, train_tokenizer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.parallel.single import Strategy
from lmp.terminal import log
from lmp.training import origins
from lmp.training.plan import Plan, facts_of
from lmp.training.resolution import resolve
from lmp.training.timing import Clock
from lmp.training.trainer import Trainer


def plan_beginning(given: Layer, experiment: Experiment, strategy: Strategy, began: float) -> Plan:
    origin, done = origins.open_origin(given), 0
    if origin:
        given = origins.inherit(given, origin)
        done = chosen(origin.checkpoint).progress.step if "train.branch_from" in given else 0
    ready = origins.ready_tokenizer(given, experiment, origin)
    dataset = Dataset(layers.validate(given).data)
    for corpus in dataset.train + dataset.valid:
        log.info(f"Read {corpus.describe()}")

    clock = Clock(given, began, strategy) if layers.TIME in given else None
    tokenizer, description = ready or _new_tokenizer(given, dataset, clock)
    streams = dataset.tokenize(tokenizer)
    dataset.warn_of_overlap(streams)

    def build(settings: Settings) -> Trainer:
        return Trainer(settings, tokenizer, streams, strategy)

    given = layers.merge(given, description, dataset.locations())
    facts = facts_of(streams, tokenizer, strategy.processes)
    settings = clock.settings(given, facts, done, build) if clock else resolve(given, facts)
    if chosen(settings.train.steps) <= done:
        raise InputError(
            f"The branch starts at step {done:,}, and its budget counts from step 0. "
            f"Give more than that, such as --steps {2 * done}."
        )
    return Plan(settings, tokenizer, dataset, streams, origin)


def _new_tokenizer(given: Layer, dataset: Dataset, clock: Clock | None) -> tuple[Tokenizer, Layer]:
    settings = layers.validate(given).tokenizer
    if clock and not settings.vocab_size:
        most = clock.vocabulary(sum(corpus.survey.bytes for corpus in dataset.train))
        settings.vocab_size = default_vocab_size(settings.kind, dataset.train, most)
    tokenizer = train_tokenizer(dataset.train, settings)
    return tokenizer, {"tokenizer.vocab_size": tokenizer.settings.vocab_size}

"""Decide everything about a run before anything is written, so that bad input costs nothing.

`lmp train novels/ --time 60s` goes through these stages of `plan_new_run`:

1. Inherit from the parent model, if there is one, and refuse settings that contradict each other.
2. Read the text, or as large a sample of it as the time can use: 60 MB, say.
3. Train a tokenizer whose vocabulary suits the text and the time, and tokenize: 14M tokens.
4. Turn the time into steps. `TimeBudget` finds the most tokens that the model which the sizing rule
   picks for them can get through, at this machine's speed: 950 steps of a 4M model.
5. Fill in what is still open, from the learning rates to the micro-batch size.

The main process makes every choice. Each host reads the text for itself, and nothing else.
"""

import math
import shlex
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

from lmp.config import effects
from lmp.config.catalog import TIME, draft
from lmp.config.overrides import merge, rules_of
from lmp.data.dataset import Dataset, Prepared, local_bytes, text_differences
from lmp.data.readers.source import READER_VERSION
from lmp.data.tokenizers import MAX_VOCAB_SIZE, default_vocab_size
from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.layout import Layout
from lmp.distributed.strategy import Strategy
from lmp.errors import InputError
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.experiment.stored import StoredModel
from lmp.hardware import devices
from lmp.planning import Request, adapters, autoconfig, init_from
from lmp.planning.time_budget import TimeBudget
from lmp.settings import Draft, Overrides, Settings, TokenizerSettings, differences, without_none
from lmp.tasks.context import fitting_context
from lmp.tasks.sizing import BYTES_PER_TOKEN, DataStats
from lmp.tasks.spec import model_spec, open_dataset, sizing_for, task_spec
from lmp.terminal import log
from lmp.training.trainer import Trainer


@dataclass(frozen=True)
class Plan:
    settings: Settings
    tokenizer: Tokenizer
    dataset: Dataset
    data: Prepared
    stats: DataStats
    """These describe `data`, or the larger corpus that a dry run assumes."""
    parent: StoredModel | None = None
    """The initial weights come from this model, if any. Only the main process has it."""
    checkpoint: Checkpoint | None = None
    """This is the run's own newest checkpoint, if it has one."""
    budget: TimeBudget | None = None
    """A new run with `--time` has one."""

    @cached_property
    def step_tokens(self) -> float:
        return sizing_for(self.settings, self.stats).batch_shape().tokens


def plan_new_run(
    request: Request, places: Overrides, experiment: Experiment, strategy: Strategy
) -> Plan:
    given, parent, tokenizer, done = request.given, None, None, 0
    if strategy.is_main:
        if parent := init_from.open_parent(given):
            given = init_from.inherit(given, parent)
            done = parent.step if "train.branch_from" in given else 0
        tokenizer, its_settings = init_from.ready_tokenizer(given, experiment, parent)
        given = merge(given, its_settings)
    given, done, needs_tokenizer = strategy.broadcast((given, done, tokenizer is None))
    seconds, settings = given.get(TIME), draft(given)
    if model_spec(settings).needs_parent and not (settings.train.init_from or done):
        raise InputError(f"--model {settings.model.kind} needs --init-from a published model.")
    chooses_context = not {"model.context", "train.branch_from"} & request.given.keys()
    effects.refuse_idle(request.demanded, [effects.Run(settings)])
    autoconfig.refuse_contradictions(settings)
    _refuse_layout(settings, strategy.layout)
    if request.given.get("train.weight_stashing") and strategy.layout.strategy != "pipeline":
        raise InputError("train.weight_stashing needs train-ddp --strategy pipeline. Leave it out.")
    if not strategy.layout.gpu:
        devices.choose_device(settings.train.device)  # This raises if the device is missing.

    budget = TimeBudget(settings, seconds, request, strategy) if seconds else None
    if budget and not (done or request.assumed):
        budget.limit_reading(settings)

    dataset = _open_on_each_host(settings, places, strategy)
    dataset.report(request.given)
    if strategy.is_main:
        dataset.fill_settings(settings, parent.settings if parent else None)
        settings.data.train, settings.data.valid = dataset.locations().values()
    settings = dataset.settings = strategy.broadcast(settings)

    size = sum(corpus.stats.bytes for corpus in dataset.train)
    scale = request.assumed.scale(size) if request.assumed else 1.0
    if needs_tokenizer:
        # Every process must make this call, since the time budget broadcasts the time left.
        whole = local_bytes(dataset.sources.train) if settings.data.sample_bytes else size
        wanted = _tokenizer_settings(settings, dataset, budget, max(scale, whole / size))
        tokenizer = dataset.train_tokenizer(wanted) if strategy.is_main else None
    tokenizer = _broadcast_tokenizer(tokenizer, strategy)
    settings.tokenizer.vocab_size = tokenizer.settings.vocab_size
    if chooses_context and settings.model.context:
        context = strategy.run_on_main(lambda: _context(settings, dataset, tokenizer, parent))
        settings.model.context = context
    data = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))

    stats = DataStats.of(data, tokenizer.vocab_size)
    if scale > 1:  # The whole corpus would fill a subword vocabulary, though its sample may not.
        grows = needs_tokenizer and settings.tokenizer.kind in ("bpe", "unigram")
        vocab_size = (grows and settings.tokenizer.vocab_size) or stats.vocab_size
        stats = replace(
            stats, train_tokens=round(scale * stats.train_tokens), vocab_size=vocab_size
        )
    choice = partial(adapters.chosen, settings, request.given, parent, stats, strategy.layout)
    settings = strategy.run_on_main(choice)
    if budget:
        build = partial(Trainer, tokenizer=tokenizer, data=data, strategy=strategy)
        settings = budget.fill(settings, stats, done, build)
    settings = strategy.run_on_main(lambda: autoconfig.resolve(settings, stats, strategy.layout))
    effects.refuse_idle(request.demanded, [effects.Run(settings, stats.vocab_size)])
    if settings.train.steps <= done:
        raise InputError(
            f"The branch starts at step {done:,}, and its budget counts from step 0. "
            f"Give more than that, such as --steps {2 * done}."
        )
    if parent and done:
        init_from.warn_of_lr_jump(parent, settings)
    return Plan(settings, tokenizer, dataset, data, stats, parent, budget=budget)


def _context(
    draft: Draft, dataset: Dataset, tokenizer: Tokenizer, parent: StoredModel | None
) -> int:
    lengths = dataset.example_lengths(tokenizer)
    return fitting_context(lengths, draft, init_from.published_context(parent))


def _tokenizer_settings(
    draft: Draft, dataset: Dataset, budget: TimeBudget | None, scale: float
) -> TokenizerSettings:
    settings = draft.tokenizer.model_copy()
    if settings.vocab_size:
        return settings
    usual, most = default_vocab_size(settings.kind, dataset.train), MAX_VOCAB_SIZE
    size = round(scale * sum(corpus.stats.bytes for corpus in dataset.train))
    tokens = size // BYTES_PER_TOKEN + 1
    if budget:
        draft = budget.with_tokens(draft, guess := DataStats(tokens, 1, vocab_size=4096))
        most = sizing_for(draft, guess).max_vocab_size(draft.train.tokens or 0)
    factor = sizing_for(draft, DataStats(tokens, 1, usual)).vocabulary_factor()
    factor *= 2 ** round(math.log2(scale) / 2)
    chosen = default_vocab_size(settings.kind, dataset.train, most, factor)
    settings.vocab_size = None if chosen == usual else chosen
    return settings


def _refuse_layout(settings: Draft, layout: Layout) -> None:
    task, most = settings.task.kind, task_spec(settings.task.kind).max_stages
    if layout.stages > most == 1:
        raise InputError(f"--task {task} cannot run as a pipeline. Use --strategy ddp or fsdp.")
    if layout.stages > most:
        raise InputError(
            f"A model of --task {task} can be cut into {most} stages, not {layout.stages}. "
            f"Give --stages {most}, and a number of processes that is a multiple of that."
        )


def _open_on_each_host(settings: Draft, places: Overrides, strategy: Strategy) -> Dataset:
    """Open the run's text, which this host may have been told to find in other `places`."""
    moved = {key.removeprefix("data."): value for key, value in places.items()}

    def read() -> Dataset:
        dataset = open_dataset(replace(settings, data=settings.data.model_copy(update=moved)))
        dataset.fingerprints()
        return dataset

    dataset = strategy.first_on_each_host(read)
    (first, wanted), *others = strategy.by_host(dataset.fingerprints()).items()
    for host, found in others:
        if lines := text_differences(wanted, found):
            heading = f"The text on {host} differs from that on {first}:"
            raise InputError("\n".join([heading, *lines, "Copy the same files to every host."]))
    return dataset


def _broadcast_tokenizer(tokenizer: Tokenizer | None, strategy: Strategy) -> Tokenizer:
    recipe = (type(tokenizer), tokenizer.settings, tokenizer.model) if tokenizer else None
    kind, settings, model = strategy.broadcast(recipe)  # type: ignore[misc]
    return tokenizer or kind(settings, model)


def continued_settings(given: Overrides, experiment: Experiment) -> Settings:
    """Return the stored settings, updated with those in `given` that may change on resume."""
    settings, first = experiment.settings(), experiment.manifest().request
    stored = without_none(settings.select())
    fixed = {key for key in given if rules_of(key).on_resume == "fixed"} | {*settings.defining()}
    # The first request led to the stored settings, though it may have spelled them differently.
    same = {key: value for key, value in first.items() if key in fixed}
    if task_spec(settings.task.kind).running_text:
        same["train.batch_tokens"] = stored["train.batch_size"] * settings.model.context
    new = {k: v for k, v in given.items() if v not in (stored.get(k), same.get(k), "auto")}
    if lines := differences(_as_typed(first | stored), _as_typed(new), fixed):
        raise _another_run(experiment, "other settings", lines)
    return draft(merge(stored, new))


def _as_typed(settings: Overrides) -> Overrides:
    return settings | ({TIME: f"{settings[TIME]:.12g}s"} if settings.get(TIME) else {})


def refuse_changed_text(dataset: Dataset, settings: Settings, experiment: Experiment) -> None:
    """Raise if the text has changed. If it has only moved, record its location in `settings`."""
    if lines := text_differences(experiment.manifest().data, dataset.fingerprints()):
        sources = ", ".join(settings.data.train + settings.data.valid)
        if experiment.manifest().reader_version < READER_VERSION:  # The caller explains this.
            raise InputError("\n".join([f"The text of {sources} is not the run's:", *lines]))
        raise _another_run(experiment, f"other text than is now in {sources}", lines)
    settings.data.train, settings.data.valid = dataset.locations().values()


def plan_resumed_run(
    settings: Settings,
    newest: Checkpoint | None,
    places: Overrides,
    experiment: Experiment,
    strategy: Strategy,
) -> Plan:
    _refuse_layout(settings, strategy.layout)
    with experiment.explaining_corrected_reading() if strategy.is_main else nullcontext():
        dataset, tokenizer, parent = _open_on_each_host(settings, places, strategy), None, None
        if strategy.is_main:
            refuse_changed_text(dataset, settings, experiment)
    if strategy.is_main:
        dataset.report({})
        tokenizer = experiment.load_tokenizer()
    tokenizer = _broadcast_tokenizer(tokenizer, strategy)
    data = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))
    stats = DataStats.of(data, tokenizer.vocab_size)
    if strategy.is_main:
        device = settings.train.device
        if device == experiment.settings().train.device and not devices.is_present(device):
            log.warning(f"This machine has no {device} device, so another is chosen.")
            autoconfig.forget_execution(settings)
        autoconfig.choose_execution(settings, stats, strategy.layout)
        parent = None if newest else init_from.open_parent(settings.select())
    return Plan(strategy.broadcast(settings), tokenizer, dataset, data, stats, parent, newest)


def _another_run(experiment: Experiment, what: str, lines: list[str]) -> InputError:
    name = shlex.quote(experiment.name)
    return InputError(
        "\n".join([f'The run "{experiment.name}" was started with {what}:', *lines])
        + f"\nTo go on as it began: lmp train --name {name}. To change it, choose another "
        f"--name, with --branch-from {name} to keep what it has learned, or delete it with "
        "--replace."
    )

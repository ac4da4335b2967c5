"""Refuse a setting that the user gives and that can have no effect.

`NEEDS` says what each setting needs of the rest of the run, and `_COMMANDS` which settings the
commands that do not train can use. `catalog.draft` refuses a setting that the task or the model
lacks, and `dataset.refuse_unused` one that only reading the data can show to be idle.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmp.config.catalog import SHARED, declaration
from lmp.config.plugins import OPTIMIZERS
from lmp.errors import InputError
from lmp.settings import Draft, Overrides, without_none
from lmp.tasks.spec import outline

if TYPE_CHECKING:
    from lmp.models.base import Network


@dataclass(frozen=True)
class Run:
    """A run that is being planned. Its automatic settings may still be None."""

    settings: Draft[Any, Any]
    vocab_size: int | None = None

    def model_may_have(self, part: Callable[["Network"], object]) -> bool:
        return not self.vocab_size or bool(part(outline(self.settings, self.vocab_size)))


@dataclass(frozen=True)
class Need:
    text: str
    """This completes "It needs"."""
    is_met: Callable[[Run], object]
    """This is true while the need may yet be met."""
    decided_by: tuple[str, ...] = ()
    """A later override of one of these excuses a config file that gives the setting."""
    only_if_true: bool = False
    """The other values of the setting ask for nothing."""


def _optimizers(*kinds: str, or_sparse_tables: bool = False) -> Need:
    def is_met(run: Run) -> bool:
        optim = run.settings.optim
        is_plug_in = OPTIMIZERS[optim.kind] is not None  # It may read any setting.
        has_rmsprop = or_sparse_tables and optim.sparse_tables is not False
        return optim.kind in kinds or is_plug_in or has_rmsprop

    text = f"optim.kind {' or '.join(kinds)}" + ", or optim.sparse_tables" * or_sparse_tables
    return Need(text, is_met, ("optim.kind", "optim.sparse_tables"))


def _schedules(*kinds: str) -> Need:
    text = f"schedule.kind {' or '.join(kinds)}"
    return Need(text, lambda run: run.settings.schedule.kind in kinds, ("schedule.kind",))


def _parameters(role: str, text: str) -> Need:
    def has_role(network: "Network") -> bool:
        trained = (name for name, own in network.declarations.items() if own.requires_grad)
        roles = network.roles()
        return any(roles[name] == role for name in trained)

    def is_met(run: Run) -> bool:
        return run.model_may_have(has_role)

    decided_by = "task.kind", "model.kind", "model.tied", "train.init_from", "lora.rank"
    return Need(f"{text}, and that LoRA does not freeze it", is_met, decided_by)


def _cuts_again(run: Run) -> bool:
    schedule = run.settings.schedule
    return schedule.kind == "multistep" and schedule.decay_count > 1


def _starts_anew(run: Run) -> bool:
    return not (run.settings.train.init_from or run.settings.train.branch_from)


_ADAMS = ("muon", "adamw", "adam")
_WARMUP = ("schedule.warmup_steps", "schedule.warmup_ratio", "schedule.warmup_epochs")
_BUCKETS = Need(
    "task.batching buckets",
    lambda run: run.settings.task.batching in (None, "buckets"),
    ("task.batching",),
)
_ADAPTERS = Need(
    "--init-from, and a lora.rank above 0",
    lambda run: run.settings.lora.rank != 0 and not _starts_anew(run),
    ("lora.rank",),
)
NEEDS = {
    "data.weights": Need(
        "several training sources",
        lambda run: len(run.settings.data.train) > 1,
    ),
    "task.buckets": _BUCKETS,
    "task.bucket_widths": _BUCKETS,
    "optim.embedding_lr_scale": _parameters(
        "embedding", "an embedding that is not tied to the head, which optim.head_lr_scale governs"
    ),
    "optim.head_lr_scale": _parameters("head", "a model with a head"),
    "lora.alpha": _ADAPTERS,
    "lora.base_bits": _ADAPTERS,
    "optim.vector_lr_scale": _parameters("vector", "a model with norm weights or biases"),
    "optim.betas": _optimizers(*_ADAMS, or_sparse_tables=True),
    "optim.eps": _optimizers(*_ADAMS, or_sparse_tables=True),
    "optim.bias_correction": _optimizers(*_ADAMS),
    "optim.momentum": _optimizers("muon", "sgd"),
    "schedule.start_lr": Need(
        "a warmup, as schedule.warmup_steps gives",
        lambda run: run.settings.schedule.warmup_steps != 0,
        _WARMUP,
    ),
    "schedule.min_lr": _schedules("wsd", "cosine", "square"),
    "schedule.decay_ratio": _schedules("wsd"),
    "schedule.decay_start": _schedules("multistep"),
    "schedule.decay_interval": Need(
        "schedule.kind multistep, with more than one cut",
        _cuts_again,
        ("schedule.kind", "schedule.decay_count"),
    ),
    "schedule.decay_count": _schedules("multistep"),
    "schedule.decay_factor": _schedules("multistep"),
    "train.start_from_counts": Need(
        "a run that starts from no other model",
        _starts_anew,
        ("train.init_from", "train.branch_from"),
        only_if_true=True,
    ),
    "train.keep_optimizer": Need(
        "--init-from", lambda run: run.settings.train.init_from, only_if_true=True
    ),
    "train.compile": Need(
        "a C++ compiler, or on a GPU Triton and gcc",
        lambda run: run.settings.train.compile,
        only_if_true=True,
    ),
    "train.kernels": Need(
        "a CPU, no train.compile, and a C++ compiler that works, which lmp doctor checks",
        lambda run: run.settings.train.kernels,
        ("train.device", "train.compile"),
        only_if_true=True,
    ),
    "train.recompute": Need(
        "a model that is made of blocks, which a plug-in's plain module is not",
        lambda run: run.model_may_have(lambda network: network.all_blocks()),
        ("model.kind",),
        only_if_true=True,
    ),
}

_READING = ("train", "field", "encoding", "document", "separator", "skip_bad", "keep_secrets")
_LEARNING = ("kind", "vocab_size", "min_count", "lowercase", "nfkc", "line_ends")
_PREPARING = {*(f"data.{name}" for name in _READING), *(f"tokenizer.{name}" for name in _LEARNING)}
_COMMANDS = {
    "prepare": _PREPARING,
    "tokenize": _PREPARING | {"data.max_documents", "data.max_bytes", "data.keep_apart"},
}


def refuse_for_command(command: str, given: Overrides) -> None:
    for key in given:
        if key not in _COMMANDS[command]:
            raise InputError(f"{key} has no effect on lmp {command}. Give it to lmp train instead.")


def demanded(config: Overrides, flags: Overrides, varied: Collection[str] = ()) -> Overrides:
    """Return the settings that must have an effect, of those in a config file and in the flags.

    A recipe demands nothing, and nor does a list of all settings, such as a run's config.toml.
    Another file does not demand a default, or a setting that the flags may have made idle.
    """
    flags = without_none(flags)
    later = {*flags, *varied}
    from_file = {
        key: value
        for key, value in config.items()
        if key in NEEDS and value != _default(key) and not later & {*NEEDS[key].decided_by}
    }
    from_flags = {key: value for key, value in flags.items() if key in NEEDS}
    return ({} if _lists_all(config) else from_file) | ({} if _lists_all(flags) else from_flags)


def _lists_all(given: Overrides) -> bool:
    """A run's config.toml leaves out a few settings, and a typed file nearly all."""
    return 2 * len(given) > sum(len(section.model_fields) for section in SHARED.values())


def _default(key: str) -> Any:
    section, name = declaration(key)
    return section.model_fields[name].default


def refuse_idle(given: Overrides, runs: Sequence[Run]) -> None:
    """Raise if one of the `given` settings has an effect on none of the `runs`."""
    for key, value in given.items():
        need = NEEDS.get(key)
        if need is None or (need.only_if_true and value is not True):
            continue
        if not any(map(need.is_met, runs)):
            raise InputError(f"{key} has no effect here: it needs {need.text}. Leave it out.")

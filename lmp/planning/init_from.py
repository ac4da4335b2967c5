"""Decide what a new run inherits from its parent, the model that it starts or branches from."""

from lmp.config.catalog import draft
from lmp.config.overrides import flatten, merge
from lmp.data.prepared import prepared_tokenizer
from lmp.data.tokenizers import settings_of
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.folder import Experiment
from lmp.experiment.stored import StoredModel
from lmp.hardware import devices
from lmp.interop.published import open_stored, refuse_other_architecture
from lmp.settings import Overrides, Settings, differences, without_none
from lmp.tasks import rates
from lmp.tasks.spec import model_spec, task_spec
from lmp.terminal import log
from lmp.training.optim import decay_start, learning_rate

# A branch warns if its learning rate is more than this many times its parent's last.
_LR_JUMP = 1.25


def open_parent(given: Overrides) -> StoredModel | None:
    if source := given.get("train.branch_from"):  # A branch goes on from where the run got to.
        return open_stored(source, None if project.split_checkpoint(source)[1] else "last")
    source = given.get("train.init_from")
    return open_stored(source, task=given.get("task.kind", "")) if source else None


def inherit(given: Overrides, parent: StoredModel) -> Overrides:
    """Return `given`, completed with what must or should stay as it is in `parent`."""
    old = parent.settings
    task = given.get("task.kind", old.task.kind)
    refuse_other_architecture(parent.source, old, task)
    branches, stored = "train.branch_from" in given, without_none(old.select())
    blank = draft({"task.kind": task, "model.kind": old.model.kind})
    kept = {key: stored[key] for key in blank.select(on_init_from="kept") if key in stored}
    if branches or given.get("train.keep_optimizer"):
        if parent.checkpoint is None or parent.is_average:
            remedy = "Use --init-from, without train.keep_optimizer."
            raise InputError(f"{parent.source} has no optimizer state. {remedy}")
        if parent.checkpoint.is_cleaned:
            raise InputError(
                f"{parent.name} was cleaned by lmp clean, which deleted its optimizer state. "
                "Use --init-from, without train.keep_optimizer."
            )
        if task != old.task.kind and not branches:
            raise InputError(
                "Optimizer state cannot carry over to another task. Leave out train.keep_optimizer."
            )
        kept |= {"optim.kind": old.optim.kind, "optim.sparse_tables": old.optim.sparse_tables}
    if continues_adapters(given, parent):
        kept |= {key: value for key, value in stored.items() if key.startswith("lora.")}
    if branches:
        # With the step, these give the position in the data and the meaning of the moments.
        kept |= without_none(old.select(on_branch="kept"))
        if "train.batch_tokens" in given and task_spec(old.task.kind).running_text:
            kept["train.batch_tokens"] = stored["train.batch_size"] * old.model.context
        defaults, start = _branch_defaults(given, old), "train.branch_from"
    else:
        defaults, start = kept | _new_run_defaults(given, task, parent), "train.init_from"
    _refuse_changes(kept, given, f"A run that starts from {parent.source} keeps these as they are")
    return merge(defaults, given, {start: parent.source})


def continues_adapters(given: Overrides, parent: StoredModel) -> bool:
    """A parent's adapters are trained further, unless other ones are wanted: then they merge."""
    own = parent.settings.select()
    changed = (key for key in given if key.startswith("lora.") and given[key] != own[key])
    spec = task_spec(given.get("task.kind", parent.settings.task.kind))
    starts_over = spec.has_reference and "train.branch_from" not in given
    return bool(parent.settings.lora.rank) and not (starts_over or any(changed))


def _branch_defaults(given: Overrides, old: Settings) -> Overrides:
    forgotten, device = {*old.select(on_branch="reset")}, old.train.device
    if given.get("train.device", device) != device or not devices.is_present(device):
        forgotten |= {*old.select(on_resume="rounding")}
    if "data.train" in given:
        forgotten.add("data.weights")
    return {key: value for key, value in old.select().items() if key not in forgotten}


def warn_of_lr_jump(parent: StoredModel, branch: Settings) -> None:
    old, step = parent.settings, parent.step
    before, after = learning_rate(old, step - 1), learning_rate(branch, step)
    if after > _LR_JUMP * before and step > old.schedule.warmup_steps:
        start = decay_start(old) or step
        kept = parent.experiment and start in parent.experiment.checkpoints.steps()
        remedy = f" To avoid that, branch from {parent.name}:{start}, where the decay starts."
        log.warning(
            f"The learning rate jumps from {before:.2g} to {after:.2g} at this branch, so the loss "
            f"will rise at first.{remedy if kept and start < step else ''}"
        )


def _new_run_defaults(given: Overrides, task: str, parent: StoredModel) -> Overrides:
    old, fine_tunes = parent.settings, task_spec(task).fine_tunes
    defaults = old.select(on_init_from="inherited") if task == old.task.kind else {}
    # The context and learning rates of pretraining do not suit fine-tuning, nor the reverse.
    alike = task == old.task.kind or not (fine_tunes or task_spec(old.task.kind).fine_tunes)
    defaults["train.eval_at_start"] = True
    # Weights that were trained without dropout do not survive it.
    defaults["model.dropout"] = 0.0 if task_spec(task).has_reference else old.model.dropout
    if continues := alike and parent.experiment is not None:
        defaults["model.context"] = old.model.context
    if fine_tunes and not given.get("train.keep_optimizer"):
        return defaults  # Its sizing rule has the learning rates.
    if continues and (given.get("train.keep_optimizer") or not old.lora.rank):
        defaults |= _continued_lrs(given, old)
    else:
        defaults = _imported_defaults(given, old) | defaults
    if task != old.task.kind or old.lora.rank:
        defaults["optim.lr"] = float(
            f"{defaults['optim.lr'] * task_spec(task).sizing.lr_share:.12g}"
        )
    return defaults


def _continued_lrs(given: Overrides, old: Settings) -> Overrides:
    kind = given.get("optim.kind", old.optim.kind)
    is_sparse = old.optim.sparse_tables
    if kind != old.optim.kind:
        return _gentle_lrs(kind, old)
    chosen = rates.continued(old.optim)
    if given.get("train.keep_optimizer"):
        return flatten(dict(old.optim) | chosen, "optim.") | {"schedule.kind": old.schedule.kind}
    if given.get("optim.sparse_tables", is_sparse) != is_sparse:
        # The tables' learning rates suit only the rule that updated them.
        return {"optim.kind": kind, "optim.lr": chosen["lr"]}
    return flatten({"kind": kind, "sparse_tables": is_sparse, **chosen}, "optim.")


def _imported_defaults(given: Overrides, old: Settings) -> Overrides:
    """Choose gentle learning rates, and sequences far shorter than the model's longest."""
    longest = model_spec(old).imported_context
    context = min(old.model.context, longest, given.get("train.batch_tokens", longest))
    return _gentle_lrs(given.get("optim.kind", "adamw"), old) | {"model.context": context}


def _gentle_lrs(kind: str, old: Settings) -> Overrides:
    chosen = rates.for_published(kind, old.model.width).settings()
    return flatten({"kind": kind, **chosen}, "optim.")


def published_context(parent: StoredModel | None) -> int | None:
    """Return the longest context of a published decoder. An encoder has `model.positions`."""
    if parent is None or parent.experiment:
        return None
    is_decoder = task_spec(parent.settings.task.kind).architecture == "decoder"
    return parent.settings.model.context if is_decoder else None


def ready_tokenizer(
    given: Overrides, experiment: Experiment, parent: StoredModel | None
) -> tuple[Tokenizer | None, Overrides]:
    """Return the tokenizer that the run must use, if there is one, and the settings that say so."""
    found = {parent.source: parent.tokenizer} if parent else {}
    if source := given.get("tokenizer.source"):
        found[source] = Experiment(source).load_tokenizer()
    if experiment.has_tokenizer():
        found[experiment.name] = experiment.load_tokenizer()
    if not found:
        # The tokenizer of prepared data is only a default, since its text can be tokenized again.
        tokenizer = prepared_tokenizer(given.get("data.train") or [])
        own = settings_of(tokenizer) if tokenizer else {}
        return (None, {}) if differences(own, given, own) else (tokenizer, own)
    if len({tokenizer.fingerprint for tokenizer in found.values()}) > 1:
        raise InputError(
            f"{' and '.join(found)} have different tokenizers. A run can use only one."
        )
    place, tokenizer = next(iter(found.items()))
    own = settings_of(tokenizer)
    _refuse_changes(own, given, f"The tokenizer of {place} was made with other settings")
    return tokenizer, own | {"tokenizer.source": source or (None if parent else place)}


def _refuse_changes(kept: Overrides, given: Overrides, reason: str) -> None:
    if lines := differences(kept, given, kept):
        raise InputError("\n".join([f"{reason}:", *lines, "Leave those settings out."]))

"""What a new run takes over from a stored model or tokenizer."""

from torch import Tensor

from lmp.config import changes, kinds, layers
from lmp.config.layers import Layer
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.interop.stored import Fetch, StoredModel, open_stored, run_tokenizer
from lmp.models.fine_tuned import OWN_HEAD
from lmp.tasks.base import Task
from lmp.terminal import log

_FREE_SHAPE = ("model.context", "model.dropout")
# Together with the step, these are the position in the data and the meaning of the moments.
_BRANCH_KEEPS = (
    *("train.seed", "train.batch_size", "train.batch_tokens", "model.context", "optim.kind"),
    *("task.kind", "task.pairs", "task.labels", "task.batching", "task.buckets"),
    *("task.bucket_widths", "task.min_length", "task.doc_stride", "task.max_question"),
)
# These followed from the parent's data or batches.
_NEW_RUN_FORGETS = {
    *("task.labels", "task.unanswerable", "task.max_predictions", "task.batching"),
    *("task.buckets", "task.bucket_widths", "task.paired", "task.split_length"),
}
# These followed from the parent's budget or start.
_BRANCH_FORGETS = {
    *("schedule.decay_start", "schedule.decay_interval", "train.init_from", "train.eval_every"),
    *("tokenizer.source", "train.save_every", "train.keep_optimizer"),
}
# Trained weights would not survive the rate that suits random ones.
_CONTINUED_LR = 0.25
# A published model names no rate. Adam's, times the model's width, and the others' relative to it.
_IMPORTED_LR_TIMES_WIDTH = 0.015
_IMPORTED_LR_FACTORS = {"muon": 5, "sgd": 20}
_IMPORTED_CONTEXT, _IMPORTED_ENCODER_CONTEXT = 1024, 128


def open_origin(given: Layer) -> StoredModel | None:
    source = given.get("train.init_from") or given.get("train.branch_from")
    return open_stored(source) if source else None


def inherit(given: Layer, origin: StoredModel) -> Layer:
    """`given`, completed with what must or should stay as it is in `origin`."""
    stored = {k: v for k, v in layers.as_layer(origin.settings).items() if v is not None}
    task, taken = _task(given, origin), kinds.takes(_task(given, origin), stored["model.kind"])
    free = (*_FREE_SHAPE, "model.family") if task == "electra" else _FREE_SHAPE
    must = {
        k: v for k, v in layers.section(stored, "model").items() if k in taken and k not in free
    }
    if "train.branch_from" in given or given.get("train.keep_optimizer"):
        if origin.checkpoint is None or origin.source.endswith(":average"):
            remedy = "Use --init-from, without train.keep_optimizer."
            raise InputError(f"{origin.source} has no optimizer state. {remedy}")
        if task != stored["task.kind"] and "train.branch_from" not in given:
            raise InputError(
                "An optimizer's state serves one task. Leave out train.keep_optimizer."
            )
        must["optim.kind"] = stored["optim.kind"]
    if "train.branch_from" in given:
        must |= {key: stored[key] for key in _BRANCH_KEEPS if key in stored}
        if "train.batch_tokens" in given and task in kinds.RUNNING_TEXT:
            must["train.batch_tokens"] = stored["train.batch_size"] * stored["model.context"]
        defaults, start = _branch_defaults(given, stored), "train.branch_from"
    else:
        defaults, start = must | _new_run_defaults(given, stored, origin), "train.init_from"
    _refuse_changes(must, given, f"A run that starts from {origin.source} keeps these as they are")
    return layers.merge(defaults, given, {start: origin.source})


def _task(given: Layer, origin: StoredModel) -> str:
    """An encoder can go on to any of the encoders' tasks, and the others to none but their own."""
    own = origin.settings.task.kind
    possible = kinds.ENCODER_TASKS if own in kinds.ENCODER_TASKS else (own,)
    if (task := given.get("task.kind", own)) not in possible:
        raise InputError(
            f"{origin.source} is a model for --task {own}, so --task {task} cannot start from it. "
            f"It serves: {', '.join(possible)}."
        )
    return task


def _branch_defaults(given: Layer, stored: Layer) -> Layer:
    device = stored["train.device"]
    stays = given.get("train.device", device) == device and devices.is_present(device)
    forgotten = _BRANCH_FORGETS if stays else _BRANCH_FORGETS | changes.EXECUTION
    forgotten = forgotten | {"data.weights"} if "data.train" in given else forgotten
    return {key: value for key, value in stored.items() if key not in forgotten}


def _new_run_defaults(given: Layer, stored: Layer, origin: StoredModel) -> Layer:
    task, before = _task(given, origin), stored["task.kind"]
    own = layers.section(stored, "task") if task == before else {}
    defaults = {key: value for key, value in own.items() if key not in _NEW_RUN_FORGETS}
    # Rows and rates that suit pretraining do not suit fine-tuning, nor the other way round.
    alike = task == before or {task, before}.isdisjoint(kinds.FINE_TUNING)
    if continues := alike and origin.experiment is not None:
        defaults["model.context"] = stored["model.context"]
    if task in kinds.FINE_TUNING and not given.get("train.keep_optimizer"):
        return defaults  # its sizing rule has the rates
    return defaults | (_continued_rates if continues else _imported_defaults)(given, stored)


def _continued_rates(given: Layer, stored: Layer) -> Layer:
    if given.get("optim.kind", stored["optim.kind"]) != stored["optim.kind"]:
        return {}
    kept = {key: value for key, value in stored.items() if key.endswith("_lr_scale")}
    if given.get("train.keep_optimizer"):
        kept |= layers.section(stored, "optim") | {"schedule.kind": stored["schedule.kind"]}
    lr = stored["optim.lr"] * _CONTINUED_LR
    return kept | {"optim.kind": stored["optim.kind"], "optim.lr": lr}


def with_labels(implied: Layer, origin: StoredModel | None) -> Layer:
    """If the origin knows every label in the data, the run keeps its labels, and so its head."""
    found, known = implied.get("task.labels"), origin and origin.settings.task.labels
    return implied | {"task.labels": known} if found and known and {*found} <= {*known} else implied


def inherited_weights(origin: StoredModel | None, task: Task) -> set[str]:
    if origin is None:
        return set()
    theirs, ours = origin.settings.task, task.settings.task
    same_outputs = (theirs.kind, theirs.labels) == (ours.kind, ours.labels)
    return {name for name in origin.names if same_outputs or name.partition(".")[0] != OWN_HEAD}


def first_weights(origin: StoredModel | None, task: Task) -> Fetch:
    """Those of `origin` as far as it has them, and else the task's initial values."""
    inherited = inherited_weights(origin, task)
    if origin:
        names = task.module.backbone.declarations().keys()
        if new := {name.partition(".")[0] for name in names - inherited}:
            log.info(f"New beside the weights of {origin.source}: {', '.join(sorted(new))}.")

    def fetch(name: str, shape: tuple[int, ...]) -> Tensor:
        if origin and name in inherited:
            return origin.weight(name, shape)
        return task.initial_value(name, shape)

    return fetch


def _imported_defaults(given: Layer, stored: Layer) -> Layer:
    """Gentle rates, and rows far shorter than the longest that the model can read."""
    kind = given.get("optim.kind", "adamw")
    factor = _IMPORTED_LR_FACTORS.get(kind, 1)
    lr = factor * _IMPORTED_LR_TIMES_WIDTH / stored["model.width"]
    # Beside Muon, the tables and gains are still trained by Adam.
    scale = 1 / factor if kind == "muon" else 1.0
    longest = _IMPORTED_ENCODER_CONTEXT if "model.positions" in stored else _IMPORTED_CONTEXT
    longest = min(longest, given.get("train.batch_tokens", longest))
    return {
        "optim.kind": kind,
        "optim.lr": float(f"{lr:.2g}"),
        **{f"optim.{role}_lr_scale": scale for role in ("embedding", "head", "vector")},
        "model.context": min(stored["model.context"], longest),
    }


def ready_tokenizer(
    given: Layer, experiment: Experiment, origin: StoredModel | None
) -> tuple[Tokenizer, Layer] | None:
    """The tokenizer that the run must use, and the settings that say so; None if it is free."""
    found = {}
    if origin:
        found[origin.source] = origin.tokenizer
    source = given.get("tokenizer.source")
    if source:
        if not Experiment(source).tokenizer.is_dir():
            raise InputError(f'There is no tokenizer "{source}". Make one with lmp tokenize.')
        found[source] = run_tokenizer(Experiment(source))
    if experiment.tokenizer.exists():
        found[experiment.name] = run_tokenizer(experiment)
    if not found:
        return None
    if len({tokenizer.fingerprint for tokenizer in found.values()}) > 1:
        raise InputError(
            f"{' and '.join(found)} have different tokenizers. A run can use only one."
        )
    place, tokenizer = next(iter(found.items()))
    own = layers.flatten(tokenizer.settings.model_dump(exclude={"source"}), "tokenizer.")
    _refuse_changes(own, given, f"The tokenizer of {place} was made with other settings")
    return tokenizer, own | {"tokenizer.source": source or (None if origin else place)}


def _refuse_changes(must: Layer, given: Layer, reason: str) -> None:
    if lines := changes.differences(must, given, must):
        raise InputError("\n".join([f"{reason}:", *lines, "Leave those settings out."]))

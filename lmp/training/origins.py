"""What a new run takes over from a stored model or tokenizer."""

from lmp.config import changes, layers
from lmp.config.layers import Layer
from lmp.config.schema import chosen
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.hardware import devices
from lmp.interop.stored import StoredModel, open_stored, run_tokenizer

_FREE_SHAPE = ("model.context", "model.dropout")
# Together with the step, these are the position in the data and the meaning of the moments.
_BRANCH_KEEPS = ("train.seed", "train.batch_size", "model.context", "optim.kind")
# These followed from the parent's budget or start.
_BRANCH_FORGETS = {
    *("schedule.decay_start", "schedule.decay_interval", "train.init_from", "train.eval_every"),
    *("tokenizer.source", "train.save_every"),
}
# Trained weights would not survive the rate that suits random ones.
_CONTINUED_LR = 0.25
# A published model names no rate. Adam's, times the model's width, and the others' relative to it.
_IMPORTED_LR_TIMES_WIDTH = 0.015
_IMPORTED_LR_FACTORS = {"muon": 5, "sgd": 20}
_IMPORTED_CONTEXT = 1024


def open_origin(given: Layer) -> StoredModel | None:
    source = given.get("train.init_from") or given.get("train.branch_from")
    return open_stored(source) if source else None


def inherit(given: Layer, origin: StoredModel) -> Layer:
    """`given`, completed with what must or should stay as it is in `origin`."""
    stored = {k: v for k, v in layers.as_layer(origin.settings).items() if v is not None}
    shape = layers.section(stored, "model")
    must = {key: value for key, value in shape.items() if key not in _FREE_SHAPE}
    if "train.branch_from" in given:
        if origin.checkpoint is None or origin.source.endswith(":average"):
            raise InputError(f"{origin.source} has no optimizer state. Use --init-from instead.")
        must |= {key: stored[key] for key in _BRANCH_KEEPS}
        if "train.batch_tokens" in given:
            must["train.batch_tokens"] = stored["train.batch_size"] * stored["model.context"]
        device = stored["train.device"]
        stays = given.get("train.device", device) == device and devices.is_present(device)
        forgotten = _BRANCH_FORGETS if stays else _BRANCH_FORGETS | changes.EXECUTION
        defaults = {key: value for key, value in stored.items() if key not in forgotten}
        if "data.train" in given:
            del defaults["data.weights"]
        pinned = {"train.branch_from": origin.source}
    elif origin.experiment is None:
        defaults = must | _imported_defaults(given, stored)
        pinned = {"train.init_from": origin.source}
    else:
        defaults = must | {"model.context": shape["model.context"]}
        if given.get("optim.kind", stored["optim.kind"]) == stored["optim.kind"]:
            defaults |= {key: value for key, value in stored.items() if key.endswith("_lr_scale")}
            lr = chosen(origin.settings.optim.lr) * _CONTINUED_LR
            defaults |= {"optim.kind": stored["optim.kind"], "optim.lr": lr}
        pinned = {"train.init_from": origin.source}
    _refuse_changes(must, given, f"A run that starts from {origin.source} keeps these as they are")
    return layers.merge(defaults, given, pinned)


def _imported_defaults(given: Layer, stored: Layer) -> Layer:
    """Gentle rates, and rows far shorter than the longest that the model can read."""
    kind = given.get("optim.kind", "adamw")
    factor = _IMPORTED_LR_FACTORS.get(kind, 1)
    lr = factor * _IMPORTED_LR_TIMES_WIDTH / stored["model.width"]
    # Beside Muon, the tables and gains are still trained by Adam.
    scale = 1 / factor if kind == "muon" else 1.0
    longest = min(_IMPORTED_CONTEXT, given.get("train.batch_tokens", _IMPORTED_CONTEXT))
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
